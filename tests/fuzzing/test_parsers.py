"""What the fuzzer has found, and its own sound files, which must be read."""

import importlib.util
import struct
import tracemalloc
from pathlib import Path

import pytest

from megaferry.profiles import InputError

_spec = importlib.util.spec_from_file_location("parsers", Path(__file__).with_name("parsers.py"))
_spec.loader.exec_module(parsers := importlib.util.module_from_spec(_spec))

INDEX = parsers.indexes()[0]
LAST_MEMO = b"\x80\x02Nr\xff\xff\xff\x3f."
FINDINGS = {
    "a pickle's memo at a billion": ("pickle", LAST_MEMO),
    "the same in .metadata": ("metadata", LAST_MEMO),
    "the same in a file from before zips": ("zip", LAST_MEMO),
    "a bytearray of a gigabyte": ("pickle", b"\x80\x05\x96" + struct.pack("<Q", 1 << 30)),
    "a key of a million nested tuples": ("pickle", b"\x80\x02}N" + b"\x85" * 10**6 + b"Ns."),
    "a key that doubles sixty times": ("pickle", b"\x80\x02}N" + b"2\x86" * 60 + b"Ns."),
    "a state for a function": ("pickle", b"\x80\x02ctorch\nSize\n}X\1\0\0\0aNsb."),
    "more sequences than a size can count": ("idx", INDEX[:18] + b"\xff" * 8 + INDEX[26:]),
    "more documents than a size can count": ("idx", INDEX[:26] + b"\xff" * 8 + INDEX[34:]),
    "a negative length": ("idx", INDEX[:34] + struct.pack("<3i", 3, -4, 13) + INDEX[46:]),
}


@pytest.mark.parametrize("name", FINDINGS)
def test_a_finding_is_refused_in_little_memory(tmp_path, name):
    parser, content = FINDINGS[name]
    tracemalloc.start()
    try:
        with pytest.raises(InputError):
            parsers.PARSERS[parser][0](tmp_path, content)
        assert tracemalloc.get_traced_memory()[1] < 16 << 20
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("name", parsers.PARSERS)
def test_the_fuzzer_starts_from_a_file_that_is_read(tmp_path, name):
    parse, sound_files = parsers.PARSERS[name]
    parse(tmp_path, content := sound_files()[0])
    with pytest.raises(InputError):
        parse(tmp_path, content[: len(content) // 2])
