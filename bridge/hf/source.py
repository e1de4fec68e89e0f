"""A Hugging Face model, opened for reading: its config, its plan and its tensors."""

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from ...common import limits
from ...common.errors import InputError, listed
from ...common.fingerprints import Snapshot
from ...profiles.settings import Convert
from ..allocation import without_gc
from ..components import LANGUAGE, WRAPPER, Component, sort_into
from ..formats.chunks import ChunkStore, StoredTensor
from ..formats.files import read_json
from ..formats.pretrained import read_weights
from ..formats.quantized import Dequantized
from ..plan import Plan
from ..tensors import TensorStore, same_bits
from ..vision.plan import with_tensors
from . import hub
from .config import HFConfig, map_config

#: What `torch.compile`, DDP, FSDP and activation checkpointing add to a tensor's name.
WRAPPERS = r"^(?:_orig_mod\.|module\.)+|(?<![^.])_(?:orig_mod|(?:fsdp|checkpoint)_wrapped_module)\."


@dataclass(frozen=True)
class Source:
    """A model in Hugging Face's form.

    Attributes:
        location: Where it is.
        config: Its mapped config.
        plan: Its plan, for the tensors that it has.
        store: Those tensors, dequantized.
        files: The files that hold them.
        seen: Those, its config and its tokenizer, as they were when it was opened.
        is_wrapped: Whether the files' names have `WRAPPERS` in them.
    """

    location: hub.Location
    config: HFConfig
    plan: Plan
    store: TensorStore
    files: Sequence[Path] = ()
    seen: Snapshot = field(default_factory=Snapshot)
    is_wrapped: bool = False

    @property
    def warnings(self) -> list[str]:
        """What the user should know of how it is read."""
        wrapped = (
            "the tensors' names have a wrapper's prefix, such as _orig_mod., which is left off"
        )
        return [*self.config.warnings, *[wrapped] * self.is_wrapped]

    @property
    def lossy_steps(self) -> list[str]:
        """What an import does that an export cannot undo."""
        quantization = self.config.quantization
        steps = [quantization.description] if quantization else []
        if dropped := self.plan.dropped:
            steps.append(f"{len(dropped)} tensors outside the text model are dropped")
        return steps

    def check(self) -> "Source":
        """Refuse tensors that do not match the config, all at once."""
        problems = [f"{n} {p}" for n, p in self.plan.mismatches(self.store.tensors).items()]
        if self.config.vision:
            lacking = {"vision", "projector"} - {weight.component for weight in self.plan.weights}
            problems += [f"there is no tensor of the part {part}" for part in sorted(lacking)]
        if problems:
            raise InputError(
                listed(f"the tensors of {self.location.name} do not match its config", problems),
                "Check that config.json and the weights belong together, and are complete.",
            )
        return self

    def check_tied(self) -> "Source":
        """Refuse a head that differs from the embedding it is tied to, as one would be lost."""
        for copy, original in self.plan.tied.items():
            if not same_bits(self.store, copy, original):
                raise InputError(
                    f"tie_word_embeddings is true, but {copy} differs from {original}",
                    "Set it to false in config.json to keep both.",
                )
        return self


def assets_of(location: hub.Location, config: HFConfig) -> dict[str, bytes]:
    """Return the config and tokenizer files that travel with a model's weights."""
    found = hub.read_assets(location.folder)
    files = {name: found[name] for name in found if config.vision or not hub.is_of_processor(name)}
    # transformers reads plain UTF-8 alone.
    rewrite = not files[hub.CONFIG].lstrip().startswith(b"{") or b"\0" in files[hub.CONFIG]
    if config.quantization or config.text_only or rewrite:
        files[hub.CONFIG] = config_bytes(config.entries)
    return files


def config_bytes(entries: Mapping[str, object]) -> bytes:
    """Write a config as transformers does."""
    return json.dumps(entries, indent=2, sort_keys=True).encode() + b"\n"


def read_config(location: hub.Location, options: Convert) -> HFConfig:
    """Read and map a model's config."""
    files = [*location.remote, *(path.name for path in location.folder.glob("*.json"))]
    hub.refuse_adapter(location.name, files)
    return map_config(read_json(location.folder / hub.CONFIG, limits.CONFIG_BYTES), options)


@without_gc()
def open_source(location: hub.Location, options: Convert) -> Source:
    """Open a model, and download it first if its config can be mapped. Tensors are not checked."""
    config = read_config(location, options)
    config.architecture  # noqa: B018  It raises before any weight is fetched.
    hub.download(location)
    if not hub.has_weights(location.folder):
        raise InputError(
            f"{location.name} has no weights",
            f"A model needs one of: {', '.join(hub.WEIGHT_FILES)}.",
        )
    paths = (location.folder / name for name in hub.WEIGHT_FILES)
    stored, files = read_weights(next(p for p in paths if p.is_symlink() or p.exists()))
    assets = (hub.assets if config.vision else hub.text_assets)(location.folder)
    seen = Snapshot.of([*files, *assets])
    return replace(_source(location, config, stored, files), seen=seen)


def preview_source(location: hub.Location, options: Convert) -> Source | None:
    """Open a model's tensor headers without downloading its weights, if it has any."""
    folder, config = location.folder, read_config(location, options)
    config.architecture  # noqa: B018
    if not location.remote or (folder / hub.WEIGHT_FILES[0]).exists():
        return open_source(location, options) if hub.has_weights(folder) else None
    headers = hub.remote_headers(location)
    stored = {name: StoredTensor(info, ()) for name, info in (headers or {}).items()}
    return _source(location, config, stored, ()) if stored else None


def _source(
    location: hub.Location,
    config: HFConfig,
    stored: Mapping[str, StoredTensor],
    files: Sequence[Path],
) -> Source:
    suspects = (name for name in stored if "module." in name or "_orig_mod." in name)
    plain = {re.sub(WRAPPERS, "", n): t for n, t in stored.items()} if any(suspects) else stored
    # A tensor that is there with and without a prefix stays, to be refused.
    is_wrapped = len(plain) == len(stored) and plain.keys() != stored.keys()
    stored = plain if is_wrapped else stored
    outside: dict[str, Component] = {}
    if config.text_only:
        outside = sort_into((name for name in stored if not LANGUAGE.own_name(name)), [WRAPPER])
        stored = {
            own: tensor for name, tensor in stored.items() if (own := LANGUAGE.own_name(name))
        }
    store: TensorStore = ChunkStore(stored)
    if config.quantization:
        store = Dequantized(store, config.quantization)
    if config.vision or config.text_only:
        ends = ((*name.split(".")[-2:], info.shape) for name, info in store.tensors.items())
        config = replace(config, fused={end[1]: end[2] for end in ends if end[0] == "experts"})
    if config.vision:
        shapes = {name: info.shape for name, info in store.tensors.items()}
        config = replace(config, vision=with_tensors(config.vision, shapes))
    plan = config.plan(store.tensors)
    plan = replace(plan, others={**plan.others, **outside})
    return Source(location, config, plan, store, files, is_wrapped=is_wrapped)
