"""The FSDP2 backend, for any model of transformers and for plugins.

- `backend`: the checks before any rank starts, and the digest of the plugins' `code`
- `learner`: a rank's steps, with the `optimizer`, on a model from `building`, after `sharding`
- `causal`: a model of transformers, with `lora` if it has adapters, and its `prediction` layers
- what makes that fast: `own_rows` of its files, `attention` over packs or else padded `rows`, and
  `heads`, by which no logits are held; and its `costs`
- `reference`: a model that sees each batch first
- `saving`, `exporting`: iterations, and one model's files
"""
