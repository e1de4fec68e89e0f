"""Give a model's config a longer context, by scaling its RoPE."""

from collections.abc import Mapping
from copy import deepcopy
from typing import Any

from ...common.errors import InputError
from ..families.fields import FULL
from ..vision.config import TEXT

_LENGTH, _ORIGINAL = "max_position_embeddings", "original_max_position_embeddings"


def lengthened(entries: Mapping[str, Any], length: int) -> dict[str, Any]:
    """Return a config for this many positions. A RoPE that was not scaled gets YaRN.

    Raises:
        InputError: It is as long already, or has no RoPE that can be scaled.
    """
    whole = deepcopy({**entries})
    text: dict[str, Any] = whole.get(TEXT) or whole
    name = "rope_parameters" if text.get("rope_parameters") else "rope_scaling"
    rope: dict[str, Any] = text.get("rope_scaling") or text.get(name) or {}
    own: dict[str, Any] = rope.get(FULL, rope)
    kind, before = own.pop("type", own.get("rope_type", "default")), text.get(_LENGTH)
    # Llama 2's states no base, and transformers takes any scaling of Phi-3's for LongRoPE.
    has_rope = own or text.keys() & {"rope_theta", "rotary_emb_base", "rope_scaling"}
    has_rope = has_rope and text.get("model_type") != "phi3"
    if not (has_rope and before and kind in ("default", "yarn", "linear", "llama3")):
        raise InputError(
            "train.context needs a config.json with max_position_embeddings, and a RoPE that is "
            "plain, linear, llama3 or YaRN, and not Phi-3's",
            "Leave it out.",
        )
    if length <= before:
        raise InputError(
            f"train.context={length} is no longer than the model's {before:,}",
            "Leave it out; train.seq_len gives the length of what is trained on.",
        )
    if kind in ("default", "yarn"):
        kind, own[_ORIGINAL] = "yarn", own.get(_ORIGINAL, before)
        own.pop("attention_factor", None)
        own["factor"] = max(length / own[_ORIGINAL], own.get("factor") or 1)
    else:
        own["factor"] *= length / before
    own["rope_type"] = kind
    text |= {"rope_scaling" if text.get("rope_scaling") else name: rope, _LENGTH: length}
    return whole
