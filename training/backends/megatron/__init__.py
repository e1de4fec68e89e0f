"""The Megatron-Core backend. All but `backend` and `prediction` import Megatron-Core.

- `backend`: the checks before any rank starts
- `learner`: a rank's steps, on a model from `building` with our settings as `configs`
- `microbatches`: a rank's part of a batch, and `heads`: its losses
- `compiling` the layers, and `recomputing` their cheap parts
- `lora`, `expert_lora` and `token_lora`: adapters, and `freezing` weights
- `reference`: a model that sees each batch first
- `prediction`: where the weights of multi-token-prediction layers are kept
- `saving`: writing a rank's `shards` of the weights and of the optimizer's `state`
"""
