"""The FSDP2 backend, for any model of transformers and for plugins.

- `backend`: the checks before any rank starts
- `learner`: a rank's steps, with the `optimizer`, on a model from `building`, after `sharding`
- `causal`: a model of transformers, with `lora` if it has adapters
- `saving`, `exporting`: iterations, and one model's files
"""
