"""Our files in the folders of format 1, which have no list of them."""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path

from ...common import owned
from ...common.errors import InputError
from ..formats import safetensors
from ..hf import hub
from ..megatron import record, run_config
from ..megatron.arguments import FLAGS_FILE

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
        yield folder / RELEASE / FLAGS_FILE
    weights = [*_WEIGHTS(folder)]
    if any(map(_has_our_header, weights)):
        yield from (*weights, folder / hub.WEIGHT_FILES[1])
        for path in hub.assets(folder):
            is_sure = path.suffix in (".json", ".jinja") or path.name in hub.VOCABULARY_FILES
            if is_sure or path.name in rewritten:
                yield path


def _has_our_header(path: Path) -> bool:
    """It is byte for byte what we would write, and in the model's order. Other writers sort."""
    with suppress(InputError, OSError), path.open("rb") as file:
        tensors = {name: found.info for name, found in safetensors.read_file(path).items()}
        header, types = safetensors.header(tensors), [info.dtype for info in tensors.values()]
        by_type = sorted(tensors, key=lambda name: (types.index(tensors[name].dtype), name))
        return file.read(len(header)) == header and [*tensors] not in (sorted(tensors), by_type)
    return False
