"""The weights that Megatron-Core's `GPTModel` has, and their keys in a checkpoint."""

from collections.abc import Iterator
from dataclasses import dataclass
from math import prod

from ..architecture import Architecture
from ..boxes import Shape
from ..kinds.base import Parameter, norm

EMBEDDING = "embedding.word_embeddings.weight"
OUTPUT = "output_layer.weight"
LAYERS = "decoder.layers."


@dataclass(frozen=True, slots=True)
class Weight:
    """One weight of one layer, or of every expert of that layer.

    Attributes:
        name: Its name within the layer, as the local layers call it at run time.
        layer: From 0, or `None` for a weight outside the layers.
        shape: Its shape, for one expert.
        key: The key under which the local layers save it.
        alias: The key under which Transformer Engine's layers save it, if that is another.
        stack: How many layers share the key, or `None` if it is this layer's alone.
        experts: How many experts share the key, or `None`.
        fp32: Whether it keeps its precision when the model is cast.
    """

    name: str
    layer: int | None
    shape: Shape
    key: str
    alias: str | None = None
    stack: int | None = None
    experts: int | None = None
    fp32: bool = False

    @property
    def leading_shape(self) -> Shape:
        """The axes that the key has before the weight's own."""
        return tuple(size for size in (self.stack, self.experts) if size)

    def index(self, expert: int | None) -> Shape:
        """Return where the weight lies along the leading axes."""
        layer = self.layer if self.stack else None
        return tuple(i for i in (layer, expert) if i is not None)

    def each_expert(self) -> range | tuple[None]:
        """Return the experts' numbers, or one `None` for a weight that belongs to no expert."""
        return range(self.experts) if self.experts else (None,)


def weights_of(model: Architecture) -> list[Weight]:
    """List a model's weights, from its input to its output."""
    hidden, vocabulary = model.hidden_size, model.vocab_size
    before = [Parameter(EMBEDDING, (vocabulary, hidden))]
    if model.position_embedding_type == "learned_absolute":
        shape = (model.max_sequence_length, hidden)
        before.append(Parameter("embedding.position_embeddings.weight", shape))
    after = [*norm(model, "decoder.final_layernorm", hidden)]
    if not model.share_embeddings_and_output_weights:
        after.append(Parameter(OUTPUT, (vocabulary, hidden)))
    # Megatron stacks each weight over the layers, unless the layers may differ.
    stack = model.num_layers if model.moe_layer_freq == 1 and len(model.kinds) == 2 else None
    return [
        *(Weight(name, None, shape, name) for name, shape, *_ in before),
        *(weight for layer in range(model.num_layers) for weight in _layer(model, layer, stack)),
        *(Weight(name, None, shape, name) for name, shape, *_ in after),
    ]


def count_parameters(model: Architecture) -> int:
    """Return how many numbers a model's weights hold."""
    return sum(prod(weight.shape) * (weight.experts or 1) for weight in weights_of(model))


def extra_state_keys(model: Architecture) -> list[str]:
    """List the `_extra_state` items that the local layers or Transformer Engine's ask for."""
    keys: dict[str, None] = {}
    for weight in weights_of(model):
        for key in filter(None, (weight.key, weight.alias)):
            module = key.rpartition(".")[0]
            if module.startswith("decoder.") and not module.endswith(("router", "shared_experts")):
                for expert in weight.each_expert():
                    index = ".".join(map(str, weight.index(expert) or (0,)))
                    count = ".".join(map(str, weight.leading_shape or (1,)))
                    keys[f"{module}._extra_state/shard_{index}_{count}"] = None
    return list(keys)


def _layer(model: Architecture, layer: int, stack: int | None) -> Iterator[Weight]:
    prefix = LAYERS if stack else f"{LAYERS}{layer}."
    mixer, mlp = model.kinds_of(layer)
    local_keys, engine_keys = mixer.local_keys | mlp.local_keys, mixer.engine_keys | mlp.engine_keys
    for name, shape, experts, fp32 in (*mixer.parameters(model), *mlp.parameters(model)):
        key, alias = prefix + _renamed(name, local_keys), prefix + _renamed(name, engine_keys)
        yield Weight(name, layer, shape, key, None if alias == key else alias, stack, experts, fp32)


def _renamed(name: str, prefixes: dict[str, str]) -> str:
    old = next((prefix for prefix in prefixes if name.startswith(prefix)), None)
    return name.replace(old, prefixes[old]) if old else name
