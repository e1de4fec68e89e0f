"""A Hugging Face `config.json`, with its family and the fate of each entry."""

import json
import shlex
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, cast

from ...common.errors import InputError, listed
from ...profiles.settings import Convert
from ..architecture import Architecture
from ..components import WRAPPER
from ..families.coverage import Fate
from ..families.family import Family
from ..families.registry import family_of
from ..families.rope import lacks_base
from ..formats.quantized import Quantization, quantization_of
from ..megatron.prediction import prediction_weights
from ..plan import Plan, build_plan

_QUANTIZATION = "quantization_config"
# What a multimodal wrapper states on behalf of its text model.
_INHERITED = ("bos_token_id", "eos_token_id", "pad_token_id", "dtype", "torch_dtype", _QUANTIZATION)


@dataclass(frozen=True)
class HFConfig:
    """A config that has been mapped.

    Attributes:
        entries: The config of the model that is converted: the text model's, without quantization.
        family: Its family.
        fates: What becomes of each entry of the file.
        model: What it describes, unless an entry was refused.
        quantization: How its weights are quantized, if they are.
        text_only: Whether it is the text model of a multimodal one.
    """

    entries: Mapping[str, Any]
    family: Family
    fates: Sequence[Fate]
    model: Architecture | None
    quantization: Quantization | None = None
    text_only: bool = False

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
        if not (self.model and lacks_base(self.entries)):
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
        extra = family.config(self.entries)[family.extra_layers] if family.extra_layers else 0
        predicting = [*prediction_weights(model, keys)]
        if predicting and not family.prediction:
            raise InputError(
                f"the checkpoint has multi-token-prediction layers, whose names in a "
                f"{family.model_type} model are not known here",
                "Export it with the tool that trained it, or save it there without those layers.",
            )
        extra = extra if type(extra) is int else 0
        return build_plan(family, model, names, extra, loaded=loaded, predicting=predicting)


def map_config(entries: Mapping[str, Any], options: Convert) -> HFConfig:
    """Find a config's family, and give each of its entries a fate.

    Raises:
        InputError: It has no family, or is multimodal and its text model was not asked for.
    """
    fates: list[Fate] = []
    wrapped = isinstance(entries.get("text_config"), dict)
    if wrapped:
        entries, fates = _text_model(entries, options)
    if "model_type" not in entries:
        raise InputError("config.json has no model_type", "Give a model in transformers' format.")
    family = family_of(entries["model_type"])

    quantization = None
    if entries.get(_QUANTIZATION) is not None:
        try:
            quantization = quantization_of(entries[_QUANTIZATION])
            fates.append(Fate(_QUANTIZATION, "mapped", f"lossy: {quantization.description}"))
        except ValueError as error:
            fates.append(Fate(_QUANTIZATION, "refused", str(error)))
        entries = {name: value for name, value in entries.items() if name != _QUANTIZATION}
    mapped = family.map_config(entries, options.ignore_fields)
    return HFConfig(entries, family, [*mapped.fates, *fates], mapped.model, quantization, wrapped)


def _text_model(wrapper: Mapping[str, Any], options: Convert) -> tuple[dict[str, Any], list[Fate]]:
    text = dict(cast("dict[str, Any]", wrapper["text_config"]))
    family = family_of(text.setdefault("model_type", f"{wrapper.get('model_type')}_text"))
    if not options.text_only:
        raise InputError(
            f"{wrapper.get('model_type')} is a multimodal model, and only its text model converts",
            "To convert that alone and drop the rest, add --set convert.text_only=true.",
        )
    text = {name: wrapper[name] for name in _INHERITED if name in wrapper} | text
    text["architectures"] = [family.architecture]
    if "tie_word_embeddings" in wrapper:
        text["tie_word_embeddings"] = wrapper["tie_word_embeddings"]
    fates = [Fate("text_config", "mapped", "its entries are listed here")]
    reason = WRAPPER.reason
    fates += [Fate(n, "ignored", reason) for n in wrapper if n not in text and n != "text_config"]
    return text, fates
