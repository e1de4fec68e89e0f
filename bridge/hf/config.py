"""A Hugging Face `config.json`, with its family and the fate of each entry."""

import json
import shlex
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, cast

from ...common.errors import InputError, listed
from ...profiles.settings import Convert
from ..architecture import Architecture
from ..components import LANGUAGE, WRAPPER
from ..families.coverage import Fate, is_inert, unmapped
from ..families.family import Family
from ..families.registry import family_of
from ..families.rope import lacks_base
from ..formats.quantized import Quantization, quantization_of
from ..megatron.prediction import layer_prefixes, prediction_weights
from ..megatron.weights import LANGUAGE_MODEL
from ..plan import Plan, build_plan
from ..vision.config import QUANTIZATION, TEXT, Vision, is_wrapper, map_vision, text_model
from ..vision.families import VISION_FAMILIES, vision_family_of
from ..vision.plan import whole_plan

_SKIPPED = "modules_to_not_convert"


@dataclass(frozen=True)
class HFConfig:
    """A config that has been mapped.

    Attributes:
        entries: The config of the model that is converted, without quantization.
        text: That of its text model, which is the same unless it has `vision`.
        family: The family of that.
        fates: What becomes of each entry of the file.
        model: What it describes, unless an entry was refused.
        quantization: How its weights are quantized, if they are.
        text_only: Whether it is the text model of a multimodal one.
        vision: How it takes images, if it does.
        fused: As for `build_plan`, where names do not tell the forms of experts apart.
        quantization_config: The entry from which `quantization` was read.
    """

    entries: Mapping[str, Any]
    text: Mapping[str, Any]
    family: Family
    fates: Sequence[Fate]
    model: Architecture | None
    quantization: Quantization | None = None
    text_only: bool = False
    vision: Vision | None = None
    fused: Mapping[str, Sequence[int]] = field(default_factory=dict[str, Sequence[int]])
    quantization_config: Mapping[str, Any] = field(default_factory=dict[str, Any])

    @property
    def prefix(self) -> str:
        """What its checkpoint has before the keys of the text model."""
        return LANGUAGE_MODEL if self.vision else ""

    @property
    def architecture(self) -> Architecture:
        """What the config describes.

        Raises:
            InputError: It has entries that cannot be mapped. All are named.
        """
        refused = [fate for fate in self.fates if fate.fate == "refused"]
        if self.model and not refused:
            return self.model
        remedy = "docs/families.md says what is supported."
        if unknown := [fate.name for fate in refused if fate.reason.startswith("unknown")]:
            names = (name if name.isidentifier() else json.dumps(name) for name in unknown)
            override = shlex.quote(f"convert.ignore_fields=[{','.join(names)}]")
            remedy += f" If you know that a field has no effect, add --set {override}."
        problems = [f"{fate.name}: {fate.reason}" for fate in refused]
        raise InputError(listed("config.json cannot be mapped", problems), remedy)

    @property
    def warnings(self) -> list[str]:
        """What it leaves to a default, and may well have meant to say."""
        if not (self.model and lacks_base(self.text)):
            return []
        return [
            f"config.json gives RoPE no rope_theta, so its base is the default of "
            f"{self.model.rotary_base:,}, as in transformers. Add the one that it was trained with"
        ]

    def plan(
        self, names: Collection[str] = (), *, loaded: bool = False, keys: Collection[str] = ()
    ) -> Plan:
        """Plan the conversion.

        Args:
            names: Its Hugging Face tensors, if they are known.
            loaded: Name the linears as transformers' modules do, which its files may not.
            keys: A checkpoint's, of whose multi-token-prediction layers it is to take care too.
        """
        family, model = self.family, self.architecture
        extra = family.config(self.text)[family.extra_layers] if family.extra_layers else 0
        predicting = [*prediction_weights(model, keys)]
        if predicting and not family.prediction:
            raise InputError(
                f"the checkpoint has multi-token-prediction layers, whose names in a "
                f"{family.model_type} model are not known here",
                "Export it with the tool that trained it, or save it there without those layers.",
            )
        extra = extra if type(extra) is int else 0
        text_plan = partial(
            build_plan,
            family,
            model,
            extra_layers=extra,
            loaded=loaded,
            predicting=predicting,
            fused=None if loaded else self.fused,
        )
        if self.vision:
            return whole_plan(self.vision, names, text_plan, loaded=loaded)
        return text_plan(names)

    def prediction_depths(self, names: Collection[str]) -> int:
        """Count the multi-token-prediction layers among some tensors, if this family runs them."""
        model = self.architecture
        if not self.family.prediction or model.dsa_indexer_topk or model.window_size:
            return 0
        return sum(name.endswith((".eh_proj.weight", "mtp.fc.weight")) for name in names)

    def plan_with_prediction(self, names: Collection[str]) -> Plan:
        """Plan the conversion with those layers as weights of the Megatron model."""
        return self.plan(names, keys=layer_prefixes(self.prediction_depths(names)))


