"""What is decided before any rank starts.

- `checks`: settings that cannot work
- `devices`: this machine's GPUs
- `layout`: how the job is spread over ranks
- `costs`: what a step takes
- `overrides`: checking `megatron.*`
- `start`: the weights and the tokenizer to start from, known again by their `digests`
- `schedule`: each step's learning rate
"""
