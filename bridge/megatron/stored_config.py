"""What a checkpoint says about its own model, whoever wrote it."""

import re
from collections.abc import Mapping
from dataclasses import MISSING, dataclass, fields, replace
from itertools import product
from pathlib import Path
from typing import Any

from ...common import limits
from ...common.errors import InputError, listed
from ..architecture import MIXERS, MLPS, Architecture, Yarn, frozen
from ..families.registry import BUILT_IN
from ..own_layers import OwnLayers
from . import arguments, run_config

_FIELDS = {field.name: field for field in fields(Architecture)}
# Settings that change what a model computes, and that no family has, with their value when off.
_FOREIGN = {
    "activation_func_tanh_clamp_scale": None,
    "dsa_indexer_kpool": 1,
    "dsa_indexer_mode": "standard",
    "dsa_indexer_scoring_relu": True,
    "dsa_indexer_topk_freq": 1,
    "enable_mhc_connections": False,
    "moe_mlp_glu_interleave_size": None,
    "moe_num_hash_layers": 0,
    "moe_shared_expert_glu_interleave_size": None,
    "moe_shortcut_connection": False,
    "moe_use_norm_before_up_proj": False,
    "qk_l2_norm": False,
    "use_mup": False,
}
# Without these a model cannot be known: they leave no trace in the tensors' shapes.
_ESSENTIAL = (
    "activation_func",
    "layernorm_epsilon",
    "normalization",
    "position_embedding_type",
    "share_embeddings_and_output_weights",
)
# Another's model class may give any other setting a meaning of its own.
_UNAMBIGUOUS = (
    "num_layers",
    "hidden_size",
    "num_attention_heads",
    "num_query_groups",
    "layernorm_epsilon",
    "num_moe_experts",
    "moe_router_topk",
    "share_embeddings_and_output_weights",
)
LIKE = "Add --like MODEL, naming the Hugging Face model it was made from; its config is enough."


