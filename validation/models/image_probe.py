"""A probe with images of several sizes between its words."""

# transformers is not fully typed.
# pyright: reportUnknownMemberType=false, reportUnknownVariableType=false
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from ...bridge.megatron import record
from ...common.errors import InputError
from ...training.data.corpus import default_text
from ...training.data.images.processor import Processor, has_processor, spans_of
from ..subject import Subject
from .probes import Probe, ProbeImages
from .trace import nudged

IMAGES = "images"

#: Widths and heights, in tokens of a tower that merges its patches two by two.
_SIZES = ((6, 4), (3, 5), (2, 2))
#: Past this many tokens, tiles and a third image cost more time than they are worth.
_AMPLE = 512
_UNTILED = {
    "do_image_splitting": False,
    "crop_to_patches": False,
    "slice_mode": False,
    "max_patches": 1,
}


class NoImages(Exception):
    """The model cannot be shown any. The message says why."""


def image_probe(subject: Subject, *, most: int = len(_SIZES), tail: int = 24) -> Probe:
    """Return a probe with as many images as fit, and then about `tail` tokens of text.

    Raises:
        NoImages: None fits, or there is no processor.
    """
    source, model = subject.source, subject.source.config.architecture
    if not has_processor([path.name for path in source.location.folder.iterdir()]):
        raise NoImages("the model has no processor")
    try:
        processor = Processor(source.location.folder)
    except InputError as error:
        raise NoImages(error.cause) from error
    limit, length = min(model.max_sequence_length, subject.profile.verify.max_tokens), 0
    words = processor.own.tokenizer(
        default_text()[:20_000], add_special_tokens=False, verbose=False
    )
    for count, options, room in _choices(processor, most):
        pictures = [_picture(subject, *size) for size in _SIZES[:count]]
        expansions = processor.expansions(pictures, **options)
        needed = len(processor.own.tokenizer("".join(e.text for e in expansions))["input_ids"])
        if (length := needed + 8 * count + 16) > min(limit, room or limit):
            continue
        ending = processor.own.tokenizer.decode(words["input_ids"][: min(tail, limit - length + 8)])
        text = "".join(f"No. {n} {processor.placeholder}" for n in range(count)) + f" {ending}"
        once, twice = (_arguments(processor, text, pictures, n, options) for n in (1, 2))
        ids = once["input_ids"][0]
        if ids.max() >= model.vocab_size:
            raise NoImages("the tokenizer does not fit the model")
        spans, carried = spans_of(ids.numpy(), processor.token, expansions), _carried(subject)
        each = [
            (*span, expansion.grid, (carried or processor).inputs([[picture]], **options))
            for span, expansion, picture in zip(spans, expansions, pictures, strict=True)
        ]
        images = ProbeImages(_with_noise(once, twice), each)
        return Probe(IMAGES, ids, torch.arange(len(ids)), images).shortened(limit)
    if length > model.max_sequence_length:
        raise NoImages("one image has more tokens than the model takes")
    raise NoImages(f"one image needs verify.max_tokens={length}")


def _choices(processor: Processor, most: int) -> Iterator[tuple[int, dict[str, Any], int | None]]:
    """Yield how many images to try, the processor's options, and how many tokens that may take."""
    known = processor.own.image_processor.valid_kwargs.__annotations__
    untiled = {name: value for name, value in _UNTILED.items() if name in known}
    yield most, {}, _AMPLE
    for count in range(most, 0, -1):
        yield count, untiled, _AMPLE if count > 2 else None


def _picture(subject: Subject, width: int, height: int) -> Image.Image:
    """Draw patches of colour, with grain, so that no two of a tower's inputs are alike."""
    assert subject.source.config.vision
    patch = int(np.max(subject.source.config.vision.tower.get("patch_size", 16)))
    generator, size = (
        np.random.default_rng([width, height]),
        (2 * patch * width, 2 * patch * height),
    )
    coarse = Image.fromarray(generator.integers(0, 224, (height + 1, width + 1, 3), np.uint8))
    smooth = np.asarray(coarse.resize(size, Image.Resampling.BILINEAR))
    return Image.fromarray(smooth + generator.integers(0, 32, smooth.shape, np.uint8))


def _arguments(
    processor: Processor, text: str, pictures: list[Image.Image], rows: int, options: dict[str, Any]
) -> dict[str, Tensor]:
    given = {"text": [text] * rows, "images": [pictures] * rows, "return_tensors": "pt"}
    return dict(processor.own(**given, **options))


def _with_noise(once: dict[str, Tensor], twice: dict[str, Tensor]) -> dict[str, Tensor]:
    """Put the second copy's pixels off by one rounding, on whichever axis they were joined."""
    pixels = twice["pixel_values"]
    axis = next(n for n, size in enumerate(once["pixel_values"].shape) if size != pixels.shape[n])
    return twice | {"pixel_values": nudged(pixels.movedim(axis, 0)).movedim(0, axis)}


def _carried(subject: Subject) -> Processor | None:
    """Return the checkpoint's own processor, which training and the export will have."""
    folder = subject.checkpoint.folder / record.ASSETS
    return Processor(folder) if has_processor([path.name for path in folder.glob("*")]) else None


def image_probes(subject: Subject, **options: int) -> tuple[list[Probe], list[str]]:
    """Return that probe for a multimodal model, and what is left unexercised."""
    if not subject.source.config.vision:
        return [], []
    try:
        probe = image_probe(subject, **options)
    except NoImages as reason:
        return [], [f"images, because {reason}"]
    assert probe.images
    is_alone = len(probe.images.each) == 1
    return [probe], ["several images, which need a higher verify.max_tokens"] * is_alone
