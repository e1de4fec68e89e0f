"""The Megatron-Core backend. All but `backend` import Megatron-Core.

- `backend`: the checks before any rank starts
- `learner`: a rank's steps, on a model from `building` with our settings as `configs`
- `microbatches`: a rank's part of a batch
- `lora`: adapters on parallel linears, and `freezing` weights
- `saving`: writing a rank's `shards` of the weights and of the optimizer's `state`
"""
