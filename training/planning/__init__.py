"""What is decided before any rank starts.

- `checks`: settings that cannot work
- `devices`: this machine's GPUs
- `layout`: how the job is spread over ranks
- `costs` and `memory`: what a step takes, and whether that is `fitting`
- `forecast`: all that `megaferry plan` says
- `teacher`, `continuing`: a model to distil, and an adapter to go on from
- `overrides`: checking `megatron.*`
- `start`: random weights to start from
- `digests`: knowing the model of a stored run again
- `inspection`: what the data would teach
- `schedule`: each step's learning rate
"""
