"""A family: one architecture's config fields and tensor rules, as data."""

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from ...common import limits
from ..architecture import Architecture
from .coverage import Fate, unmapped
from .fields import FULL, Config, Field, Settings
from .rules import Forms


@dataclass(frozen=True)
class MappedConfig:
    """The fate of each entry of a config, and the model that it describes if none was refused."""

    fates: Sequence[Fate]
    model: Architecture | None


@dataclass(frozen=True)
class Prediction:
    """How the multi-token-prediction layers are named.

    Attributes:
        prefix: What stands before the names in `Family.layer`, from `{depth}` or `{layer}`.
        tensors: The rules for their other weights.
        own_prefix: What stands before those, if that is another prefix.
        copies: What each calls its copies of the embedding and of the head.
    """

    prefix: str
    tensors: Mapping[str, Forms]
    own_prefix: str = ""
    copies: tuple[str, ...] = ()


@dataclass(frozen=True, kw_only=True)
class Family:
    """One architecture, declared once for both directions.

    Attributes:
        model_type: As in `config.json`.
        architecture: The class in transformers that is its causal language model.
        defaults: What transformers assumes for entries that a config leaves out.
        constants: Fields of `Architecture` that every model of the family has.
        fields: How the entries of a config are mapped.
        ignored: Entries that have no effect, each with the reason.
        synonyms: Other names of entries, each with the name that `fields` uses.
        base: The prefix that a checkpoint of the model without its head lacks.
        layer_prefix: What stands before the names in `layer`.
        tensors: The rule for each Megatron weight outside the layers.
        layer: The rule for each Megatron weight of a layer. Those that a model lacks are skipped.
        carried: Patterns of tensors that are kept for export but not used, each with the reason.
        extra_layers: The entry that counts multi-token-prediction layers after the last one.
        prediction: The names of such layers.
        loaded_base: What transformers' modules call `base`, if its files call it otherwise.
        runs_as: The `model_type` whose class computes the same, if transformers lacks this one.
        other_classes: Other names that `architectures` may give.
    """

    model_type: str
    architecture: str
    defaults: Mapping[str, Any]
    constants: Mapping[str, Any]
    fields: Sequence[Field]
    ignored: Mapping[str, str] = field(default_factory=dict[str, str])
    synonyms: Mapping[str, str] = field(default_factory=dict[str, str])
    base: str = "model."
    layer_prefix: str = "model.layers.{layer}."
    tensors: Mapping[str, Forms]
    layer: Mapping[str, Forms]
    carried: Mapping[str, str] = field(default_factory=dict[str, str])
    extra_layers: str | None = None
    prediction: Prediction | None = None
    loaded_base: str | None = None
    runs_as: str | None = None
    other_classes: Sequence[str] = ()

    def derive(
        self, *, fields: Sequence[Field] = (), without: Collection[str] = (), **changes: Any
    ) -> "Family":
        """Declare a family by how it differs from this one.

        Args:
            fields: More fields. Each replaces the one with the same first name.
            without: The first names of fields that the new family lacks.
            **changes: Any attribute. Mappings are merged, and the rest replaced.
        """
        gone = {*without, *(added.names[0] for added in fields)}
        kept = [existing for existing in self.fields if existing.names[0] not in gone]
        for name, change in changes.items():
            if isinstance(change, Mapping):
                changes[name] = {**getattr(self, name), **change}
        return replace(self, fields=[*kept, *fields], **changes)

    def config(self, entries: Mapping[str, Any]) -> Config:
        """Return a `config.json` as transformers sees it."""
        given = {self.synonyms.get(name, name): value for name, value in entries.items()}
        return Config({**self.defaults, **given})

    def map_config(self, entries: Mapping[str, Any], ignore: Collection[str] = ()) -> MappedConfig:
        """Give each entry of a config its fate.

        Args:
            entries: The config.
            ignore: Unknown entries that the user vouches for.
        """
        config, settings = self.config(entries), dict(self.constants)
        fates = {"model_type": Fate("model_type", "mapped", f"the family {self.model_type}")}
        fates["architectures"] = self._head(entries.get("architectures"))
        for mapped in self.fields:
            try:
                produced = mapped.to_megatron(config)
            except (ValueError, TypeError, AttributeError, LookupError, ArithmeticError) as error:
                fates |= _blame(mapped, entries, error)
                continue
            settings |= produced
            reason = ", ".join(produced) or "this value needs no setting"
            fates |= {name: Fate(name, "mapped", reason) for name in mapped.names}

        # transformers writes this list into some configs whose family does not read it.
        types = entries.get("layer_types")
        if not settings.get("window_size") and types == [FULL] * min(
            settings.get("num_layers", 0), limits.LAYERS.most
        ):
            fates.setdefault("layer_types", Fate("layer_types", "mapped", "no layer has a window"))

        model = None
        if not any(fate.fate == "refused" for fate in fates.values()):
            model = Architecture.of(settings)
            fates |= {fate.name: fate for fate in self._contradictions(model)}
        listed = [self._fate(name, entries, fates, ignore) for name in entries]
        listed += [f for f in fates.values() if f.fate == "refused" and f.name not in entries]
        return MappedConfig(listed, None if any(f.fate == "refused" for f in listed) else model)

    def describe(self, model: Architecture) -> Settings | None:
        """Return a config that computes what this model does, if the family has one."""
        entries: Settings = {"model_type": self.model_type, "architectures": [self.architecture]}
        for mapped in self.fields:
            entries |= mapped.to_hf(model)
        found = self.map_config(entries).model
        return entries if found and not found.differences(model) else None

    def _head(self, classes: Any) -> Fate:
        stem = self.architecture.removesuffix("ForCausalLM").removesuffix("LMHeadModel")
        known = (self.architecture, f"{stem}Model", *self.other_classes)
        # FSDP2 renames the class that it shards, and transformers saves that name.
        accepted = [str([prefix + name]).lower() for name in known for prefix in ("", "FSDP")]
        if classes and str(classes).lower() not in accepted:
            return Fate("architectures", "refused", f"only {self.architecture} is supported")
        return Fate("architectures", "mapped", "Megatron-Core's language model")

    def _fate(
        self, name: str, entries: Mapping[str, Any], fates: dict[str, Fate], ignore: Collection[str]
    ) -> Fate:
        usual = self.synonyms.get(name, name)
        if usual != name and entries.get(usual, entries[name]) != entries[name]:
            return Fate(name, "refused", f"contradicts {usual}")
        if usual in fates:
            return replace(fates[usual], name=name)
        if usual in self.ignored:
            return Fate(name, "ignored", self.ignored[usual])
        if usual == self.extra_layers:
            if type(entries[name]) is int and (problem := limits.LAYERS.problem(entries[name])):
                return Fate(name, "refused", f"too many {problem}")
            return Fate(
                name, "ignored", "multi-token-prediction layers are carried beside the model"
            )
        if name in ignore:
            return Fate(name, "ignored", "listed in convert.ignore_fields")
        return unmapped(name, entries[name])

    def _contradictions(self, model: Architecture) -> list[Fate]:
        problems = {
            "num_query_groups": model.num_attention_heads % model.num_query_groups
            and f"does not divide the {model.num_attention_heads} attention heads",
            "kv_channels": model.kv_channels < 1 and "leaves no width for a head",
            "moe_router_topk": model.moe_router_topk > (model.num_moe_experts or math.inf)
            and f"is more than the {model.num_moe_experts} experts",
            "linear_num_key_heads": model.linear_num_value_heads % model.linear_num_key_heads
            and f"does not divide the {model.linear_num_value_heads} value heads",
            "mamba_num_groups": (model.mamba_num_heads or 0) % model.mamba_num_groups
            and f"does not divide the {model.mamba_num_heads} Mamba heads",
            "window_num_query_groups": model.num_attention_heads
            % (model.window_num_query_groups or 1)
            and f"does not divide the {model.num_attention_heads} attention heads",
            "rope_type": model.rotary_interleaved
            and model.position_embedding_type == "yarn"
            and "Megatron-Core has no YaRN for a RoPE on neighbouring channels",
        } | model.oversized()
        names = {getattr(mapped, "megatron", None): mapped.names[0] for mapped in self.fields}
        return [Fate(names.get(k, k), "refused", str(text)) for k, text in problems.items() if text]


def _blame(mapped: Field, entries: Mapping[str, Any], error: Exception) -> dict[str, Fate]:
    """Refuse the first of a field's entries that is set, and no others, to say each thing once."""
    first = next((name for name in mapped.names if entries.get(name) is not None), mapped.names[0])
    reason = str(error) if isinstance(error, ValueError) else f"cannot be read ({error})"
    fates = {name: Fate(name, "mapped", f"together with {first}") for name in mapped.names}
    return fates | {first: Fate(first, "refused", reason)}
