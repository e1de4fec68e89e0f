"""Fields: how entries of `config.json` become Megatron's settings. Each serves both ways.

A field that cannot be expressed raises `ValueError`, whose message is shown as the reason.
"""

import json
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, Protocol

from ...common import limits
from ..architecture import Architecture

type Settings = dict[str, Any]

SLIDING, FULL = "sliding_attention", "full_attention"


class Config:
    """A `config.json` with the family's defaults, and `None` for any other absent entry."""

    def __init__(self, values: Mapping[str, Any]) -> None:
        self._values = values

    def __getattr__(self, name: str) -> Any:
        return self._values.get(name)

    def __getitem__(self, name: str) -> Any:
        return self._values.get(name)


class Field(Protocol):
    """Maps some entries of a config."""

    @property
    def names(self) -> tuple[str, ...]:
        """The entries that it accounts for. A derived family replaces a field by the first."""
        ...

    def to_megatron(self, config: Config) -> Settings:
        """Return fields of `Architecture`."""
        ...

    def to_hf(self, model: Architecture) -> Settings:
        """Propose entries for a model without a config. `to_megatron` then checks them."""
        ...


def number(value: Any, kind: type = float, *, least: float | None = None) -> Any:
    """Return a config's value if it is a number of this kind, above zero or at least `least`."""
    valid = type(value) in (int, kind) and math.isfinite(value)
    if not valid or (value <= 0 if least is None else value < least):
        bound = "above 0" if least is None else f"of {least} or more"
        what = "a whole number" if kind is int else "a number"
        raise ValueError(f"{json.dumps(value)} is not {what} {bound}")
    return value


@dataclass(frozen=True)
class Number:
    """A number that is the same on both sides.

    Attributes:
        name: In `config.json`.
        megatron: In `Architecture`.
        kind: `int` or `float`.
        least: The lowest value, where zero is allowed.
        otherwise: What null stands for, where it is allowed.
    """

    name: str
    megatron: str
    kind: type = int
    least: float | None = None
    otherwise: Callable[[Config], Any] | None = None

    @property
    def names(self) -> tuple[str, ...]:
        """The one entry."""
        return (self.name,)

    def to_megatron(self, config: Config) -> Settings:
        """Check the number and pass it on."""
        value = config[self.name]
        if value is None and self.otherwise:
            return {self.megatron: self.otherwise(config)}
        return {self.megatron: number(value, self.kind, least=self.least)}

    def to_hf(self, model: Architecture) -> Settings:
        """Pass it back."""
        return {self.name: getattr(model, self.megatron)}


@dataclass(frozen=True)
class Choice:
    """An entry with a few values, each of which stands for some settings. Others are refused."""

    name: str
    values: Mapping[Any, Settings]

    @property
    def names(self) -> tuple[str, ...]:
        """The one entry."""
        return (self.name,)

    def to_megatron(self, config: Config) -> Settings:
        """Look the value up. Among true and false, null counts as false."""
        given = config[self.name]
        for value, settings in self.values.items():
            if given == value or (given is None and value is False):
                return settings
        supported = ", ".join(json.dumps(value) for value in self.values)
        raise ValueError(f"{json.dumps(given)} is not supported, only {supported}")

    def to_hf(self, model: Architecture) -> Settings:
        """Propose the first value whose settings the model has."""
        for value, settings in self.values.items():
            if all(getattr(model, name) == setting for name, setting in settings.items()):
                return {} if value is None else {self.name: value}
        return {}


def is_on(value: Any) -> bool:
    """Return a config's value if it is true or false. Null counts as false."""
    if value not in (True, False, None):
        raise ValueError(f"{json.dumps(value)} is neither true nor false")
    return bool(value)


def layers_of(config: Config) -> range:
    """Return the numbers of a model's layers, for a field that decides layer by layer."""
    return range(min(config.num_hidden_layers, limits.LAYERS.most))


def by_layer[T](
    config: Config, name: str, values: Mapping[Any, T], otherwise: Callable[[int], T]
) -> list[T]:
    """Translate an entry that lists something for each layer, or compute what it leaves out."""
    layers, given = layers_of(config), config[name]
    if not given:
        return [otherwise(layer) for layer in layers]
    if len(given) != len(layers) or not set(given) <= values.keys():
        allowed = " or ".join(map(json.dumps, values))
        raise ValueError(f"{name} needs {allowed} for each of the {len(layers)} layers")
    return [values[value] for value in given]


def unread(names: str, reason: str = "transformers does not read it") -> dict[str, str]:
    """Give several ignored entries one reason."""
    return dict.fromkeys(names.split(), reason)


