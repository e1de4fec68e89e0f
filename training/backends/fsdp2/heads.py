"""Take a model of transformers apart before its output layer, so that it makes no logits."""

from collections.abc import Generator
from contextlib import contextmanager
from typing import Any, cast

import torch
from torch import Tensor, nn

from ...faults import ModelFault
from ...objectives.head import Head


@contextmanager
def hidden_states(model: Any) -> Generator[list[Tensor]]:
    """Yield a list that gets the last hidden states, as `[batch, sequence, width]`."""
    kept: list[Tensor] = []

    def keep(_layer: nn.Module, inputs: tuple[Tensor]) -> Tensor:
        kept.append(inputs[0])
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
def has_plain_head(model: Any) -> bool:
    """Try whether `head_of` a model makes its logits."""
    tokens, was_training = torch.arange(3, 7)[None], model.training
    try:
        expected = model.eval()(input_ids=tokens, use_cache=False).logits
        with hidden_states(model) as kept:
            model(input_ids=tokens, use_cache=False)
        (found,) = map(head_of(model).logits, kept)
    except (AttributeError, IndexError, TypeError, ValueError, RuntimeError):
        return False
    finally:
        model.train(was_training)
    is_alike = found.shape == expected.shape
    return is_alike and bool((found - expected).abs().max() <= 1e-5 * expected.abs().max())


def check_head(model: Any, role: str) -> None:
    """Refuse a model whose logits are made in another way."""
    if not has_plain_head(model):
        raise ModelFault(
            f"the {role}, a {model.config.model_type}, makes its logits in an unknown way",
            "Distill with train.backend=megatron, if that has its family.",
        )
