"""`train.compile`: fuse what lies between the matrix products of Megatron's layers.

A whole layer would break into many graphs, since its linears write to the gradient buffer. And
neither they nor attention are faster compiled.
"""

# Megatron-Core is untyped.
# pyright: reportUnknownMemberType=false

from collections.abc import Sequence
from functools import cache
from typing import Any

import torch
from megatron.core.models.common.embeddings import rope_utils
from torch import nn

from ....bridge.model.layers import Norm


def compile_layers(chunks: Sequence[Any]) -> None:
    """Compile the norms and RoPE, and let Megatron compile its activations, also on a CPU."""
    torch.compiler.set_stance("default")
    _compile_rope()
    for module in (module for chunk in chunks for module in chunk.modules()):
        if isinstance(module, nn.RMSNorm | Norm):
            vars(module)["forward"] = torch.compile(module.forward)


@cache
def _compile_rope() -> None:
    stock: Any = rope_utils
    stock._apply_rotary_pos_emb_bshd = torch.compile(stock._apply_rotary_pos_emb_bshd)
