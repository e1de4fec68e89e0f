"""A model's processor: the tokens that stand for a picture, and what its tower is given."""

# transformers is not fully typed.
# pyright: reportUnknownMemberType=false, reportUnknownVariableType=false
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from ....bridge.tensors import Array
from ....common.errors import InputError

if TYPE_CHECKING:
    from PIL.Image import Image

#: The files that say how images are processed: alone, or under `image_processor`.
FILES = ("preprocessor_config.json", "processor_config.json")
_MOST_REMEMBERED = 4096


class Expansion(NamedTuple):
    """What takes the place of one image's placeholder.

    Attributes:
        text: All of it.
        tokens: How many of its tokens get features.
        grid: Their rows and columns, where the processor tells them.
    """

    text: str
    tokens: int
    grid: tuple[int, int]


class Processor:
    """Wraps transformers' own.

    Attributes:
        token: The token that gets an image's features.
        placeholder: What a chat template writes for an image.
    """

    def __init__(self, folder: Path) -> None:
        from transformers import AutoConfig, AutoProcessor

        try:
            self.own: Any = AutoProcessor.from_pretrained(folder, trust_remote_code=False)
            config: Any = AutoConfig.from_pretrained(folder, trust_remote_code=False)
            self.token: int = config.image_token_id
            self.placeholder: str = self.own.image_token
            self._token_text: str = self.own.tokenizer.convert_ids_to_tokens(self.token)
        except Exception as error:
            raise InputError(
                f"transformers cannot load the model's processor: {error}",
                "Give the model the files of a processor that transformers has a class for.",
            ) from error
        self._known: dict[tuple[tuple[int, int], ...], list[Expansion]] = {}

    def expansions(self, pictures: Sequence["Image"], **options: Any) -> list[Expansion]:
        """Return those of one sample's pictures. They follow from the sizes alone."""
        sizes = tuple(picture.size for picture in pictures)
        if sizes not in self._known or options:
            found = self._called([pictures], return_text_replacement_offsets=True, **options)
            texts = [each["replacement"] for each in found["text_replacement_offsets"][0]]
            merged = getattr(self.own.image_processor, "merge_size", 1)
            grids = np.array(found.get("image_grid_thw", [(0, 0, 0)] * len(texts))) // merged
            if len(self._known) == _MOST_REMEMBERED:
                self._known.clear()
            self._known[sizes] = [
                Expansion(text, text.count(self._token_text), (int(grid[1]), int(grid[2])))
                for text, grid in zip(texts, grids, strict=True)
            ]
        return self._known.pop(sizes) if options else self._known[sizes]

    def inputs(self, samples: Sequence[Sequence["Image"]], **options: Any) -> dict[str, Any]:
        """Return a model's arguments for samples that are nothing but their pictures."""
        return dict(self._called(samples, return_tensors="pt", padding=True, **options))

    def checked(self, options: Mapping[str, Any]) -> dict[str, Any]:
        """Return `data.image_options` as its files would have them, with dotted keys nested.

        Raises:
            InputError: One is unknown, or is not taken from its files.
        """
        images, nested = self.own.image_processor, dict[str, Any]()
        fixed = getattr(self.own.valid_processor_kwargs, "_defaults", {}).get("images_kwargs", {})
        fixed = fixed | getattr(self.own, "images_kwargs", {})
        known = images.valid_kwargs.__annotations__.keys() - fixed.keys()
        for key, value in options.items():
            name, _, inner = key.partition(".")
            if name not in known:
                problem = f"sets {name} by itself" if name in fixed else f"has no setting {name}"
                raise InputError(
                    f"this model's image processor {problem}",
                    f"In data.image_options, choose among {', '.join(sorted(known))}.",
                )
            present = nested.get(name) or images.to_dict().get(name) or {}
            nested[name] = {**present, inner: value} if inner else value
        return nested

    def try_out(self) -> None:
        """Process one picture."""
        from PIL import Image

        self.inputs([[Image.new("RGB", (64, 64))]])

    def _called(self, samples: Sequence[Sequence["Image"]], **options: Any) -> Any:
        texts = [f"{self.placeholder}." * len(pictures) for pictures in samples]
        return self.own(text=texts, images=[[*pictures] for pictures in samples], **options)


def changed(entries: Mapping[str, Any], options: Mapping[str, Any]) -> dict[str, Any]:
    """Return an image processor's entries with other options. Qwen's older ones win over `size`."""
    older = ("min_pixels", "max_pixels") if "size" in options else ()
    return {name: value for name, value in entries.items() if name not in older} | {**options}


def has_processor(names: Collection[str]) -> bool:
    """Tell whether a model with these files has one."""
    return any(name in names for name in FILES)


def spans_of(ids: Array, token: int, expansions: Sequence[Expansion]) -> list[tuple[int, int]]:
    """Find where the tokens of each image begin and end, as far as `ids` has the images."""
    places, ends = np.flatnonzero(ids == token), np.cumsum([e.tokens for e in expansions])
    return [
        (int(places[end - each.tokens]), int(places[end - 1]) + 1)
        for each, end in zip(expansions, ends, strict=True)
        if end <= len(places)
    ]
