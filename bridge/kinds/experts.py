"""A mixture of experts."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any, ClassVar, override

from .base import Kind, Parameter, linear, norm
from .dense import feed_forward

if TYPE_CHECKING:
    from ..architecture import Architecture

EXPERTS = "mlp.experts."


@dataclass(frozen=True, kw_only=True)
class ExpertsConfig:
    """Fields of `TransformerConfig` for a mixture of experts."""

    num_moe_experts: int | None = None
    moe_ffn_hidden_size: int | None = None
    moe_layer_freq: int | tuple[int, ...] = 1
    moe_router_topk: int = 2
    moe_router_pre_softmax: bool = False
    moe_router_score_function: str = "softmax"
    moe_router_enable_expert_bias: bool = False
    moe_router_num_groups: int | None = None
    moe_router_group_topk: int | None = None
    moe_router_topk_scaling_factor: float | None = None
    moe_router_dtype: str | None = None
    moe_shared_expert_intermediate_size: int | None = None
    moe_shared_expert_gate: bool = False
    moe_aux_loss_coeff: float = 0.0


class Experts(Kind):
    """A router, the experts among which it chooses, and perhaps a shared one."""

    local_keys: ClassVar = {EXPERTS: f"{EXPERTS}experts."}
    engine_keys: ClassVar = local_keys

    @override
    def claims(self, model: Architecture, layer: int) -> bool:
        return model.has_experts(layer)

    @override
    def parameters(self, model: Architecture) -> Iterator[Parameter]:
        hidden, experts = model.hidden_size, model.num_moe_experts or 0
        yield from norm(model, "pre_mlp_layernorm", hidden)
        yield from linear("mlp.router", (experts, hidden), bias=model.add_bias_linear)
        if model.moe_router_enable_expert_bias:
            # It is added to scores that lie close together.
            yield Parameter("mlp.router.expert_bias", (experts,), fp32=True)
        for own in feed_forward(model, EXPERTS, model.moe_ffn_hidden_size or model.ffn_hidden_size):
            yield own._replace(experts=experts)
        if shared := model.moe_shared_expert_intermediate_size:
            yield from feed_forward(model, "mlp.shared_experts.", shared)
            if model.moe_shared_expert_gate:
                yield Parameter("mlp.shared_experts.gate_weight", (1, hidden))

    @override
    def divided(self, model: Architecture) -> dict[str, int]:
        return {
            "units of an expert": model.moe_ffn_hidden_size or 0,
            "units of a shared expert": model.moe_shared_expert_intermediate_size or 0,
        }

    @override
    def arguments(self, model: Architecture) -> dict[str, Any]:
        return model.group(ExpertsConfig) if model.num_moe_experts else {}

    @override
    def normalize(self, model: Architecture, values: dict[str, Any]) -> set[str]:
        if not model.num_moe_experts:
            return set()
        values["moe_layer_freq"] = [int(model.has_experts(n)) for n in range(model.num_layers)]
        values["moe_router_topk_scaling_factor"] = model.moe_router_topk_scaling_factor or 1.0
        if model.moe_router_num_groups == model.moe_router_group_topk:
            values["moe_router_num_groups"] = values["moe_router_group_topk"] = None
        unused = {"ffn_hidden_size"} if all(values["moe_layer_freq"]) else set[str]()
        if model.moe_router_score_function != "softmax":
            unused.add("moe_router_pre_softmax")
        return unused

    @override
    def needs_own_spec(self, model: Architecture) -> bool:
        return model.add_bias_linear

    @override
    def adapt_spec(self, layer: Any, model: Architecture, number: int, *, engine: bool) -> None:
        from ..model import layers

        modules = layer.mlp.keywords["submodules"]
        if model.add_bias_linear and not engine:
            modules.experts = layers.with_own_submodules(modules.experts)
            expert = modules.experts.keywords["submodules"]
            expert.linear_fc2 = layers.with_own_output(expert.linear_fc2)
        if model.router_normalizes is not None:
            modules.router = partial(layers.SigmoidRouter, normalizes=model.router_normalizes)
