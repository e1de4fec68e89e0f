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
    return Pickled(function + opcodes(args) + pickle.REDUCE)


def instance(cls: Pickled, state: object = None) -> Pickled:
    """Refer to an instance with this state."""
    built = b"" if state is None else opcodes(state) + pickle.BUILD
    return Pickled(cls + pickle.EMPTY_TUPLE + pickle.NEWOBJ + built)


def persistent(identity: object) -> Pickled:
    """Refer to something that lies outside the pickle."""
    return Pickled(opcodes(identity) + pickle.BINPERSID)


def dumps(value: object) -> bytes:
    """Pickle plain data and `Pickled` parts, in the protocol that torch's safe loader reads."""
    return pickle.PROTO + b"\x02" + opcodes(value) + pickle.STOP


class Memo:
    """Defines objects once, at the start of a pickle, and refers to them by number."""

    def __init__(self) -> None:
        self.definitions, self._count = bytearray(), 0

    def __call__(self, value: object) -> Pickled:
        """Define an object, and refer to it."""
        number, self._count = self._count, self._count + 1
        if number < 256:
            put, get, index = pickle.BINPUT, pickle.BINGET, bytes([number])
        else:
            put, get, index = pickle.LONG_BINPUT, pickle.LONG_BINGET, struct.pack("<I", number)
        self.definitions += opcodes(value) + put + index + pickle.POP
        return Pickled(get + index)

    def template(self, cls: Pickled, *fields: str) -> bytes:
        """Return the opcodes of an instance, with a `%b` for the value of each field."""
        assert self._count + len(fields) < ord("%"), "a number would be read as a format"
        return instance(self(cls), {self(field): Pickled(b"%b") for field in fields})


def opcodes(value: object) -> bytes:
    """Return what leaves plain data, or a `Pickled` part, on the stack."""
    if type(value) is int and 0 <= value < 1 << 31:
        if value < 1 << 16:
            return (
                pickle.BININT1 + b"%c" % value
                if value < 256
                else pickle.BININT2 + struct.pack("<H", value)
            )
        return pickle.BININT + struct.pack("<i", value)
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
    return b"".join(map(opcodes, values))
