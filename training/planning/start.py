"""What a run starts from: random weights for a config, and a tokenizer with added tokens."""

import tempfile
import zlib
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from ...bridge.architecture import Architecture
from ...bridge.boxes import Box
from ...bridge.convert.importing import plan_import
from ...bridge.convert.shards import Conversion
from ...bridge.formats.files import parse_json
from ...bridge.hf import hub
from ...bridge.hf.source import Source, config_bytes, read_config
from ...bridge.plan import Plan
from ...bridge.tensors import Array, TensorInfo
from ...common.errors import InputError
from ...profiles.settings import Profile
from ..data.corpus import load_tokenizer

#: How the record of a checkpoint with random weights says so.
RANDOM = "the weights are random, not the source's"


class _RandomWeights:
    """A model's tensors as transformers initializes them. A row depends on its name and seed."""

    def __init__(self, model: Architecture, plan: Plan, seed: int) -> None:
        self.tensors = {name: TensorInfo("float32", shape) for name, shape in plan.hf.items()}
        self._keys = {move.source: move.target for move in plan.moves}
        self._model, self._seed = model, seed

    def read_into(self, key: str, box: Box, out: Array) -> None:
        name = self._keys[key]
        if name.endswith("bias"):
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


class Vocabulary:
    """The config and tokenizer that the trained model is to have.

    Attributes:
        assets: Their files.
        size: The rows of its embeddings.
        added: The tokens that `train.add_tokens` brought.
    """

    def __init__(self, assets: Mapping[str, bytes], size: int, profile: Profile) -> None:
        self.assets, self.size = assets, size
        self.added: list[int] = []
        if profile.train.add_tokens or profile.data.chat_template:
            self._change(profile)

    @cached_property
    def tokenizer(self) -> Any:
        """The tokenizer, or `None` if the model has none. Loading it takes seconds."""
        with tempfile.TemporaryDirectory(prefix="tokenizer-") as folder:
            for name, content in self.assets.items():
                Path(folder, name).parent.mkdir(parents=True, exist_ok=True)
                Path(folder, name).write_bytes(content)
            return load_tokenizer(Path(folder))

    def _change(self, profile: Profile) -> None:
        if not (tokenizer := self.tokenizer):
            raise InputError(
                "train.add_tokens and data.chat_template need a tokenizer, and the model has none",
                "Add one to its folder.",
            )
        if template := profile.data.chat_template:
            tokenizer.chat_template = template.expanduser().read_text("utf-8-sig")
        known = tokenizer.get_vocab()
        new = [token for token in dict.fromkeys(profile.train.add_tokens) if token not in known]
        tokenizer.add_tokens(new, special_tokens=True)
        self.added = tokenizer.convert_tokens_to_ids(new)
        with tempfile.TemporaryDirectory(prefix="tokenizer-") as folder:
            tokenizer.save_pretrained(folder)
            saved = hub.assets(Path(folder))
            files = {path.relative_to(folder).as_posix(): path.read_bytes() for path in saved}
        # Some models have spare rows already.
        if (needed := max(self.added, default=0) + 1) > self.size:
            self.size = needed
            entries = parse_json(self.assets[hub.CONFIG], Path(hub.CONFIG))
            files[hub.CONFIG] = config_bytes(entries | {"vocab_size": needed})
        self.assets = {**self.assets, **files}
