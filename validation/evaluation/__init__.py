"""Whether training has helped. All of it runs in transformers, on one device.

- `models`: a model or a checkpoint, loaded
- `loss`: `megaferry eval`
- `comparison`: the models before and after, on held-out prompts and on the tasks of the `harness`
"""
