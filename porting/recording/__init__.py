"""Run the source's training script for a few steps, and find out what it does.

- `recorder`: watches it, and keeps its batches, gradients and weights as a `tape`
- `variables`: the script's names for its objects
- `tracing`: the way from a batch to the tensor on which `backward` is called
- `slicing`: the statements of its loop that make batches and set rates
- `updates`: its optimizers, an update by hand, and an average of the weights
- `deriving`: all that as the facts from which plugins are generated
"""
