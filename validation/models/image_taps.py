"""Record, on both sides, each way in which images enter the text model."""

# Megatron-Core and transformers are not fully typed.
# pyright: reportUnknownMemberType=false, reportUnknownVariableType=false
# pyright: reportUnknownArgumentType=false, reportUnknownLambdaType=false
from collections.abc import Generator, Sequence
from functools import partial
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor, nn

from ...bridge.model.tower import Features
from ...bridge.vision.config import Vision
from .trace import DEEPSTACK, MASK, POSITIONS, Expectation, Tap, Trace


def watch_reference(
    model: Any, layers: Sequence[nn.Module], vision: Vision, expected: Expectation
) -> Generator[Any]:
    """Yield the hooks on transformers' model."""
    wrapper, decoder = model.base_model, model.get_decoder()
    wrapper = wrapper if hasattr(wrapper, "get_image_features") else model

    def encode(stock: Any, *args: Any, **kwargs: Any) -> Any:
        for part, rows in Features.of(output := stock(*args, **kwargs))._asdict().items():
            if rows.numel():
                expected.keep(Tap(None, part), rows.unflatten(0, (2, -1)))
        return output

    def rotated(_module: nn.Module, _args: Any, waves: tuple[Tensor, Tensor]) -> None:
        expected.keep(POSITIONS, torch.cat(waves, dim=-1) / torch.hypot(*waves).repeat(1, 1, 2))

    def masked(number: int, _layer: nn.Module, _args: Any, kwargs: dict[str, Any]) -> None:
        expected.keep(Tap(number, MASK), (kwargs["attention_mask"][:, 0] == 0).float())

    yield patch.object(wrapper, "get_image_features", partial(encode, wrapper.get_image_features))
    if vision.axes:
        yield decoder.rotary_emb.register_forward_hook(rotated)
    for number, layer in _masked_layers(layers, vision):
        yield layer.register_forward_pre_hook(partial(masked, number), with_kwargs=True)
    for number in range(vision.deepstack):
        following = layers[number + 1] if number + 1 < len(layers) else decoder.norm
        keep = partial(expected.keep, Tap(number, DEEPSTACK))
        yield following.register_forward_pre_hook(lambda _, args, keep=keep: keep(args[0]))


def watch_megatron(model: Any, vision: Vision, trace: Trace) -> Generator[Any]:
    """Yield the same hooks on Megatron's."""

    def keep(tap: Tap, stream: Tensor) -> None:
        trace.streams[tap] = stream.detach().to("cpu", copy=True)

    def encoded(_tower: nn.Module, _args: Any, found: list[Features]) -> None:
        for part, rows in zip(Features._fields, zip(*found, strict=True), strict=True):
            keep(Tap(None, part), torch.cat(rows)[None])

    def rotated(_decoder: nn.Module, _args: Any, kwargs: dict[str, Any]) -> None:
        angles = kwargs["rotary_pos_emb"][:, :, 0].transpose(0, 1)
        keep(POSITIONS, torch.cat([angles.cos(), angles.sin()], dim=-1))

    def masked(number: int, attention: Any, args: Any) -> None:
        length = len(args[0])
        allowed = attention.allowed(length, args[3], args[0].device)
        keep(Tap(number, MASK), allowed.view(1, length, length).float())

    yield model.tower.register_forward_hook(encoded)
    if vision.axes:
        yield model.decoder.register_forward_pre_hook(rotated, with_kwargs=True)
    for number, layer in _masked_layers(model.decoder.layers, vision):
        yield layer.self_attention.core_attention.register_forward_pre_hook(partial(masked, number))
    for number, layer in enumerate(model.decoder.layers[: vision.deepstack]):
        yield layer.register_forward_hook(
            lambda _, __, output, tap=Tap(number, DEEPSTACK): keep(tap, output[0].transpose(0, 1))  # noqa: B008
        )


def _masked_layers(layers: Sequence[Any], vision: Vision) -> list[tuple[int, Any]]:
    """The masks repeat after this many layers."""
    return [*enumerate(layers)][:6] if vision.family.two_way else []
