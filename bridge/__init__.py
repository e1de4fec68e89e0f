"""Conversion between Hugging Face and Megatron-Core. It moves bytes, and builds no model."""

from .auto import AutoBridge

__all__ = ["AutoBridge"]
