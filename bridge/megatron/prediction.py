"""The weights of multi-token-prediction layers, and their keys in a checkpoint."""

import re
from collections.abc import Collection, Iterator
from dataclasses import replace

from ..architecture import Architecture
from .weights import Weight, weights_of, within_layer

PREFIX = "mtp."
_LAYER = re.compile(r"mtp\.layers\.(\d{1,2})\.(transformer_layer|mtp_model_layer)(\.layers)?\.")


def layer_prefixes(depths: int) -> list[str]:
    """Return how the keys of so many layers start."""
    return [f"{PREFIX}layers.{depth}.transformer_layer." for depth in range(depths)]


def prediction_weights(model: Architecture, keys: Collection[str]) -> Iterator[Weight]:
    """Yield the weights of the layers that these keys belong to. Each is like the model's last."""
    layers = {int(found[1]): found for key in keys if (found := _LAYER.match(key))}
    last = [w for w in weights_of(model) if w.layer == model.num_layers - 1] if layers else []
    hidden = model.hidden_size
    for depth, found in sorted(layers.items()):
        shapes = {"eh_proj": (hidden, 2 * hidden)}
        shapes |= dict.fromkeys(("enorm", "hnorm", "final_layernorm"), (hidden,))
        for module, shape in shapes.items():
            name = f"{module}.weight"
            yield Weight(name, None, shape, f"{PREFIX}layers.{depth}.{name}", depth=depth)
        for weight in last:
            # A `HybridModel` numbers the two halves.
            prefix = found[0] + (f"{int(weight.is_in_mlp)}." if found[3] else "")
            key, alias = (k and prefix + within_layer(k) for k in (weight.key, weight.alias))
            yield replace(weight, layer=None, stack=None, key=key, alias=alias, depth=depth)
