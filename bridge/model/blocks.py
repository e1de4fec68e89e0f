"""Megatron-Core's layer, for models whose mixer and MLP join the stream otherwise."""

# Megatron-Core is untyped.
# pyright: reportUnknownMemberType=false, reportUnknownVariableType=false
# pyright: reportUnknownArgumentType=false, reportUntypedBaseClass=false, reportPrivateUsage=false
# pyright: reportIncompatibleMethodOverride=false

from typing import Any

import torch
from megatron.core.transformer.transformer_layer import TransformerLayer
from torch import Tensor


class ParallelLayer(TransformerLayer):
    """Its MLP reads the layer's input, or with `shares_norm` what attention reads."""

    def __init__(self, *args: Any, shares_norm: bool, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.shares_norm, self._inputs = shares_norm, list[Tensor]()

    def _run_input_layernorm(self, hidden: Tensor, *args: Any, **kwargs: Any) -> Any:
        result = super()._run_input_layernorm(hidden, *args, **kwargs)
        self._inputs = [result[0] if self.shares_norm else hidden]
        return result

    def _forward_pre_mlp_layernorm(self, _hidden: Tensor, *args: Any, **kwargs: Any) -> Any:
        return super()._forward_pre_mlp_layernorm(self._inputs.pop(), *args, **kwargs)


class ScaledLayer(TransformerLayer):
    """Its output is multiplied by a stored number, which is not trained."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.layer_scalar = torch.nn.Buffer(torch.ones(1))

    def _forward_mlp(self, *args: Any, **kwargs: Any) -> Tensor:
        output: Any = super()._forward_mlp(*args, **kwargs)
        return output * self.layer_scalar
