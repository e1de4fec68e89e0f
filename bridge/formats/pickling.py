"""Write pickles of torch's classes without importing torch."""

import pickle
import struct
from typing import Any, cast


class Pickled(bytes):
    """Opcodes that leave one object on the unpickler's stack."""


def named(module: str, name: str) -> Pickled:
    """Refer to a class or a function."""
    return Pickled(pickle.GLOBAL + f"{module}\n{name}\n".encode())


def called(function: Pickled, *args: object) -> Pickled:
    """Refer to the result of a call."""
    return Pickled(function + _opcodes(args) + pickle.REDUCE)


def instance(cls: Pickled, state: object = None) -> Pickled:
    """Refer to an instance with this state."""
    built = b"" if state is None else _opcodes(state) + pickle.BUILD
    return Pickled(cls + pickle.EMPTY_TUPLE + pickle.NEWOBJ + built)


def persistent(identity: object) -> Pickled:
    """Refer to something that lies outside the pickle."""
    return Pickled(_opcodes(identity) + pickle.BINPERSID)


def dumps(value: object) -> bytes:
    """Pickle plain data and `Pickled` parts, in the protocol that torch's safe loader reads."""
    return pickle.PROTO + b"\x02" + _opcodes(value) + pickle.STOP


def _opcodes(value: object) -> bytes:
    match value:
        case Pickled():
            return value
        case str():
            text = value.encode()
            return pickle.BINUNICODE + struct.pack("<I", len(text)) + text
        case tuple():
            return pickle.MARK + _each(value) + pickle.TUPLE
        case list():
            return pickle.EMPTY_LIST + pickle.MARK + _each(value) + pickle.APPENDS
        case dict():
            pairs = b"".join(map(_each, cast("dict[Any, Any]", value).items()))
            return pickle.EMPTY_DICT + pickle.MARK + pairs + pickle.SETITEMS
        case None | int() | float():
            return pickle.dumps(value, protocol=2)[2:-1]
        case _:
            raise TypeError(f"cannot pickle {value!r}")


def _each(values: Any) -> bytes:
    return b"".join(map(_opcodes, values))
