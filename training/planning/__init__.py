"""What is decided before any rank starts.

- `checks`: settings that cannot work
- `devices`: this machine's GPUs
- `layout`: how the job is spread over ranks
- `costs`: what a step takes
- `overrides`: checking `megatron.*`
- `start`: random weights to start from
- `digests`: knowing the model of a stored run again
- `inspection`: what the data would teach
- `schedule`: each step's learning rate
"""
