"""Kimi K2: DeepSeek-V3 under another name."""

from .deepseek_v3 import DEEPSEEK_V3

KIMI_K2 = DEEPSEEK_V3.derive(model_type="kimi_k2", runs_as="deepseek_v3")