def map_config(entries: Mapping[str, Any], options: Convert) -> HFConfig:
    """Find a config's family, and give each of its entries a fate.

    Raises:
        InputError: It has no family, or only its text model has one and was not asked for.
    """
    vision = vision_family_of(entries)
    if not is_wrapper(entries, vision):
        if "model_type" not in entries:
            raise InputError(
                "config.json has no model_type", "Give a model in transformers' format."
            )
        return _map_text(family_of(entries["model_type"]), entries, options)
    text = _map_text(*text_model(entries, vision), options)
    own = [name for name in entries if name not in text.text and name not in (TEXT, QUANTIZATION)]
    fates = [
        *text.fates,
        *[Fate(TEXT, "mapped", "its entries are listed here")] * (TEXT in entries),
    ]
    if options.text_only:
        if text.model and text.model.image_ffn_hidden_size:
            reason = "has experts for images, so no text model of transformers could hold it"
            fates.append(Fate(TEXT, "refused", reason))
        fates += [Fate(name, "ignored", WRAPPER.reason) for name in own]
        if isinstance(skipped := text.quantization_config.get(_SKIPPED), list):
            names = [LANGUAGE.own_name(str(n)) or n for n in cast("list[Any]", skipped)]
            text = replace(text, quantization_config={**text.quantization_config, _SKIPPED: names})
        return replace(text, entries=_alone(text, options), fates=fates, text_only=True)
    if not vision:
        raise InputError(
            f"{entries.get('model_type')} is a multimodal model, and only its text model converts",
            "To convert that alone and drop the rest, add --set convert.text_only=true. These "
            f"convert whole: {', '.join(sorted(VISION_FAMILIES))}.",
        )
    whole = _unquantized(entries)
    mapped, refused = map_vision(vision, whole, text.model)
    passed = Fate("", "mapped", "given to transformers' tower and projector")
    fates += [unmapped(n, entries[n]) if is_inert(n) else replace(passed, name=n) for n in own]
    return replace(text, entries=whole, fates=[*fates, *refused], vision=mapped)


def _map_text(family: Family, entries: Mapping[str, Any], options: Convert) -> HFConfig:
    fates: list[Fate] = []
    quantization = None
    if (stated := entries.get(QUANTIZATION)) is not None:
        try:
            quantization = quantization_of(stated)
            fates.append(Fate(QUANTIZATION, "mapped", f"lossy: {quantization.description}"))
        except ValueError as error:
            fates.append(Fate(QUANTIZATION, "refused", str(error)))
        entries = _unquantized(entries)
    mapped = family.map_config(entries, options.ignore_fields)
    config = HFConfig(entries, entries, family, [*mapped.fates, *fates], mapped.model, quantization)
    return replace(config, quantization_config=stated) if quantization else config


def _alone(text: HFConfig, options: Convert) -> dict[str, Any]:
    """Return a text model's config without the entries that only its wrapper knew."""
    plain = family_of(text.entries["model_type"]).map_config(text.entries, options.ignore_fields)
    unknown = {
        f.name for f in plain.fates if f.fate == "refused" and f.reason.startswith("unknown")
    }
    entries = {name: value for name, value in text.entries.items() if name not in unknown}
    if text.model and entries.get("head_dim", 0) is None:
        entries["head_dim"] = text.model.kv_channels
    return entries


def _unquantized(entries: Mapping[str, Any]) -> dict[str, Any]:
    return {
        name: _unquantized(value) if name == TEXT and value else value
        for name, value in entries.items()
        if name != QUANTIZATION
    }
