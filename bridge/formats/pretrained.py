"""The weights of a Hugging Face folder: one file, or an index and its shards."""

from pathlib import Path
from typing import Any, cast

from ...common import limits
from ...common.errors import listed
from . import safetensors, torch_file
from .chunks import StoredTensor
from .files import DamagedError, inside, read_json


def read_weights(path: Path) -> tuple[dict[str, StoredTensor], list[Path]]:
    """List the tensors of a weights file or an index, and the files that hold them."""
    if path.suffix != ".json":
        return _read_file(path), [path]
    index = read_json(path).get("weight_map")
    if not isinstance(index, dict):
        raise DamagedError(f"{path} has no weight_map")
    index = cast("dict[str, Any]", index)
    limits.TENSORS.check(len(index), path)
    shards = sorted({inside(path.parent, name, named_by=path) for name in index.values()})

    tensors: dict[str, StoredTensor] = {}
    problems: list[str] = []
    for shard in shards:
        try:
            found = _read_file(shard)
        except DamagedError as error:
            if len(shards) == 1 or "LFS" in error.cause:
                raise
            problems.append(error.cause)
            continue
        problems += [f"{name} is in {shard.name} too" for name in found if name in tensors]
        tensors |= found
    if not problems:
        problems = [
            f"{name} is not in {file}" for name, file in index.items() if name not in tensors
        ]
    if problems:
        raise DamagedError(listed(f"the shards do not match {path}", problems))
    return tensors, shards


def _read_file(path: Path) -> dict[str, StoredTensor]:
    is_safetensors = path.suffix == ".safetensors"
    return safetensors.read_file(path) if is_safetensors else torch_file.read_state_dict(path)
