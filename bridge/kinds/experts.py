"""A mixture of experts."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING, Any, ClassVar, override

from .base import Kind, Parameter, linear, norm
from .dense import Dense, feed_forward

if TYPE_CHECKING:
    from ..architecture import Architecture

EXPERTS = "mlp.experts."
#: Is in the key of every routed expert's weight.
ROUTED = ".experts.experts."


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

    symbol, slot, module = "E", "moe_layer", "mlp"
    local_keys: ClassVar = {EXPERTS: f"{EXPERTS}experts."}
    engine_keys: ClassVar = local_keys

    @override
    def claims(self, model: Architecture, layer: int) -> bool:
        return model.has_experts(layer)

    @override
    def parameters(self, model: Architecture) -> Iterator[Parameter]:
        hidden, experts = model.hidden_size, model.num_moe_experts or 0
        yield from self._norms(model)
        yield from linear("mlp.router", (experts, hidden), bias=model.add_bias_linear)
        if model.moe_router_enable_expert_bias:
            # It is added to scores that lie close together.
            yield Parameter("mlp.router.expert_bias", (experts,), fp32=True)
        if latent := model.moe_latent_size:
            yield from linear("mlp.fc1_latent_proj", (latent, hidden), bias=model.add_bias_linear)
            yield from linear("mlp.fc2_latent_proj", (hidden, latent), bias=model.add_bias_linear)
        width = model.moe_ffn_hidden_size or model.ffn_hidden_size
        for own in feed_forward(model, EXPERTS, width, latent):
            yield own._replace(experts=experts)
        if shared := model.moe_shared_expert_intermediate_size:
            yield from feed_forward(model, "mlp.shared_experts.", shared)
            if model.moe_shared_expert_gate:
                yield Parameter("mlp.shared_experts.gate_weight", (1, hidden))

    def _norms(self, model: Architecture) -> Iterator[Parameter]:
        return norm(model, "pre_mlp_layernorm", model.hidden_size)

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
        has_dense = any(isinstance(kind, Dense) for kind in model.kinds)
        unused = set[str]() if has_dense else {"ffn_hidden_size"}
        if model.moe_router_score_function != "softmax":
            unused.add("moe_router_pre_softmax")
        return unused

    @override
    def needs_own_spec(self, model: Architecture) -> bool:
        return model.add_bias_linear or bool(model.moe_latent_size)

    @override
    def adapt_spec(self, layer: Any, model: Architecture, number: int, *, engine: bool) -> None:
        from ..model import experts, layers

        modules = layer.mlp.keywords["submodules"]
        if model.add_bias_linear and not engine:
            modules.experts = layers.with_own_submodules(modules.experts)
            expert = modules.experts.keywords["submodules"]
            expert.linear_fc2 = layers.with_own_output(expert.linear_fc2)
        if model.own_layers().keys() & {"router_normalizes", "router_softmax", "router_group_best"}:
            modules.router = partial(experts.OwnRouter, model=model)
        if model.moe_latent_size and not engine:
            layer.mlp = partial(experts.LocalLatentExperts, **layer.mlp.keywords)


class NormedExperts(Experts):
    """Gemma 4's: a norm before and after the routed experts, the shared one, and both."""

    #: As the module calls them, each with its key.
    _NORMS: ClassVar = {
        "mlp.pre_experts_layernorm.": "pre_mlp_layernorm.",
        "mlp.pre_shared_expert_layernorm.": "pre_shared_expert_layernorm.",
        "mlp.post_moe_layernorm.": "mlp.post_moe_layernorm.",
        "mlp.post_shared_expert_layernorm.": "mlp.post_shared_expert_layernorm.",
        "mlp.post_layernorm.": "post_ffn_layernorm.",
    }
    local_keys: ClassVar = Experts.local_keys | _NORMS
    engine_keys: ClassVar = local_keys

    @override
    def claims(self, model: Architecture, layer: int) -> bool:
        return model.normed_experts and model.has_experts(layer)

    @override
    def _norms(self, model: Architecture) -> Iterator[Parameter]:
        for name in self._NORMS:
            yield from norm(model, name.removesuffix("."), model.hidden_size)
        yield Parameter("mlp.router.scale", (model.hidden_size,))
        yield Parameter("mlp.router.per_expert_scale", (model.num_moe_experts or 0,))
        yield Parameter("layer_scalar", (1,))

    @override
    def adapt_spec(self, layer: Any, model: Architecture, number: int, *, engine: bool) -> None:
        from ..model import experts, layers

        layer.pre_mlp_layernorm = layers.IdentityOp
        layer.mlp = partial(experts.NormedExperts, **layer.mlp.keywords)


class ModalExperts(Experts):
    """ERNIE 4.5 VL's: a second router and set of experts, for the tokens of images."""

    _IMAGE = "mlp.vision_moe_layer."
    local_keys: ClassVar = {
        "mlp.router.": "mlp.text_moe_layer.router.",
        EXPERTS: "mlp.text_moe_layer.experts.experts.",
        f"{_IMAGE}experts.": f"{_IMAGE}experts.experts.",
    }
    engine_keys: ClassVar = local_keys

    @override
    def claims(self, model: Architecture, layer: int) -> bool:
        return bool(model.image_ffn_hidden_size) and model.has_experts(layer)

    @override
    def parameters(self, model: Architecture) -> Iterator[Parameter]:
        yield from super().parameters(model)
        narrow = replace(model, moe_ffn_hidden_size=model.image_ffn_hidden_size)
        for own in super().parameters(narrow):
            if own.name.startswith(("mlp.router.", EXPERTS)):
                yield own._replace(name=own.name.replace("mlp.", self._IMAGE, 1))

    @override
    def divided(self, model: Architecture) -> dict[str, int]:
        images = {"units of an expert for images": model.image_ffn_hidden_size or 0}
        return super().divided(model) | images

    @override
    def adapt_spec(self, layer: Any, model: Architecture, number: int, *, engine: bool) -> None:
        from ..model import experts

        super().adapt_spec(layer, model, number, engine=engine)
        width = model.image_ffn_hidden_size
        layer.mlp = partial(experts.ModalExperts, width=width, **layer.mlp.keywords)