@dataclass(frozen=True)
class StoredConfig:
    """The settings that a checkpoint states.

    Attributes:
        origin: Where they stand, in words.
        settings: By Megatron's names. Most are of no concern here.
        custom: A model class or layer spec that computes what the settings do not describe.
    """

    origin: str
    settings: Mapping[str, Any]
    custom: str | None = None

    @classmethod
    def read(cls, folder: Path, args: Mapping[str, Any] | None) -> "StoredConfig | None":
        """Read an iteration's `run_config.yaml`, with Megatron-LM's `args` for what that omits."""
        settings, custom = arguments.settings_in(args) if args else ({}, None)
        if not (folder / run_config.FILE).exists():
            return cls("Megatron-LM's arguments", settings, custom) if args else None
        stated, custom = run_config.read(folder / run_config.FILE)
        return cls(run_config.FILE, {**settings, **stated}, custom)

    def check_supported(self) -> None:
        """Refuse a model with features that transformers' families lack."""
        used = [
            f"{name}={self.settings[name]}"
            for name, off in _FOREIGN.items()
            if self.settings.get(name) not in (None, off)
        ]
        variant = self.settings.get("experimental_attention_variant")
        if variant not in (None, "dsa", "gdn", "gated_delta_net"):
            used.append(f"experimental_attention_variant={variant}")
        if not set(self._pattern) <= {kind.symbol for kind in (*MIXERS, *MLPS)}:
            used.append(f"hybrid_layer_pattern={self._pattern}")
        if used:
            raise InputError(
                listed(f"according to {self.origin}, the model uses what no family has", used),
                "docs/families.md says what is supported.",
            )

    def over(self, model: Architecture) -> Architecture:
        """Return the model that the checkpoint holds, taking from `model` what it leaves unsaid."""
        stated = self._stated(in_pairs=len(self._pattern) != model.num_layers)
        # A stated vocabulary may include padding. The tensors are checked for enough rows.
        if stated.get("vocab_size", 0) >= model.vocab_size:
            del stated["vocab_size"]
        if model.position_embedding_type == "learned_absolute" or "max_sequence_length" in stated:
            stated["max_sequence_length"] = model.max_sequence_length
        if not self.custom:
            stated = {field.name: field.default for field in fields(OwnLayers)} | stated
        found = replace(model, **stated)
        try:
            self._check_size(found)
            return found if found.differences(model) else model
        except (TypeError, ValueError, LookupError, ArithmeticError) as error:
            raise InputError(
                f"the settings in {self.origin} contradict each other or the config: {error}",
                "Check that the model and the checkpoint belong together.",
            ) from error

    def hf_config(self) -> dict[str, Any]:
        """Return a Hugging Face config for the model.

        Raises:
            InputError: Something is not stated, or no family computes the same. Nothing is guessed.
        """
        stated = self._stated(in_pairs=False)
        if "num_attention_heads" in stated and "hidden_size" in stated:
            stated.setdefault("num_query_groups", stated["num_attention_heads"])
            stated.setdefault("kv_channels", stated["hidden_size"] // stated["num_attention_heads"])
        needed = [name for name, field in _FIELDS.items() if field.default is MISSING]
        needed += _ESSENTIAL
        if stated.get("position_embedding_type") not in ("learned_absolute", "none"):
            needed.append("rotary_base")
        if stated.get("rope_scaling"):
            needed.append("rope_scaling_factor")
        if stated.get("position_embedding_type") == "yarn":
            needed += [field.name for field in fields(Yarn)]
        if self.custom:
            raise InputError(f"{self.origin} cannot tell what {self.custom} computes", LIKE)
        if lacking := [name for name in needed if name not in stated]:
            raise InputError(f"{self.origin} cannot tell: {', '.join(lacking)}", LIKE)
        self._check_size(single := Architecture.of(stated))
        paired = replace(single, num_layers=self._stated(in_pairs=True)["num_layers"])
        for family, model in product(BUILT_IN.values(), dict.fromkeys((paired, single))):
            if entries := family.describe(model):
                # Which tokens are special is the tokenizer's to say; the defaults would be a guess.
                return entries | dict.fromkeys(("bos_token_id", "eos_token_id", "pad_token_id"))
        raise InputError(f"no family computes what {self.origin} describes", LIKE)

    def _check_size(self, model: Architecture) -> None:
        if problems := [f"{name}: {problem}" for name, problem in model.oversized().items()]:
            raise InputError(listed(f"{self.origin} is past a limit", problems), limits.REMEDY)

    @property
    def _pattern(self) -> str:
        """The layers of a `HybridModel`, without its pipeline's stages and prediction layers."""
        names = ("hybrid_layer_pattern", "hybrid_override_pattern")
        given = next(filter(None, map(self.settings.get, names)), "")
        return str(given).partition("/")[0].replace("|", "")

    def _stated(self, *, in_pairs: bool) -> dict[str, Any]:
        """Return the fields. `in_pairs` counts a mixer and the MLP after it as one layer."""
        stated = {name: frozen(value) for name, value in self.settings.items() if name in _FIELDS}
        stated["hybrid_layer_pattern"] = self._pattern or None
        if pattern := self._pattern:
            halves = 2 if in_pairs and re.fullmatch("([^-E][-E])+", pattern) else 1
            stated |= {"num_layers": len(pattern) // halves, "moe_layer_freq": 1}
        if stated.get("num_moe_experts") and stated.get("moe_ffn_hidden_size") is None:
            stated["moe_ffn_hidden_size"] = stated.get("ffn_hidden_size")
        if self.custom in (arguments.LAYER_SPEC, arguments.STACK):
            return {k: v for k, v in stated.items() if k not in arguments.SET_BY_SPEC}
        return {k: v for k, v in stated.items() if k in _UNAMBIGUOUS or not self.custom}
