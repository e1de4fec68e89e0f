"""Our files in the folders of format 1, which have no list of them."""

import json
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path

from ...common import limits, owned
from ..hf import hub
from ..megatron import record, run_config

TRACKER = "latest_checkpointed_iteration.txt"
# Megatron-LM loads this iteration without asking for an optimizer or --finetune.
RELEASE = "release"
_TORCH_DIST = (".metadata", "__[0-9]*_*.distcp")
_ITERATION = owned.matching(
    *(*_TORCH_DIST, "metadata.json", "common.pt", run_config.FILE),
    *(f"{record.FOLDER}/{n}.json" for n in ("record", "training", "witness", "adapter_config")),
    *(f"{record.CARRIED}/{name}" for name in _TORCH_DIST),
)
_WEIGHTS = owned.matching("model.safetensors", "model-[0-9]*-of-[0-9]*.safetensors")


def iteration_files(folder: Path) -> Iterator[Path]:
    """Recognize one iteration's. Only ours have a folder `megaferry`."""
    if (folder / record.FOLDER).is_dir():
        yield from _ITERATION(folder)
        yield from hub.assets(folder / record.ASSETS)


def converted_files(folder: Path, rewritten: Iterable[str] = ()) -> Iterator[Path]:
    """Recognize those of an import or an export.

    A licence or code may have come with the model or from the user, so it counts only if a file of
    its name is to be `rewritten`.
    """
    if (folder / RELEASE / record.RECORD).exists():
        yield from (folder / TRACKER, *iteration_files(folder / RELEASE))
    weights = [*_WEIGHTS(folder)]
    if any(map(_is_in_our_order, weights)):
        yield from (*weights, folder / hub.WEIGHT_FILES[1])
        for path in hub.assets(folder):
            is_sure = path.suffix in (".json", ".jinja") or path.name in hub.VOCABULARY_FILES
            if is_sure or path.name in rewritten:
                yield path


def _is_in_our_order(path: Path) -> bool:
    """The safetensors library sorts the tensors of a type by name. We keep the model's order."""
    with suppress(OSError, ValueError, LookupError, TypeError, AttributeError, RecursionError):
        with path.open("rb") as file:
            length = min(int.from_bytes(file.read(8), "little"), limits.SAFETENSORS_BYTES.most)
            header = json.loads(file.read(length))
        del header["__metadata__"]
        types = [header[name]["dtype"] for name in header]
        return [*header] != sorted(header, key=lambda n: (types.index(header[n]["dtype"]), n))
    return False