def flag(name: str, megatron: str, *, inverted: bool = False) -> Choice:
    """Map an entry that is true or false."""
    return Choice(name, {value: {megatron: value != inverted} for value in (False, True)})


def only(name: str, *values: Any) -> Choice:
    """Accept an entry with these values, which are what the family computes anyway."""
    return Choice(name, {value: {} for value in values})


def activation(name: str) -> Choice:
    """Map transformers' names of activations to Megatron's."""
    megatron = {
        "silu": "silu",
        "swish": "silu",
        "gelu": "gelu",
        "gelu_pytorch_tanh": "fast_gelu",
        "gelu_new": "fast_gelu",
        "gelu_fast": "fast_gelu",
        "relu": "relu",
        "relu2": "squared_relu",
    }
    return Choice(name, {hf: {"activation_func": ours} for hf, ours in megatron.items()})


@dataclass(frozen=True)
class Computed:
    """Settings that are computed from some entries.

    Attributes:
        names: The entries.
        compute: Gives the settings.
        propose: Gives candidate entries for a model. Without it, the defaults are tried.
    """

    names: tuple[str, ...]
    compute: Callable[[Config], Settings]
    propose: Callable[[Architecture], Settings] = field(default=lambda _: {})

    def to_megatron(self, config: Config) -> Settings:
        """Compute the settings."""
        return self.compute(config)

    def to_hf(self, model: Architecture) -> Settings:
        """Propose entries."""
        return self.propose(model)


@dataclass(frozen=True)
class Window:
    """A sliding window.

    Attributes:
        slides: Whether a layer has the window, where `layer_types` does not say. Without it every
            layer has, and `layer_types` is not this family's.
        switch: The entry that turns the window on, if there is one.
        also: The entries that `slides` reads.
        has_all_rope: Whether a model's other layers do without RoPE.
    """

    slides: Callable[[Config, int], Any] | None = None
    switch: str | None = None
    also: tuple[str, ...] = ()
    has_all_rope: Callable[[Config], Any] = lambda _: False

    @property
    def names(self) -> tuple[str, ...]:
        """The window's entries."""
        optional = (self.switch, "layer_types" if self.slides else None)
        return ("sliding_window", *filter(None, optional), *self.also)

    def to_megatron(self, config: Config) -> Settings:
        """Give the window, and the layers that have it."""
        layers = layers_of(config)
        width = config.sliding_window if not self.switch or is_on(config[self.switch]) else None
        if self.slides and (types := config.layer_types) is not None:
            if len(types) != len(layers) or not set(types) <= {SLIDING, FULL}:
                raise ValueError(f"layer_types needs {SLIDING} or {FULL} for each of the layers")
            sliding = [int(kind == SLIDING) for kind in types]
        else:
            chosen = (not self.slides or self.slides(config, layer) for layer in layers)
            sliding = [int(width is not None and bool(slides)) for slides in chosen]
        without = [1 - slides for slides in sliding]
        nope = {"no_rope_freq": without} if self.has_all_rope(config) and any(without) else {}
        if not any(sliding):
            return nope
        periods = (n for n in layers if n > 1 and sliding == [int((i + 1) % n > 0) for i in layers])
        return nope | {
            # Megatron's window counts the keys before the query; Hugging Face's includes the query.
            "window_size": (number(width, int) - 1, 0),
            "window_attn_skip_freq": None if all(sliding) else next(periods, sliding),
        }

    def to_hf(self, model: Architecture) -> Settings:
        """Spell the window out, layer by layer."""
        entries: Settings = {"sliding_window": model.window_size and model.window_size[0] + 1}
        if self.switch:
            entries[self.switch] = model.window_size is not None
        if self.slides:
            layers = range(model.num_layers)
            entries["layer_types"] = [SLIDING if model.has_window(i) else FULL for i in layers]
        return entries


def repeats(name: str, stated: Callable[[Config], Any]) -> Computed:
    """Accept an entry that transformers does not read, if it says what transformers computes."""

    def check(config: Config) -> Settings:
        if config[name] not in (None, stated(config)):
            used = json.dumps(stated(config))[:60]
            raise ValueError(f"transformers would compute with {used} instead")
        return {}

    return Computed((name,), check)


def _without_rope(config: Config) -> Settings:
    # Despite its name, transformers' list has a 1 for each layer that has RoPE.
    every = config.no_rope_layer_interval
    without = by_layer(config, "no_rope_layers", {1: 0, 0: 1}, lambda n: int((n + 1) % every == 0))
    return {"no_rope_freq": without if any(without) else None}


NO_ROPE = Computed(
    ("no_rope_layers", "no_rope_layer_interval"),
    _without_rope,
    lambda m: {"no_rope_layers": [int(m.has_rope(n)) for n in range(m.num_layers)]},
)
