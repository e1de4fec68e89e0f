"""Builds Megatron-Core's `GPTModel`. Nothing else in `bridge` imports torch."""
