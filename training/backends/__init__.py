"""What holds, steps and saves a model.

- `base`: what the loop asks of a backend
- `megatron`: Megatron-Core's
- `fsdp2`: torch's
- `checkpoints`: a run's iterations
- `adapters`: LoRA and DoRA as peft knows them
- `seeding`: the random state of a step
"""
