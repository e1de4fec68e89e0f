"""Quantized weights, presented as the bf16 tensors that they stand for."""

from bisect import bisect_left
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cache
from itertools import product
from sys import intern
from typing import Any, Protocol

import ml_dtypes
import numpy as np

from ...common.errors import InputError, listed
from ..boxes import Box, locate, split
from ..tensors import (
    BLOCK_BYTES,
    DTYPES,
    Array,
    TensorInfo,
    TensorStore,
    assign,
    bits,
    read,
    shared_info,
)

_RESULT = "bfloat16"
_FP8 = ("float8_e4m3fn", "float8_e5m2")
# The indexes of this many elements stay in a core's cache.
_RUN = 1 << 16
_SUPPORTED = "fp8, mxfp4 and the INT4 of compressed-tensors"


class Quantization(Protocol):
    """A way to store a weight as small numbers and their scales."""

    @property
    def description(self) -> str:
        """The lossy step, in the evidence's words."""
        ...

    def find(self, stored: Mapping[str, TensorInfo]) -> dict[str, "Packed"]:
        """Return the weights that are stored this way."""
        ...

    def unpack(self, store: TensorStore, packed: "Packed", box: Box) -> Array:
        """Return a box of such a weight, in bf16."""
        ...


@dataclass(frozen=True, slots=True)
class Packed:
    """The two stored tensors behind one weight, and the shapes of the weight and its scales.

    Attributes:
        unused: What else is stored for it, and concerns only its quantized form.
    """

    values: str
    scales: str
    shape: tuple[int, ...]
    scales_shape: tuple[int, ...]
    unused: tuple[str, ...] = ()


