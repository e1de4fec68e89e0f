"""What holds, steps and saves a model. A backend is a folder, named as in `train.backend`.

- `base`: what the launcher asks of one, without torch
- `learner`: what the loop asks of one, and what all share: the schedule and the order of a save
- `megatron`: Megatron-Core's
- `fsdp2`: torch's
- `checkpoints`: a run's iterations
- `adapters`: LoRA and DoRA as peft knows them
"""
