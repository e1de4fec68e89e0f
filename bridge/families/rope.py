"""Rotary position embeddings, in the config forms of transformers 4 and 5."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from ..architecture import Architecture
from .fields import FULL, SLIDING, Config, Settings, number

_ORIGINAL = "original_max_position_embeddings"
_STOCK_LLAMA3_BANDS = (1, 4, 8192)
_SHARED = {"rope_type", "type", "rope_theta", "partial_rotary_factor"}
_PARAMETERS = {
    "default": set[str](),
    "linear": {"factor"},
    # It scales only past `max_position_embeddings`, where nothing is trained or verified.
    "dynamic": {"factor", _ORIGINAL},
    "llama3": {"factor", "low_freq_factor", "high_freq_factor", _ORIGINAL},
    "yarn": {"factor", "attention_factor", "beta_fast", "beta_slow", "truncate", _ORIGINAL}
    | {"mscale", "mscale_all_dim"},
    "longrope": {"factor", "attention_factor", "short_factor", "long_factor", _ORIGINAL},
    "proportional": set[str](),
}
_GROWTH = "llama_4_scaling_beta"


@dataclass(frozen=True)
class Rope:
    """The RoPE of a family.

    Attributes:
        types: The kinds of scaling that its attention supports.
        partial: Whether its attention can rotate a part of each head.
        windowed: Whether layers with a sliding window have a RoPE of their own.
        latent: Whether it serves latent attention, for which Megatron has other settings.
        also: Further parameters that it may have.
        width: An entry that counts the rotated part of a head, if there is one.
        share: The entry that gives that part as a fraction.
        usual_share: The fraction where nothing gives one.
        base: The entry that gives the base.
    """

    types: tuple[str, ...] = ("default", "linear", "llama3", "yarn")
    partial: bool = False
    windowed: bool = False
    latent: bool = False
    also: tuple[str, ...] = ()
    width: str | None = None
    share: str = "partial_rotary_factor"
    usual_share: float = 1.0
    base: str = "rope_theta"

    @property
    def names(self) -> tuple[str, ...]:
        """The entries of both forms."""
        shared = ("rope_parameters", "rope_scaling", self.base, self.share)
        own = ("rope_local_base_freq" if self.windowed else None, self.width)
        return (*shared, _ORIGINAL, *filter(None, own))

    def to_megatron(self, config: Config) -> Settings:
        """Give the base, the rotated share and the scaling."""
        given: Settings = config.rope_scaling or config.rope_parameters or {}
        local: Settings = {}
        if self.windowed:
            by_layer: dict[str, Any] = config.rope_parameters or {}
            if not by_layer.keys() <= {FULL, SLIDING}:
                raise ValueError(f"rope_parameters needs the entries {FULL} and {SLIDING}")
            given = {**(by_layer.get(FULL) or {}), **(config.rope_scaling or {})}
            local = {"rope_theta": config.rope_local_base_freq, **(by_layer.get(SLIDING) or {})}
            _kind(local, ("default",))
        rope = {"rope_theta": config[self.base]} | given
        kind = _kind({k: v for k, v in rope.items() if k not in self.also}, self.types)
        share = rope.get("partial_rotary_factor") or config[self.share]
        if self.width and config[self.width] is not None:
            share = share or number(config[self.width], int) / config.head_dim
        share = share or self.usual_share
        if number(share) > 1 or (share != 1 and not self.partial):
            raise ValueError(f"partial_rotary_factor {share} is not supported for this model")
        rope[_ORIGINAL] = config[_ORIGINAL] or rope.get(_ORIGINAL, config.max_position_embeddings)

        base = number(rope["rope_theta"])
        settings: Settings = {
            "position_embedding_type": "rope",
            "rotary_base": int(base) if base == int(base) else base,
            "rotary_percent": share,
        }
        if local:
            settings["window_rotary_base"] = number(local["rope_theta"])
            own = local.get("partial_rotary_factor") or config[self.share] or self.usual_share
            if own != (1 if kind == "proportional" else share):
                raise ValueError("layers with a window must rotate as much of a head as the others")
        if _GROWTH in self.also:
            settings["query_growth"] = (
                number(rope.get(_GROWTH), least=0),
                number(rope[_ORIGINAL], int),
            )
        if self.latent:
            return settings | _latent(kind, rope, config)
        if kind == "linear":
            settings["seq_len_interpolation_factor"] = number(rope.get("factor"))
        elif kind == "llama3":
            settings |= _llama3(rope)
        elif kind == "yarn":
            settings |= {f"yarn_{name}": value for name, value in _yarn(rope, config).items()}
            settings["position_embedding_type"] = "yarn"
            settings["partial_yarn"] = None if share == 1 else (base, share)
        elif kind == "longrope":
            settings["long_rope"] = _long_rope(rope, config, share)
        elif kind == "proportional":
            settings |= {"rotary_percent": 1.0, "rope_proportion": share}
        return settings

    def to_hf(self, model: Architecture) -> Settings:
        """Propose `rope_parameters`."""
        rope: Settings = {"rope_type": "default", "rope_theta": model.rotary_base}
        if self.partial:
            rope["partial_rotary_factor"] = model.rotary_percent
        prefix = "" if self.latent else "yarn_"
        if (model.rope_type if self.latent else model.position_embedding_type) == "yarn":
            rope |= {
                "rope_type": "yarn",
                "factor": getattr(model, f"{prefix}rotary_scaling_factor"),
                "truncate": model.yarn_correction_range_round_to_int,
            }
            for name in (_ORIGINAL, "beta_fast", "beta_slow", "mscale", "mscale_all_dim"):
                rope[name] = getattr(model, prefix + name)
        elif model.rope_scaling:
            bands = model.llama3_bands or _STOCK_LLAMA3_BANDS
            rope |= {"rope_type": "llama3", "factor": model.rope_scaling_factor}
            rope |= zip(("low_freq_factor", "high_freq_factor", _ORIGINAL), bands, strict=True)
        elif model.seq_len_interpolation_factor:
            rope |= {"rope_type": "linear", "factor": model.seq_len_interpolation_factor}
        elif model.long_rope:
            names = (_ORIGINAL, "attention_factor", "short_factor", "long_factor")
            values = (list(v) if isinstance(v, tuple) else v for v in model.long_rope)
            rope |= {"rope_type": "longrope", **dict(zip(names, values, strict=True))}
        elif model.rope_proportion:
            rope |= {"rope_type": "proportional", "partial_rotary_factor": model.rope_proportion}
        if model.query_growth:
            rope |= zip((_GROWTH, _ORIGINAL), model.query_growth, strict=True)
        if self.windowed:
            local: Settings = {"rope_type": "default", "rope_theta": model.window_rotary_base}
            local |= {"partial_rotary_factor": model.rotary_percent} if self.partial else {}
            rope = {FULL: rope, SLIDING: local}
        # Phi-3's default for this entry would win over the parameter.
        return {"rope_parameters": rope} | ({_ORIGINAL: rope[_ORIGINAL]} if model.long_rope else {})


def _kind(rope: Settings, supported: tuple[str, ...]) -> str:
    kind = rope.get("rope_type", rope.get("type", "default"))
    if kind in ("su", "yarn") and "longrope" in supported:  # Phi-3's earlier names for it.
        kind = "longrope"
    if kind not in (*supported, "dynamic"):
        raise ValueError(f"the RoPE type {kind!r} is not supported, only {', '.join(supported)}")
    if unknown := sorted(rope.keys() - _SHARED - _PARAMETERS[kind]):
        raise ValueError(f"{kind} RoPE has no parameter {', '.join(unknown)}")
    return "default" if kind == "dynamic" else kind


def _llama3(rope: Settings) -> Settings:
    bands = tuple(number(rope.get(n)) for n in ("low_freq_factor", "high_freq_factor", _ORIGINAL))
    return {
        "rope_scaling": True,
        "rope_scaling_factor": number(rope.get("factor")),
        "llama3_bands": None if bands == _STOCK_LLAMA3_BANDS else bands,
    }


def _long_rope(rope: Settings, config: Config, share: float) -> tuple[Any, ...]:
    pairs = int((config.head_dim or config.hidden_size // config.num_attention_heads) * share) // 2
    divisors = [tuple(map(number, rope.get(f"{end}_factor") or ())) for end in ("short", "long")]
    if any(len(each) != pairs for each in divisors):
        raise ValueError(f"short_factor and long_factor need {pairs} numbers each")
    original = number(rope[_ORIGINAL], int)
    factor = max(1, number(rope.get("factor") or config.max_position_embeddings / original))
    attention = rope.get("attention_factor") or math.sqrt(1 + math.log(factor, original))
    return original, number(attention), *divisors


def _yarn(rope: Settings, config: Config) -> Settings:
    original = number(rope[_ORIGINAL], int)
    factor = number(rope.get("factor") or config.max_position_embeddings / original)
    mscale, mscale_all_dim = rope.get("mscale"), rope.get("mscale_all_dim")
    if not (mscale and mscale_all_dim):  # transformers uses them only as a pair.
        mscale, mscale_all_dim = 1.0, 0.0
    if (attention := rope.get("attention_factor")) is not None:
        if factor <= 1:
            raise ValueError("attention_factor needs a factor above 1")
        # Megatron's factor is 0.1 * mscale * ln(factor) + 1.
        mscale, mscale_all_dim = (number(attention) - 1) / (0.1 * math.log(factor)), 0.0
    return {
        "rotary_scaling_factor": factor,
        _ORIGINAL: original,
        "beta_fast": number(rope.get("beta_fast") or 32),
        "beta_slow": number(rope.get("beta_slow") or 1),
        "mscale": mscale,
        "mscale_all_dim": mscale_all_dim,
        "correction_range_round_to_int": bool(rope.get("truncate", True)),
    }


def _latent(kind: str, rope: Settings, config: Config) -> Settings:
    if kind == "default":
        return {"rope_type": "rope"}
    yarn = _yarn(rope, config)
    # Here mscale_all_dim also scales the softmax, so it has to come through as it is.
    if yarn["mscale_all_dim"] != (rope.get("mscale_all_dim") or 0):
        raise ValueError("mscale_all_dim is supported only with mscale, and no attention_factor")
    if not yarn.pop("correction_range_round_to_int"):
        raise ValueError("truncate: false is not supported with latent attention")
    return {"rope_type": "yarn"} | yarn


def lacks_base(entries: Mapping[str, Any]) -> bool:
    """Tell whether a config sets a scaling of RoPE, and leaves its base to the family's default."""
    given: Any = entries.get("rope_scaling") or entries.get("rope_parameters")
    is_scaled = isinstance(given, dict) and any(key in given for key in ("type", "rope_type"))
    return is_scaled and not {"rope_theta", "rotary_emb_base"} & {*given, *entries}


def in_force(config: Config, parameter: str, entry: str) -> Any:
    """Return a parameter of RoPE, or else the entry of the config that stands in for it."""
    given: Settings = config.rope_scaling or config.rope_parameters or {}
    return given.get(parameter) or config[entry]
