"""Routers and mixtures of experts that stock Megatron-Core cannot express."""

# Megatron-Core is untyped.
# pyright: reportUnknownMemberType=false, reportUnknownVariableType=false
# pyright: reportUnknownArgumentType=false, reportUntypedBaseClass=false, reportPrivateUsage=false
# pyright: reportIncompatibleMethodOverride=false, reportAttributeAccessIssue=false

from copy import copy
from typing import Any
from unittest.mock import patch

import torch
from megatron.core.transformer.moe import moe_layer
from megatron.core.transformer.moe.moe_layer import MoELayer
from megatron.core.transformer.moe.router import TopKRouter
from torch import Tensor, nn
from torch.nn import functional

from ..architecture import Architecture
from .layers import Norm, Replicated


class OwnRouter(TopKRouter):
    """Chooses and weighs experts as transformers does. The balancing loss is Megatron's."""

    def __init__(self, *args: Any, model: Architecture, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.own = model

    def routing(self, logits: Tensor, padding_mask: Any = None, **kwargs: Any) -> Any:
        """Return each token's weights, and which experts it goes to."""
        own, flat = self.own, logits.flatten(end_dim=-2).float()
        is_sigmoid = own.moe_router_score_function == "sigmoid"
        scores = flat.sigmoid() if is_sigmoid and not own.router_softmax else flat.softmax(dim=-1)
        chosen = self._choose(scores.detach())
        if own.router_softmax:  # So that Megatron's sigmoid gives these scores.
            logits = torch.logit(scores, eps=1e-7).view_as(logits).type_as(logits)
        stock, _ = super().routing(logits, padding_mask=padding_mask, **kwargs)
        super()._apply_expert_bias(chosen, None if padding_mask is None else padding_mask.flatten())

        stock_normalizes = self.topk > 1 if is_sigmoid else not own.moe_router_pre_softmax
        scores = scores * chosen
        if stock_normalizes if own.router_normalizes is None else own.router_normalizes:
            scores = scores / (scores.sum(dim=-1, keepdim=True) + 1e-20)
        scores = scores * (own.moe_router_topk_scaling_factor or 1)
        # The balancing loss is attached to the stock scores, so they stay in the graph.
        return scores.type_as(stock) + 0 * stock, chosen

    def _choose(self, scores: Tensor) -> Tensor:
        own = self.own
        scores = scores if self.expert_bias is None else scores + self.expert_bias
        if groups := own.moe_router_group_topk:
            grouped = scores.unflatten(-1, (own.moe_router_num_groups or 1, -1))
            ranks = grouped.topk(own.router_group_best or self.topk // groups).values.sum(dim=-1)
            scores = grouped.masked_fill(~_best(ranks, groups)[..., None], -torch.inf).flatten(1)
        return _best(scores, self.topk)

    def _apply_expert_bias(self, *_: object, **__: object) -> None:
        """Do not count the tokens of Megatron's own choice."""


def _best(scores: Tensor, count: int) -> Tensor:
    return torch.zeros_like(scores, dtype=torch.bool).scatter_(1, scores.topk(count).indices, True)


class LocalLatentExperts(MoELayer):
    """Experts in a narrower space. Megatron would insist on Transformer Engine for its linears."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        with patch.multiple(moe_layer, create=True, HAVE_TE=True, TELinear=Replicated):
            super().__init__(*args, **kwargs)


class NormedExperts(MoELayer):
    """It reads the stream itself, and gives the router and each kind of expert a norm of it."""

    def __init__(self, config: Any, **kwargs: Any) -> None:
        super().__init__(config, **kwargs)

        def norm() -> Norm:
            return Norm(config, config.hidden_size, config.layernorm_epsilon)

        self.pre_experts_layernorm, self.post_moe_layernorm = norm(), norm()
        self.pre_shared_expert_layernorm, self.post_shared_expert_layernorm = norm(), norm()
        self.post_layernorm = norm()
        sizes = {"scale": config.hidden_size, "per_expert_scale": config.num_moe_experts}
        for name, size in sizes.items():
            setattr(self.router, name, scale := nn.Parameter(torch.ones(size)))
            vars(scale)["sequence_parallel"] = config.sequence_parallel

    def shared_experts_compute(self, hidden: Tensor) -> Tensor:
        """Run the shared expert."""
        output = super().shared_experts_compute(self.pre_shared_expert_layernorm(hidden))
        return self.post_shared_expert_layernorm(output)

    def route(self, hidden: Tensor, *args: Any, **kwargs: Any) -> Any:
        """Choose and weigh the experts."""
        router, width = self.router, hidden.shape[-1]
        normed = functional.rms_norm(hidden, (width,), router.scale, self.config.layernorm_epsilon)
        weights, chosen = super().route(normed * width**-0.5, *args, **kwargs)
        return weights * router.per_expert_scale, chosen

    def preprocess(self, hidden: Tensor, *args: Any, **kwargs: Any) -> Any:
        """Prepare the tokens for the routed experts."""
        return super().preprocess(self.pre_experts_layernorm(hidden), *args, **kwargs)

    def postprocess(self, output: Tensor, shared: Tensor) -> Tensor:
        """Join the two outputs."""
        routed = self.post_moe_layernorm(super().postprocess(output, None))
        return self.post_layernorm(routed + shared)


class ModalExperts(MoELayer):
    """It has a second mixture for the tokens of images. Without images, that one rests."""

    def __init__(self, config: Any, *, width: int, **kwargs: Any) -> None:
        super().__init__(config, **kwargs)
        own = copy(config)
        own.moe_ffn_hidden_size, own.moe_shared_expert_intermediate_size = width, None
        own.moe_aux_loss_coeff = 0.0
        self.vision_moe_layer = MoELayer(own, **kwargs).requires_grad_(False)
        self.vision_moe_layer.router.frozen_expert_bias = True
        #: Marks the tokens of images in the pass that is under way, as `[sequence, batch]`.
        self.of_images: Tensor | None = None

    def set_layer_number(self, layer_number: int) -> None:
        """Tell both mixtures."""
        super().set_layer_number(layer_number)
        self.vision_moe_layer.set_layer_number(layer_number)

    def shared_experts_compute(self, hidden: Tensor) -> tuple[Tensor, Tensor | None]:
        """Run the shared expert, and keep its input for `postprocess`."""
        return hidden, super().shared_experts_compute(hidden)

    def postprocess(self, output: Tensor, shared: tuple[Tensor, Tensor | None]) -> Tensor:
        """Give each token the output of its own mixture."""
        routed = super().postprocess(output, None)
        if self.of_images is not None:
            # Megatron hands sequences that were joined end to end to a mixture as a batch again.
            marked = self.of_images.T.reshape(routed.shape[1], -1)
            # All tokens pass both, so that every expert-parallel rank takes part in each exchange.
            others = self.vision_moe_layer(shared[0], padding_mask=~marked)[0]
            routed = torch.where(marked.T[..., None], others, routed)
        return routed if shared[1] is None else routed + shared[1]
