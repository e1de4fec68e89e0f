"""Read pickles as data. Nothing that a pickle names is ever imported or called.

Each name that a pickle asks for must be on an allow-list, and even then it gets an inert stand-in
that only remembers its arguments.
"""

import io
import pickle
from collections import OrderedDict
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import IO, Any, ClassVar

from ...common.errors import InputError
from ..tensors import DTYPES
from .files import DamagedError

_CHECKPOINT = "torch.distributed.checkpoint"
# What describes tensors. Megatron-Core hands `.metadata` to the real unpickler, so every name here
# must be harmless there too.
_TENSOR_NAMES = frozenset(
    {
        *(f"torch.{name}" for name in (*DTYPES, "uint16", "uint32", "uint64", "complex64")),
        *(f"torch.{dtype.storage}" for dtype in DTYPES.values() if dtype.storage),
        "torch.storage.UntypedStorage",
        "torch.serialization._get_layout",
        "torch._utils._rebuild_parameter",
        "torch._utils._rebuild_tensor_v2",
        "torch._utils._rebuild_tensor_v3",
        f"{_CHECKPOINT}.filesystem._StorageInfo",
        *(
            f"{_CHECKPOINT}.metadata.{name}"
            for name in (
                "BytesStorageMetadata",
                "ChunkStorageMetadata",
                "Metadata",
                "MetadataIndex",
                "StorageMeta",
                "TensorProperties",
                "TensorStorageMetadata",
                "_MEM_FORMAT_ENCODING",
            )
        ),
        *(
            f"{_CHECKPOINT}.planner.{name}"
            for name in (
                "BytesIOWriteData",
                "SavePlan",
                "TensorWriteData",
                "WriteItem",
                "WriteItemType",
            )
        ),
        "megatron.core.dist_checkpointing.strategies.torch.MCoreMetadata",
        "megatron.core.dist_checkpointing.strategies.torch.MCoreSavePlan",
        "pathlib.PosixPath",
        "pathlib._local.PosixPath",
    }
)
# What a trainer keeps beside its weights: arguments, enums, random and optimizer state.
_STATE_PREFIXES = (
    "_codecs.encode",
    "_io.BytesIO",
    "__builtin__.bytes",
    "__builtin__.set",
    "argparse.Namespace",
    "collections.",
    "datetime.",
    "megatron.",
    "numpy.",
    "omegaconf.",
    "signal.Signals",
    "torch.",
    "transformer_engine.",
    "types.SimpleNamespace",
)
_CONTAINERS: dict[str, Any] = {"collections.OrderedDict": OrderedDict, "torch.Size": tuple}


class Inert:
    """Stands for an object that a pickle asked for. Its class stands for the name itself."""

    name: ClassVar[str]
    args: tuple[Any, ...]
    state: Any = None

    def __new__(cls, *args: Any) -> "Inert":
        """Keep the arguments here, because pickle does not always call `__init__`."""
        self = super().__new__(cls)
        self.args = args
        return self

    def __setstate__(self, state: Any) -> None:
        self.state = state

    def __setitem__(self, key: Any, value: Any) -> None:
        self.args += ((key, value),)


@cache
def _stand_in(name: str) -> type[Inert]:
    return type(name, (Inert,), {"name": name})


class UnsafePickleError(InputError):
    """A pickle asks for something that no checkpoint needs."""


class _Unpickler(pickle.Unpickler):
    def __init__(self, file: IO[bytes], path: Path, allowed: Callable[[str], bool]) -> None:
        super().__init__(file)
        self._path, self._allowed = path, allowed

    def find_class(self, module: str, name: str, /) -> Any:
        full = f"{module}.{name}"
        if full in _CONTAINERS:
            return _CONTAINERS[full]
        if not self._allowed(full):
            raise UnsafePickleError(
                f"{self._path} asks to run {full}, which is not on the allow-list; nothing was run",
                "Do not trust this file. If it is your own, save it again with weights alone.",
            )
        return _stand_in(full)

    def persistent_load(self, pid: Any, /) -> Any:
        return pid


def unpickle(content: bytes | IO[bytes], path: Path, *, trainer_state: bool = False) -> Any:
    """Read one pickle, with `Inert` objects in place of all but plain data.

    Args:
        content: The pickle, or a file positioned at it.
        path: Where it came from, for messages.
        trainer_state: Also allow the names that a trainer's arguments and state use.
    """

    def allowed(name: str) -> bool:
        return name in _TENSOR_NAMES or (trainer_state and name.startswith(_STATE_PREFIXES))

    file = io.BytesIO(content) if isinstance(content, bytes) else content
    try:
        return _Unpickler(file, path, allowed).load()
    except UnsafePickleError:
        raise
    except Exception as error:  # A damaged pickle can raise nearly anything.
        raise DamagedError(f"{path} holds a damaged pickle: {error}") from error
