"""Builds Megatron-Core's `GPTModel`. Nothing else in `bridge` imports torch."""

from ...common.extensions import hide_unusable

hide_unusable()
