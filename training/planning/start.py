"""Random weights for a config, for a run to start from."""

import zlib
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from ...bridge.architecture import Architecture
from ...bridge.boxes import Box
from ...bridge.convert.importing import plan_import
from ...bridge.convert.shards import Conversion
from ...bridge.hf import hub
from ...bridge.hf.source import Source, read_config
from ...bridge.plan import Plan
from ...bridge.tensors import Array, TensorInfo
from ...profiles.settings import Profile

#: How the record of a checkpoint with random weights says so.
RANDOM = "the weights are random, not the source's"
_ONES = (".D", "dt_bias", "out_norm.weight", "layer_scalar", "router.scale", "per_expert_scale")


class _RandomWeights:
    """A model's tensors as transformers initializes them. A row depends on its name and seed."""

    def __init__(self, model: Architecture, plan: Plan, seed: int) -> None:
        self.tensors = {name: TensorInfo("float32", shape) for name, shape in plan.hf.items()}
        self._keys = {move.source: move.target for move in plan.moves}
        self._model, self._seed = model, seed

    def read_into(self, key: str, box: Box, out: Array) -> None:
        name = self._keys[key]
        if name.endswith("A_log"):  # Each head forgets at a rate of its own.
            out[...] = np.log1p(np.asarray(box[0]))
        elif name.endswith(_ONES):
            out[...] = 1
        elif "bias" in name:
            out[...] = 0
        elif "norm" in name:
            out[...] = not self._model.layernorm_zero_centered_gamma
        else:
            width, columns = self.tensors[key].shape[-1], box[-1]
            for row in np.ndindex(out.shape[:-1]):
                place = [axis[int(index)] for axis, index in zip(box, row, strict=False)]
                generator = np.random.default_rng([self._seed, zlib.crc32(key.encode()), *place])
                values = generator.standard_normal(width, np.float32) * self._model.init_method_std
                out[row] = values[columns.start : columns.stop : columns.step]


@dataclass(frozen=True)
class _RandomSource(Source):
    seed: int = 0

    @property
    def lossy_steps(self) -> list[str]:
        return [f"{RANDOM} (seed {self.seed})"]


def plan_random(location: hub.Location, destination: Path, profile: Profile) -> Conversion:
    """Lay out a checkpoint of random weights for a config, which every layout then loads alike."""
    config, seed = read_config(location, profile.convert), profile.train.seed
    hub.download(location, weights=False)
    plan = config.plan()
    weights = _RandomWeights(config.architecture, plan, seed)
    source = _RandomSource(location, config, plan, weights, seed=seed)
    return plan_import(source, destination, profile.convert)
