"""A live Megatron-Core model. Nothing else in `bridge` imports torch.

- `build`: the model and its config; `spec` and `hybrid`: the specs of its layers
- `loading` a checkpoint into it, and moving weights in and out of it `live`, or `saving` them
- `cpu`: what adapts Megatron-Core to a machine without a GPU
- `attention` through `packed_attention`, which has `key_ranges` for a mask
- `packs`: where their samples begin
- `grouped` matrix products for experts, and `multi_tensor` kernels for the optimizer
- what Megatron-Core lacks: `layers`, `blocks`, `own_attention` and `experts`
- its layers for the `prediction` of further tokens
- the `tower` of a multimodal model, and how its `images` enter the text model
- its `delta_net`, `mamba` and `sparse` attention, and the `scans` that stand in for their kernels
"""

from ...common.extensions import hide_unusable

hide_unusable()
