"""How large each input may be. The table in `docs/limits.md` is generated from here."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, cast

from .errors import InputError

REMEDY = "Check that it is what you meant to give. docs/limits.md lists every limit."


@dataclass(frozen=True)
class Limit:
    """The most of something, beside what users really bring."""

    what: str
    most: int
    usual: str

    def problem(self, count: float) -> str | None:
        """Say that a count is too large, if it is."""
        return f"{self.what}: above the limit of {self.most:,}" if count > self.most else None

    def check(self, count: float, where: object) -> None:
        """Refuse a count that is too large, before memory is spent on it."""
        if problem := self.problem(count):
            raise InputError(f"{where} has too many {problem}", REMEDY)


YAML_BYTES = Limit("bytes of YAML", 1 << 20, "a profile, spec or matrix has under 5,000")
YAML_VALUES = Limit("values in YAML, with its aliases expanded", 100_000, "under 2,000")
NESTING = Limit("levels of nesting in YAML or JSON", 100, "a tool's schema has about 10")
CELLS = Limit("cells in a nightly's matrix", 1000, "a few dozen")

CONFIG_BYTES = Limit("bytes in a `config.json`", 16 << 20, "under 100,000")
ASSET_BYTES = Limit("bytes in a model's config and tokenizer files", 512 << 20, "Gemma 3: 40 MB")
HEADER_BYTES = Limit("bytes in an index, a pickle or a record", 1 << 30, "DeepSeek-V3: 10 MB")
SAFETENSORS_BYTES = Limit("bytes in a safetensors header", 100_000_000, "under 1 MB")
TUPLES = Limit("tuples within one tuple of a pickle", 1000, "under 10")
TENSORS = Limit("tensors", 2_000_000, "Kimi K2: 139,000")
LAYERS = Limit("layers", 4096, "Llama 3.1 405B: 126")
EXPERTS = Limit("experts in a layer", 4096, "Qwen3-Next: 512")
ALL_EXPERTS = Limit("experts in all layers together", 250_000, "Kimi K2: 23,040")
ALL_HEADS = Limit("attention heads in all layers together", 250_000, "Llama 3.1 405B: 16,128")
WIDTH = Limit("rows or columns in a weight", 1 << 24, "Gemma 3's vocabulary: 262,208")

ROW_CHARACTERS = Limit("characters in a row or a line", 64 << 20, "War and Peace: 3,200,000")
MESSAGES = Limit("messages in a chat", 2000, "an agent's long session has a few hundred")
IMAGES = Limit("images in a chat", 1000, "a scanned report has a few dozen")
IMAGE_BYTES = Limit("bytes in an image", 256 << 20, "a camera's JPEG has under 30 MB")
IMAGE_PIXELS = Limit("pixels in an image", 1 << 27, "a phone's photo has 12 to 50 million")
TEMPLATE_BYTES = Limit("bytes in a chat template", 1 << 20, "GPT-OSS: 17,000")
DATA_FILES = Limit("files in a folder of data", 1_000_000, "FineWeb: 27,000")
BLEND_RATIO = Limit("times the least of `data.weights` in their sum", 1_000_000, "under 10,000")

STEP_TOKENS = Limit("tokens in a step or a probe", 1 << 28, "DeepSeek-V3: 63,000,000")
RANKS = Limit("ranks, nodes or GPUs", 1 << 17, "Llama 3.1 405B: 16,384")
WORKERS = Limit("`convert.workers`", 1024, "16")
ADAPTER_RANK = Limit("dimensions in `lora.rank`", 1 << 14, "under 512")


def nesting(value: object) -> int:
    """Return how deep plain data nests, as far as that matters to `NESTING`."""
    level, depth = [value], 0
    while depth <= NESTING.most and (level := [*_inner(level)]):
        depth += 1
    return depth


def _inner(values: Iterable[Any]) -> Iterable[Any]:
    for value in values:
        if isinstance(value, dict):
            yield from cast("dict[Any, Any]", value).values()
        elif isinstance(value, list):
            yield from cast("list[Any]", value)
