"""A Megatron checkpoint, and what Megatron-Core makes of a model.

- `weights`: its weights and their keys, and those of the layers for `prediction` of further tokens
- `layouts`: the parallel layouts that divide it
- `checkpoint`: a checkpoint from any tool, opened for reading
- `restacking`: finding the weights in it
- `stored_config`: what it says of its model, in Megatron-LM's `arguments` or a `run_config`
- `record`: what ours carry beside the weights
"""
