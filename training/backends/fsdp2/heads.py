"""Take a model of transformers apart before its output layer, so that it makes no logits."""

from collections.abc import Generator
from contextlib import contextmanager
from typing import Any, cast

import torch
from torch import Tensor, nn

from ...faults import ModelFault
from ...objectives.distillation import Head


@contextmanager
def hidden_states(model: Any) -> Generator[list[Tensor]]:
    """Yield a list that gets the last hidden states, one for each token."""
    kept: list[Tensor] = []

    def keep(_layer: nn.Module, inputs: tuple[Tensor]) -> Tensor:
        kept.append(inputs[0].flatten(end_dim=1))
        return inputs[0][:, :1]

    with model.get_output_embeddings().register_forward_pre_hook(keep):
        yield kept


def head_of(model: Any) -> Head:
    """Return the output layer, with what the config says is done to its result."""
    layer = model.get_output_embeddings()
    config = cast("dict[str, Any]", vars(model.config.get_text_config()))
    scale = (config.get("logit_scale") or 1) * (config.get("lm_head_multiplier") or 1)
    scale /= config.get("logits_scaling") or 1
    cap = config.get("final_logit_softcapping")
    return Head(layer.weight, len(layer.weight), layer.bias, scale, cap)


@torch.no_grad()
def check_head(model: Any, role: str) -> None:
    """Refuse a model whose logits are made in another way."""
    tokens, was_training = torch.arange(3, 7)[None], model.training
    expected = model.eval()(input_ids=tokens, use_cache=False).logits[0]
    with hidden_states(model) as kept:
        model(input_ids=tokens, use_cache=False)
    found = head_of(model).logits(kept[0]) if kept else torch.empty(0)
    model.train(was_training)
    if (
        found.shape != expected.shape
        or (found - expected).abs().max() > 1e-5 * expected.abs().max()
    ):
        raise ModelFault(
            f"the {role}, a {model.config.model_type}, makes its logits in an unknown way",
            "Distill with train.backend=megatron, if that has its family.",
        )
