"""Read pickles as data. Nothing that a pickle names is ever imported or called.

Each name that a pickle asks for must be on an allow-list, and even then it gets an inert stand-in
that only remembers its arguments.
"""

import io
import pickle
from collections import OrderedDict
from collections.abc import Callable, Mapping
from functools import cache
from pathlib import Path
from typing import IO, Any, ClassVar

from ...common import limits
from ...common.errors import InputError, outage
from ..tensors import DTYPES
from .files import DamagedError, sizes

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
_CONTAINERS: dict[str, Any] = {"collections.OrderedDict": OrderedDict, "torch.Size": sizes}

type Compact = Mapping[str, Callable[[Any], Any]]


class Inert:
    """Stands for an object that a pickle asked for. Its class stands for the name itself."""

    __slots__ = ("args", "state")
    name: ClassVar[str]
    args: tuple[Any, ...]
    state: Any

    def __new__(cls, *args: Any) -> "Inert":
        """Keep the arguments here, because pickle does not always call `__init__`."""
        self = super().__new__(cls)
        self.args, self.state = args, None
        return self

    def __setitem__(self, key: Any, value: Any) -> None:
        self.args += ((key, value),)


@cache
def _stand_in(name: str) -> type[Inert]:
    return type(name, (Inert,), {"name": name, "__slots__": ()})


class UnsafePickleError(InputError):
    """A pickle asks for something that no checkpoint needs."""


def _counting(make: Callable[[Any], None]) -> Callable[[Any], None]:
    """Bound the tuples within a new one, because hashing it visits them all, recursively."""

    def load(self: Any) -> None:
        make(self)
        made, counts = self.stack[-1], self.tuples
        if tuple in map(type, made):
            count = sum(1 + counts.get(inner, (0,))[0] for inner in map(id, _tuples_in(made)))
            limits.TUPLES.check(count, self.path)
            counts[id(made)] = count, made

    return load


def _tuples_in(values: Any) -> list[Any]:
    return [value for value in values if type(value) is tuple]


def _build(self: Any) -> None:
    """Give a state to data alone. A function would take it for its attributes."""
    if isinstance(made := self.stack[-2], Inert):
        state, compact = self.stack.pop(), self.compact.get(made.name)
        made.state = compact(state) if compact else state
    elif isinstance(made, OrderedDict):
        _PURE.load_build(self)
    else:
        raise pickle.UnpicklingError("a state belongs to no object")


def _skip_frame(self: Any) -> None:
    self.read(8)


_PURE: Any = pickle._Unpickler  # pyright: ignore[reportPrivateUsage]
_TUPLES = pickle.TUPLE + pickle.TUPLE1 + pickle.TUPLE2 + pickle.TUPLE3


class _Unpickler(_PURE):
    """Python's own unpickler. The one in C fills gigabytes if five bytes of a file say so."""

    dispatch: ClassVar[dict[int, Any]] = {
        code: _counting(load) if code in _TUPLES else load
        for code, load in _PURE.dispatch.items()
        if code not in pickle.BYTEARRAY8
    } | {pickle.BUILD[0]: _build, pickle.FRAME[0]: _skip_frame}

    def __init__(
        self, file: IO[bytes], path: Path, allowed: Callable[[str], bool], compact: Compact
    ) -> None:
        _PURE.__init__(self, file)
        self.path, self._allowed, self.compact = path, allowed, compact
        self.tuples: dict[int, tuple[int, object]] = {}
        self.read, self.readline, self.proto = file.read, file.readline, 0
        self.metastack: list[list[Any]] = []
        self.stack: list[Any] = []
        self.append = self.stack.append

    def load(self) -> Any:
        """Read as the base class does, with no buffer for frames and no call for a common code."""
        read, dispatch, memo = self.read, self.dispatch, self.memo
        stop, get, byte, mark = pickle.STOP, pickle.BINGET, pickle.BININT1, pickle.MARK
        while (code := read(1)) != stop:
            if code == get:
                self.append(memo[read(1)[0]])
            elif code == byte:
                self.append(read(1)[0])
            elif code == mark:
                self.metastack.append(self.stack)
                self.stack = []
                self.append = self.stack.append
            elif code:
                dispatch[code[0]](self)
            else:
                raise EOFError
        return self.stack.pop()

    def find_class(self, module: str, name: str, /) -> Any:
        full = f"{module}.{name}"
        if full in _CONTAINERS:
            return _CONTAINERS[full]
        if not self._allowed(full):
            raise UnsafePickleError(
                f"{self.path} asks to run {full}, which is not on the allow-list; nothing was run",
                "Do not trust this file. If it is your own, save it again with weights alone.",
            )
        return _stand_in(full)

    def persistent_load(self, pid: Any, /) -> Any:
        return pid


def unpickle(
    content: bytes | IO[bytes],
    path: Path,
    *,
    trainer_state: bool = False,
    compact: Compact | None = None,
) -> Any:
    """Read one pickle, with `Inert` objects in place of all but plain data.

    Args:
        content: The pickle, or a file positioned at it.
        path: Where it came from, for messages.
        trainer_state: Also allow the names that a trainer's arguments and state use.
        compact: What to keep of the states of some classes.
    """

    def allowed(name: str) -> bool:
        return name in _TENSOR_NAMES or (trainer_state and name.startswith(_STATE_PREFIXES))

    file = io.BytesIO(content) if isinstance(content, bytes) else content
    try:
        return _Unpickler(file, path, allowed, compact or {}).load()
    except InputError:
        raise
    except Exception as error:  # A damaged pickle can raise nearly anything.
        failure = outage(error) if isinstance(error, OSError) else None
        raise failure or DamagedError(f"{path} holds a damaged pickle: {error!r:.200}") from error
