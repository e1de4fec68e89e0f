"""The config of a multimodal model: the text model's within it, and all that is the wrapper's."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, cast

from ...common.errors import InputError
from ..architecture import Architecture
from ..boxes import Shape
from ..families.coverage import Fate, is_inert
from ..families.family import Family
from ..families.fields import number, unread
from ..families.registry import family_of
from .family import VisionFamily

TEXT, TOWER, QUANTIZATION = "text_config", "vision_config", "quantization_config"

# What a wrapper states on behalf of its text model.
_INHERITED = ("bos_token_id", "eos_token_id", "pad_token_id", "dtype", "torch_dtype", QUANTIZATION)
_ROPES = ("rope_scaling", "rope_parameters")
_SECTIONS = "mrope_section"
_TIED = "tie_word_embeddings"


@dataclass(frozen=True)
class Vision:
    """How a model takes images.

    Attributes:
        family: Its vision family.
        entries: Its whole config.
        axes: For each frequency of RoPE, which of time, height and width it follows, if any does.
        two_way: Whether an image's tokens see each other: without a window, and within one.
        shapes: The shape of each key of its tower and projector, as far as files have told them.
    """

    family: VisionFamily
    entries: Mapping[str, Any]
    axes: tuple[int, ...] = ()
    two_way: tuple[bool, bool] = (False, False)
    shapes: Mapping[str, Shape] = field(default_factory=dict[str, Shape])

    @property
    def tower(self) -> dict[str, Any]:
        """The entries of `vision_config`."""
        return {**self.family.vision_defaults, **(self.entries.get(TOWER) or {})}

    @property
    def deepstack(self) -> int:
        """How many of the first layers get features added to their outputs."""
        return len(self.tower["deepstack_visual_indexes"]) if self.family.deepstack else 0

    def computation(self) -> dict[str, Any]:
        """Return what may decide an image's effect, for comparing."""
        own = {name: value for name, value in self.entries.items() if name not in (TEXT, TOWER)}
        stated = {f"{TOWER}.{n}": value for n, value in self.tower.items() if not is_inert(n)}
        stated |= {n: value for n, value in own.items() if TEXT in self.entries and not is_inert(n)}
        return stated | {_SECTIONS: self.axes, "use_bidirectional_attention": self.two_way}


def is_wrapper(entries: Mapping[str, Any], family: VisionFamily | None) -> bool:
    """Tell whether a config is that of a multimodal model."""
    return bool(family) or isinstance(entries.get(TEXT), dict)


def text_model(
    wrapper: Mapping[str, Any], vision: VisionFamily | None
) -> tuple[Family, dict[str, Any]]:
    """Return the family of a wrapper's text model, and the config that this would have alone."""
    text = _stated_text(wrapper, vision)
    if vision and isinstance(vision.text, Family):
        family = vision.text
        given = {family.synonyms.get(name, name) for name in text}
        text |= {name: v for name, v in vision.text_defaults.items() if name not in given}
        text |= {"model_type": family.model_type}
        text |= {name: _on_one_axis(text[name]) for name in _ROPES if name in text}
    else:
        usual = vision.text if vision else f"{wrapper.get('model_type')}_text"
        family = family_of(text.setdefault("model_type", usual))
    text = {name: wrapper[name] for name in _INHERITED if name in wrapper} | text
    if wrapper.get("eos_token_id") is not None:
        text["eos_token_id"] = wrapper["eos_token_id"]  # That is where `generate` stops.
    text["architectures"] = [family.architecture]
    if _TIED in wrapper and not (vision and vision.text_may_tie and text.get(_TIED)):
        text[_TIED] = wrapper[_TIED]
    if vision and vision.text_ignored:
        family = family.derive(ignored=unread(" ".join(vision.text_ignored)))
    return family, text


def _stated_text(wrapper: Mapping[str, Any], vision: VisionFamily | None) -> dict[str, Any]:
    if isinstance(wrapper.get(TEXT), dict):
        return dict(wrapper[TEXT])
    if not (vision and vision.axes and "hidden_size" in wrapper):
        raise InputError(f"config.json has no {TEXT}", "Give a model in transformers' format.")
    # Qwen2-VL's was published before configs were nested.
    return {name: value for name, value in wrapper.items() if name != TOWER}


def _on_one_axis(rope: Any) -> Any:
    if not isinstance(rope, dict):
        return rope
    return {
        name: "default" if value == "mrope" else value
        for name, value in cast("dict[str, Any]", rope).items()
        if not name.startswith("mrope_")
    }


def map_vision(
    family: VisionFamily, wrapper: Mapping[str, Any], model: Architecture | None
) -> tuple[Vision, list[Fate]]:
    """Describe how a model takes images, and refuse the entries that cannot be followed."""
    text, axes, fates = _stated_text(wrapper, family), (), list[Fate]()
    if not isinstance(wrapper.get(TOWER, {}), dict):
        fates.append(Fate(TOWER, "refused", "describes no tower; convert.text_only needs none"))
    if not all(str(name).endswith("Generation") for name in wrapper.get("architectures") or ()):
        fates.append(Fate("architectures", "refused", f"only {family.architecture} is supported"))
    if model:
        fates += [Fate(TEXT, "refused", problem) for problem in _text_problems(family, model)]
        try:
            axes = _axes(family, text, model)
        except (ValueError, TypeError) as error:
            fates.append(Fate(_SECTIONS, "refused", str(error)))
    windowed = family.two_way == "windowed" and text.get("use_bidirectional_attention") == "vision"
    two_way = (family.two_way == "all", family.two_way == "all" or windowed)
    return Vision(family, wrapper, axes, two_way), fates


def _text_problems(family: VisionFamily, model: Architecture) -> Iterator[str]:
    if not family.scales_logits and (model.logits_divisor != 1 or model.final_logit_softcapping):
        yield f"it scales or caps its logits, which transformers' {family.model_type} leaves out"
    if family.axes and model.own_layers().keys() & {"partial_yarn", "llama3_bands"}:
        yield "this scaling of RoPE does not take an image's positions; convert.text_only has none"


def _axes(family: VisionFamily, text: Mapping[str, Any], model: Architecture) -> tuple[int, ...]:
    if not family.axes:
        return ()
    rope = next(filter(None, map(text.get, _ROPES)), dict[str, Any]())
    count = int(model.kv_channels * model.rotary_percent) // 2
    sections = [number(size, int, least=0) for size in rope.get(_SECTIONS, family.axes.sections)]
    fits = len(sections) == 3 and max(sections) <= model.kv_channels * 32
    if not fits or len(axes := family.axes.arrange(sections, count)) != count:
        raise ValueError(f"needs three numbers that add up to RoPE's {count} frequencies")
    return tuple(axes)
