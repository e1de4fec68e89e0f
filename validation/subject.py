"""What the gates examine: a Hugging Face model, and a checkpoint that claims to equal it."""

import shlex
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

from ..bridge.architecture import Architecture
from ..bridge.boxes import Box
from ..bridge.formats.chunks import ChunkStore
from ..bridge.hf.config import HFConfig, map_config
from ..bridge.hf.source import Source
from ..bridge.megatron.checkpoint import Checkpoint
from ..bridge.megatron.restacking import Restacked
from ..bridge.megatron.weights import LAYERS, MLP_PARTS, Weight, layer_of, stored_key, within_layer
from ..bridge.plan import Plan
from ..bridge.tensors import PRECISIONS
from ..bridge.vision.config import Vision
from ..profiles.settings import Profile
from .evidence import FailedCase, Location, Owner

CARRIED = "the config.json that it carries"


@dataclass(frozen=True)
class Subject:
    """The two sides, with the settings and the command that repeats the check."""

    source: Source
    checkpoint: Checkpoint
    profile: Profile
    recheck_command: str

    @cached_property
    def found(self) -> Restacked:
        """The source's weights, as far as the checkpoint has them."""
        return self.checkpoint.find(self.source.plan)

    @cached_property
    def weights(self) -> ChunkStore:
        """Reads those weights."""
        return ChunkStore(self.found.tensors)

    @cached_property
    def carried_config(self) -> HFConfig | None:
        """The Hugging Face config that the checkpoint carries."""
        if not ((record := self.checkpoint.record) and (entries := self.checkpoint.hf_config())):
            return None
        options = self.profile.convert.model_copy(update={"ignore_fields": record.ignore_fields})
        return map_config(entries, options)

    @cached_property
    def stated(self) -> dict[str, Architecture]:
        """The model according to each config that the checkpoint holds. Megatron's comes last."""
        stated: dict[str, Architecture] = {}
        model = self.source.config.architecture
        if self.carried_config:
            model = stated[CARRIED] = self.carried_config.architecture
        if stored := self.checkpoint.config:
            stored.check_supported()
            stated[stored.origin] = stored.over(model)
        return stated

    @property
    def vision(self) -> Vision | None:
        """How Megatron's model takes images: likewise by the checkpoint's own config."""
        own, source = self.carried_config, self.source.config.vision
        return source and ((own and own.vision) or source)

    @property
    def model(self) -> Architecture:
        """What Megatron builds: the checkpoint's own config, wherever it has one."""
        return [self.source.config.architecture, *self.stated.values()][-1]

    @cached_property
    def own_plan(self) -> Plan:
        """The plan of that model."""
        source = self.source
        same = self.model == source.config.architecture
        return source.plan if same else replace(source.config, model=self.model).plan()

    def place_of(self, key: str, layer: int | None = None) -> Location:
        """Return where a key of the checkpoint lies."""
        if component := self.source.plan.tower_keys.get(key):
            return Location(module=component, tensor=key)
        found = _place_of(key, layer, self.source.config.architecture.halves)
        return found.model_copy(update={"tensor": stored_key(key, self.checkpoint.prefix)})

    @property
    def lossy_steps(self) -> list[str]:
        """What lies between the two sides that cannot be undone."""
        dtype = self.profile.convert.dtype
        dtype = "the source's types" if dtype == "source" else dtype
        return self.source.lossy_steps + ([f"weights are rounded to {dtype}"] if dtype else [])

    def rounding(self, name: str) -> str | None:
        """Return the type to which `convert.dtype` says that a Hugging Face tensor was rounded."""
        dtype = self.profile.convert.dtype
        return (
            self.source.store.tensors[name].dtype
            if dtype == "source"
            else dtype and PRECISIONS[dtype]
        )

    def case(
        self,
        gate: str,
        symptom: str,
        *fix_actions: str,
        owner: Owner = "model",
        location: Location | None = None,
        cause: str | None = None,
    ) -> FailedCase:
        """Describe a fault."""
        return FailedCase(
            gate=gate,
            owner=owner,
            location=location or Location(),
            symptom=symptom,
            cause=cause,
            fix_actions=list(fix_actions),
            recheck_command=self.recheck_command,
        )


RECONVERT = "Convert the model again with `megaferry import`, or fix the tool that wrote this."


def _place_of(key: str, layer: int | None, halves: int) -> Location:
    if not key.startswith(LAYERS):
        module = key.removeprefix("decoder.").partition(".")[0]
        return Location(module=module.replace("final_norm", "final_layernorm"), tensor=key)
    name, number = within_layer(key), layer_of(key)
    mixer = "mixer" if name.startswith("mixer.") else "self_attention"
    return Location(
        layer=number // halves if layer is None and number is not None else layer,
        module="mlp" if name.startswith(MLP_PARTS) else mixer,
        tensor=key,
    )


def weight_behind(plan: Plan, name: str, part: Box | None = None) -> Weight:
    """Return the Megatron weight that holds a Hugging Face tensor's start, or a part of it."""
    move = next(plan.to_hf.into(name, part))[1] if part else plan.to_hf.by_target[name][0]
    return plan.weight_of(move.reversed())


def recheck_command(model: str, checkpoint: Path, profile: Profile) -> str:
    """Return the command that repeats a verification, with the settings that bear on it."""
    sections = (
        *("convert.", "verify.", "parallel.", "machine.", "train.layers"),
        # On GPUs, the layout follows from these too.
        *("train.recipe", "train.precision", "train.seq_len"),
        *("train.global_batch", "train.micro_batch"),
    )
    return shlex.join(["megaferry", "verify", model, str(checkpoint), *profile.flags(sections)])