@dataclass(frozen=True)
class BlockFP8:
    """FP8 values with one scale for each block of rows and columns."""

    rows: int
    columns: int

    @property
    def description(self) -> str:
        """The lossy step, in the evidence's words."""
        return f"FP8 weights with {self.rows} x {self.columns} block scales are dequantized to bf16"

    def find(self, stored: Mapping[str, TensorInfo]) -> dict[str, Packed]:
        """Return the weights that are stored this way."""
        found: dict[str, Packed] = {}
        for name, info in stored.items():
            if info.dtype in _FP8 and len(info.shape) >= 2:
                *experts, rows, columns = info.shape
                scales = (*experts, -(-rows // self.rows), -(-columns // self.columns))
                found[name] = Packed(name, intern(f"{name}_scale_inv"), info.shape, scales)
        return found

    def unpack(self, store: TensorStore, packed: Packed, box: Box) -> Array:
        """Scale a table of the 256 values for each block, and look each byte up in its own."""
        *experts, rows, columns = box
        column_blocks = np.arange(columns.start, columns.stop, columns.step) // self.columns
        first, last = rows[0] // self.rows, rows[-1] // self.rows
        needed = (*experts, range(first, last + 1), range(column_blocks[-1] + 1))
        scales = read(store, packed.scales, needed).astype(np.float32)
        values = bits(read(store, packed.values, box))
        unpacked = np.empty(values.shape, np.uint16)
        plain = _fp8_values(store.tensors[packed.values].dtype)
        # An index is its table's start, of which only the lowest byte is ever replaced.
        index = np.empty((min(len(rows), max(1, _RUN // len(columns))), len(columns)), "<i8")
        index[...] = column_blocks * 256
        lowest = index.view(np.uint8)[:, ::8]
        for expert in product(*(range(len(axis)) for axis in experts)):
            for block, band in bands(rows, self.rows, len(index)):
                with np.errstate(over="ignore", invalid="ignore"):
                    tables = scales[expert][block - first, :, None] * plain
                table = bits(tables.astype(ml_dtypes.bfloat16)).reshape(-1)
                for run in band:
                    count = run.stop - run.start
                    lowest[:count] = values[expert][run]
                    table.take(index[:count], mode="wrap", out=unpacked[expert][run])
        return unpacked.view(ml_dtypes.bfloat16)


def bands(rows: range, height: int, most: int) -> Iterator[tuple[int, list[slice]]]:
    """Yield each row of blocks that some rows touch, with its part of them in runs of `most`."""
    start = 0
    while start < len(rows):
        block = rows[start] // height
        stop = bisect_left(rows, (block + 1) * height)
        yield block, [slice(i, min(i + most, stop)) for i in range(start, stop, most)]
        start = stop


@dataclass(frozen=True)
class TensorFP8:
    """FP8 values with one scale for the whole weight."""

    description = (
        "FP8 weights with one scale each are dequantized to bf16, and activations are not quantized"
    )

    def find(self, stored: Mapping[str, TensorInfo]) -> dict[str, Packed]:
        """Return the weights that are stored this way."""
        found: dict[str, Packed] = {}
        for name, info in stored.items():
            if info.dtype in _FP8 and len(info.shape) == 2:
                module, scales = name.removesuffix("weight"), f"{name}_scale_inv"
                rank = len(stored[scales].shape) if scales in stored else 0
                unused = (f"{module}activation_scale", f"{module}input_scale")
                found[name] = Packed(name, scales, info.shape, (1,) * rank, unused)
        return found

    def unpack(self, store: TensorStore, packed: Packed, box: Box) -> Array:
        """Scale a table of the 256 values, and look each byte up."""
        scale = read(store, packed.scales).astype(np.float32).reshape(())
        table = (_fp8_values(store.tensors[packed.values].dtype) * scale).astype(ml_dtypes.bfloat16)
        return table.take(bits(read(store, packed.values, box)), mode="wrap")


@dataclass(frozen=True)
class GroupINT4:
    """compressed-tensors' four-bit integers, eight to a word, with a scale for each group."""

    group: int

    @property
    def description(self) -> str:
        """The lossy step, in the evidence's words."""
        return f"INT4 weights with a scale for every {self.group} are dequantized to bf16"

    def find(self, stored: Mapping[str, TensorInfo]) -> dict[str, Packed]:
        """Return the weights that are stored this way."""
        found: dict[str, Packed] = {}
        for name, info in stored.items():
            if name.endswith(".weight_packed") and info.dtype == "int32" and len(info.shape) == 2:
                weight, (rows, words) = name.removesuffix("_packed"), info.shape
                shapes = (rows, 8 * words), (rows, -(-8 * words // self.group))
                found[weight] = Packed(name, f"{weight}_scale", *shapes, (f"{weight}_shape",))
        return found

    def unpack(self, store: TensorStore, packed: Packed, box: Box) -> Array:
        """Multiply in fp32, and round once. The lowest bits come first, and 8 stands for zero."""
        rows, columns = box[0], np.asarray(box[1])
        words = range(box[1][0] // 8, box[1][-1] // 8 + 1)
        pairs = read(store, packed.values, (rows, words)).view(np.uint8)
        values = np.stack([pairs & 15, pairs >> 4], axis=-1).reshape(len(rows), -1)
        scales = read(store, packed.scales, (rows, range(box[1][-1] // self.group + 1)))
        unpacked = values.take(columns - 8 * words.start, -1).astype(np.float32) - 8
        unpacked *= scales.astype(np.float32).take(columns // self.group, -1)
        return unpacked.astype(ml_dtypes.bfloat16)


@cache
def _fp8_values(dtype: str) -> Array:
    return np.arange(256, dtype=np.uint8).view(DTYPES[dtype].numpy).astype(np.float32)


@dataclass(frozen=True)
class MXFP4:
    """Four-bit values, two to a byte, with one power of two for every 32. Stored transposed."""

    description = "MXFP4 weights are dequantized to bf16"

    def find(self, stored: Mapping[str, TensorInfo]) -> dict[str, Packed]:
        """Return the weights that are stored this way."""
        found: dict[str, Packed] = {}
        for name, info in stored.items():
            if name.endswith("_blocks") and info.dtype == "uint8" and info.shape[3:] == (16,):
                experts, rows, groups, _ = info.shape
                weight = name.removesuffix("_blocks")
                shape = (experts, groups * 32, rows)
                found[weight] = Packed(name, f"{weight}_scales", shape, info.shape[:3])
        return found

    def unpack(self, store: TensorStore, packed: Packed, box: Box) -> Array:
        """Look each byte up, beside its scale, in a table of both its values."""
        experts, columns, rows = box
        groups = range(columns[0] // 32, columns[-1] // 32 + 1)
        values = read(store, packed.values, (experts, rows, groups, range(16)))
        scales = bits(read(store, packed.scales, (experts, rows, groups))).astype(np.uint16)
        pairs = _mxfp4_pairs().take(scales[..., None] << 8 | values, mode="wrap")
        unpacked = pairs.view(ml_dtypes.bfloat16).reshape(len(experts), len(rows), -1)
        (wanted,) = locate((columns,), (range(groups.start * 32, groups.stop * 32),))
        return unpacked[..., wanted].swapaxes(1, 2)


@cache
def _mxfp4_pairs() -> Array:
    values = np.arange(16, dtype=np.uint8).view(ml_dtypes.float4_e2m1fn).astype(np.float32)
    byte = np.arange(256)
    pairs = np.stack([values[byte & 15], values[byte >> 4]], axis=-1)
    with np.errstate(over="ignore"):
        scaled = np.ldexp(pairs, byte[:, None, None] - 127)
    return scaled.astype(ml_dtypes.bfloat16).view(np.uint32).reshape(-1)


def quantization_of(config: Any) -> Quantization:
    """Read a `quantization_config`, or raise `ValueError` for one that is not supported."""
    match config:
        case {"quant_method": "mxfp4"}:
            return MXFP4()
        case {"quant_method": "fp8", "weight_block_size": [int(rows), int(columns)]} if (
            min(rows, columns) > 0
        ):
            return BlockFP8(rows, columns)
        case {"quant_method": "fp8", "weight_block_size": None}:
            return TensorFP8()
        case {"quant_method": "fp8"}:
            raise ValueError("weight_block_size must be two sizes, or null for one scale")
        case {"quant_method": "compressed-tensors"}:
            return _compressed_tensors(config)
        case {"quant_method": str(method)}:
            raise ValueError(f"{method} is not supported, only {_SUPPORTED}")
        case _:
            raise ValueError(f"it names no quant_method; {_SUPPORTED} are supported")


def _compressed_tensors(config: Any) -> Quantization:
    groups: Any = config.get("config_groups")
    match config, [*groups.values()] if hasattr(groups, "values") else None:
        case {"format": "pack-quantized"}, [
            {"weights": {"type": "int", "num_bits": 4, "symmetric": True, "group_size": int(size)}}
        ] if size > 0 and not (config.get("transform_config") or config.get("kv_cache_scheme")):
            return GroupINT4(size)
        case _:
            raise ValueError("of compressed-tensors, only symmetric INT4 in groups is supported")


def _swapped(box: Box) -> Box:
    return (*box[:-2], box[-1], box[-2])


class Dequantized:
    """A store in which every quantized weight and its scales appear as one bf16 tensor."""

    def __init__(self, store: TensorStore, quantization: Quantization) -> None:
        self.stored, self._quantization = store, quantization
        self.packed = quantization.find(store.tensors)
        problems = [
            f"{packed.scales} should have the shape {list(packed.scales_shape)}, but "
            + (f"has {list(scales.shape)}" if scales else "is missing")
            for packed in self.packed.values()
            if not (scales := store.tensors.get(packed.scales))
            or scales.shape != packed.scales_shape
        ]
        if problems:
            raise InputError(
                listed("the scales do not fit quantization_config", problems),
                "Check that config.json and the weights belong to the same model. Blocks that are "
                "cut otherwise, as in MiMo-V2-Flash's keys, are not read: import a copy in bf16.",
            )
        used = {name for p in self.packed.values() for name in (p.values, p.scales, *p.unused)}
        self.tensors = {name: info for name, info in store.tensors.items() if name not in used}
        self.tensors |= {name: shared_info(_RESULT, p.shape) for name, p in self.packed.items()}

    def read_into(self, key: str, box: Box, out: Array) -> None:
        """Fill `out` with a box of a tensor."""
        if key not in self.packed:
            self.stored.read_into(key, box, out)
            return
        # Cut along the rows of the file, so that each part is one run of its bytes.
        is_transposed = isinstance(self._quantization, MXFP4)
        for cut in split(_swapped(box) if is_transposed else box, BLOCK_BYTES // 2):
            part = _swapped(cut) if is_transposed else cut
            unpacked = self._quantization.unpack(self.stored, self.packed[key], part)
            if out.dtype == unpacked.dtype:
                assign(bits(out)[locate(part, box)], bits(unpacked))
            else:
                out[locate(part, box)] = unpacked.astype(np.float32)
