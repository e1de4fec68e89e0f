"""Builds Megatron-Core's `GPTModel`. Nothing else in `bridge` imports torch."""

from ..extensions import hide_unusable

hide_unusable()
