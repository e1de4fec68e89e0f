"""The FSDP2 backend, for any model of transformers and for plugins.

- `backend`: the checks before any rank starts, and the digest of the plugins' `code`
- `learner`: a rank's steps, with the `optimizer`, on a model from `building`, after `sharding`
- `causal`: a model of transformers, with `lora` if it has adapters, and its `prediction` layers
- `reference`: a model that sees each batch first, and `heads`, by which no logits are held
- `saving`, `exporting`: iterations, and one model's files
"""
