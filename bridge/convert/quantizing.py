"""An export in FP8: which weights are quantized, and with which scales."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cache
from math import prod
from typing import Any

import numpy as np

from ...common.errors import InputError
from ..boxes import Box, locate, split, whole
from ..formats.files import DamagedError
from ..formats.quantized import BlockFP8, Dequantized, TensorFP8, bands, quantization_of
from ..hf.source import Source
from ..plan import Plan
from ..tensors import DTYPES, Array, TensorInfo, TensorStore, bits, read

_E4M3 = "float8_e4m3fn"
_SCALES = "_scale_inv"
_BLOCKS = (128, 64, 32, 16)
_PROJECTION = re.compile(r"(linear_(?!wk|weights)\w+|in_proj|out_proj)\.weight")
# The temporaries of this many elements stay in a core's cache.
_RUN = 1 << 16


@dataclass(frozen=True)
class Fp8Layout:
    """How a model is stored in FP8.

    Attributes:
        config: Its `quantization_config`.
        weights: The type of each quantized weight.
    """

    config: Mapping[str, Any]
    weights: Mapping[str, str]


def layout_of(source: Source) -> Fp8Layout | None:
    """Return the layout that a model has, if it is in FP8."""
    store, config = source.store, source.config
    if not (
        isinstance(store, Dequantized) and isinstance(config.quantization, BlockFP8 | TensorFP8)
    ):
        return None
    weights = {name: store.stored.tensors[name].dtype for name in store.packed}
    return Fp8Layout(config.quantization_config, weights)


def default_layout(plan: Plan, loaded: Plan) -> Fp8Layout:
    """Quantize the layers' projections, in the largest blocks that fit most of them.

    Args:
        plan: The export's.
        loaded: The same, under the names of transformers' modules.
    """
    sources: dict[str, list[str]] = {}
    for weight in {w.key: w for w in plan.weights if w.layer is not None}.values():
        moves, names = plan.to_megatron.by_target[weight.key], plan.to_megatron.sources(weight.key)
        # transformers loses the scales of a tensor that it splits, and of some fused experts.
        is_split = not weight.experts and len(names) != len(loaded.to_megatron.sources(weight.key))
        is_linear = all(len(move.source_box) == 2 and not move.transposed for move in moves)
        if _PROJECTION.search(weight.name) and is_linear and not is_split:
            sources[weight.key] = names
    total = sum(prod(plan.megatron[key]) for key in sources)
    for block in _BLOCKS:
        # It also misreads a partial block, unless that is the only one.
        fit = {
            key: names
            for key, names in sources.items()
            if all(n < block or n % block == 0 for name in names for n in plan.hf[name])
        }
        if 2 * sum(prod(plan.megatron[key]) for key in fit) > total:
            weights = {name: _E4M3 for names in fit.values() for name in names}
            others = {
                re.sub(r"(?<=experts)\.\d+\..*|\.\w+$", "", move.source)
                for move in (*plan.moves, *loaded.moves)
                if move.rank > 1 and move.target not in fit and move.source not in weights
            }
            config = {
                "quant_method": "fp8",
                "fmt": "e4m3",
                "activation_scheme": "dynamic",
                "weight_block_size": [block, block],
                "modules_to_not_convert": sorted({*others, "lm_head"}),
            }
            return Fp8Layout(config, weights)
    raise InputError(
        "convert.quantize=fp8 does not fit this model: its projections are stored transposed, "
        f"or their sizes are not multiples of {_BLOCKS[-1]}",
        "Export it without convert.quantize.",
    )


@dataclass(eq=False)
class Quantized:
    """A store in which some weights appear as FP8 values beside their scales.

    Attributes:
        store: The weights.
        layout: Which of them are quantized.
        kept: The scales of the import. Without them, each block's largest value decides.
    """

    store: TensorStore
    layout: Fp8Layout
    kept: TensorStore | None = None
    tensors: dict[str, TensorInfo] = field(init=False)

    def __post_init__(self) -> None:
        kind = quantization_of(self.layout.config)
        self._block = (kind.rows, kind.columns) if isinstance(kind, BlockFP8) else (1 << 48,) * 2
        self._recent: dict[tuple[str, Box], Array] = {}
        self.tensors = {}
        for name, info in self.store.tensors.items():
            self.tensors[name] = TensorInfo(self.layout.weights.get(name, info.dtype), info.shape)
            if name not in self.layout.weights:
                continue
            if not self.kept:
                grid = (-(-size // n) for size, n in zip(info.shape[-2:], self._block, strict=True))
                self.tensors[name + _SCALES] = TensorInfo("float32", (*info.shape[:-2], *grid))
            elif name + _SCALES in self.kept.tensors:
                self.tensors[name + _SCALES] = self.kept.tensors[name + _SCALES]
            else:
                raise DamagedError(f"the checkpoint has lost the scales of {name}")
        self.tensors |= self.kept.tensors if self.kept else {}

    def read_into(self, key: str, box: Box, out: Array) -> None:
        """Fill `out` with a box of a tensor."""
        if key in self.layout.weights:
            for part in split(box, len(box[-2]) * len(box[-1])):
                self._quantize(key, part, out[locate(part, box)][(0,) * (len(box) - 2)])
        elif key in self.store.tensors:
            self.store.read_into(key, box, out)
        elif self.kept:
            self.kept.read_into(key, box, out)
        else:
            for part in split(box, len(box[-2]) * len(box[-1])):
                scales = self._scales(key.removesuffix(_SCALES), part[:-2])
                out[locate(part, box)] = scales[locate(part[-2:], whole(scales.shape))]

    def _quantize(self, key: str, box: Box, out: Array) -> None:
        """Fill `out` with a part of one matrix."""
        (rows, columns), (height, width) = box[-2:], self._block
        values, scales = read(self.store, key, box).reshape(out.shape), self._scales(key, box[:-2])
        column_blocks = np.arange(columns.start, columns.stop, columns.step) // width
        for block, band in bands(rows, height, max(1, _RUN // len(columns))):
            divisors = np.where(scales[block] == 0, np.float32(1), scales[block])[column_blocks]
            for run in band:
                scaled = values[run].astype(np.float32)
                scaled /= divisors
                out[run] = _rounded(scaled, self.layout.weights[key])

    def _scales(self, key: str, expert: Box) -> Array:
        """Return the grid of one matrix's scales."""
        if (found := self._recent.get((key, expert))) is not None:
            return found
        if self.kept:
            grid = self.kept.tensors[key + _SCALES].shape[len(expert) :]
            found = read(self.kept, key + _SCALES, expert + whole(grid))
            found = found.astype(np.float32).reshape(grid if len(grid) == 2 else (1, 1))
        else:
            found = self._fresh_scales(key, expert)
        if len(self._recent) > 256:
            self._recent.clear()
        self._recent[key, expert] = found
        return found

    def _fresh_scales(self, key: str, expert: Box) -> Array:
        (rows, columns), (height, width) = self.tensors[key].shape[-2:], self._block
        largest: list[Array] = []
        for first in range(0, rows, height):
            band = read(self.store, key, (*expert, range(rows)[first:][:height], range(columns)))
            # Without its sign, a float's bits are ordered as its size is, and NaN comes last.
            sizes = bits(band.reshape(-1, columns))
            sizes &= np.iinfo(sizes.dtype).max >> 1
            by_block = np.maximum.reduceat(sizes.max(0), range(0, columns, width))
            largest.append(by_block.view(band.dtype).astype(np.float32))
        scales = np.stack(largest) / _largest(self.layout.weights[key])
        if not np.isfinite(scales).all():
            raise InputError(
                f"{key} holds NaN or infinity, and cannot be quantized",
                "Export an earlier iteration, or without convert.quantize.",
            )
        scales = np.where(scales > 0, np.maximum(scales, np.finfo(np.float32).tiny), np.float32(1))
        if self.layout.config.get("scale_fmt") == "ue8m0":
            fractions, exponents = np.frexp(scales)
            return np.ldexp(np.float32(1), exponents - (fractions == 0.5))
        return scales


def _largest(dtype: str) -> np.float32:
    return np.float32(448 if dtype == _E4M3 else 57344)


def _rounded(values: Array, dtype: str) -> Array:
    """Round fp32 to the nearest FP8, by a table of its upper half and whether the rest is zero."""
    index = (bits(values) & 0xFFFF) + 0xFFFF
    index |= bits(values)
    index >>= 16
    return _rounding_table(dtype).take(index, mode="wrap").view(DTYPES[dtype].numpy)


@cache
def _rounding_table(dtype: str) -> Array:
    values, most = (np.arange(1 << 16, dtype=np.uint32) << 16).view(np.float32), _largest(dtype)
    with np.errstate(invalid="ignore"):
        clipped = np.where(np.isfinite(values), values.clip(-most, most), values)
        return bits(clipped.astype(DTYPES[dtype].numpy))
