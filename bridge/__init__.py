"""Conversion between Hugging Face and Megatron-Core. It moves bytes, and builds no model.

- `auto`: `AutoBridge`
- `architecture`: what a model computes, in layers of several `kinds`, and with `own_layers`
- `components`: the parts of a model, and what becomes of each
- `plan`: every block copy between its two forms, in `boxes` of `tensors`
- `allocation`: keeping the headers of very many tensors cheap
- `families`: each architecture's fields and rules, and the `naming` of one model's tensors
- `vision`: what the multimodal families add to those
- `hf`: the Hugging Face side
- `megatron`: the Megatron side
- `formats`: the files of both, without torch
- `convert`: import, export and inspect
- `model`: a live Megatron-Core model, which alone needs torch
"""

from .auto import AutoBridge

__all__ = ["AutoBridge"]
