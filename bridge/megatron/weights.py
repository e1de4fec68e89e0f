"""The weights that Megatron-Core's model has, and their keys in a checkpoint."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from math import prod

from ..architecture import Architecture
from ..boxes import Shape
from ..kinds.base import Kind, Parameter, norm

EMBEDDING = "embedding.word_embeddings.weight"
OUTPUT = "output_layer.weight"
LAYERS = "decoder.layers."
#: What a multimodal model's checkpoint has before the keys of its text model. Plans leave it off.
LANGUAGE_MODEL = "language_model."
#: The last norm of a `GPTModel`, and that of a `HybridModel`.
FINAL_NORM, HYBRID_FINAL_NORM = "decoder.final_layernorm.", "decoder.final_norm."
#: How the names and keys of a layer's MLP start.
MLP_PARTS = ("mlp.", "pre_mlp_", "post_mlp_", "pre_shared_", "post_ffn_", "layer_scalar")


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
        adaptable: Whether its linear may get an adapter.
        depth: For a weight that predicts further tokens, the number of its layer among those.
        component: `language`, or else `vision`, `projector` or `deepstack`.
    """

    name: str
    layer: int | None
    shape: Shape
    key: str
    alias: str | None = None
    stack: int | None = None
    experts: int | None = None
    fp32: bool = False
    adaptable: bool = True
    depth: int | None = None
    component: str = "language"

    @property
    def leading_shape(self) -> Shape:
        """The axes that the key has before the weight's own."""
        return tuple(size for size in (self.stack, self.experts) if size)

    @property
    def is_in_mlp(self) -> bool:
        """Whether it belongs to its layer's MLP."""
        return self.name.startswith(MLP_PARTS)

    def index(self, expert: int | None) -> Shape:
        """Return where the weight lies along the leading axes."""
        layer = (self.layer,) if self.stack and self.layer is not None else ()
        return layer if expert is None else (*layer, expert)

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
    after = [*norm(model, FINAL_NORM.removesuffix("."), hidden)]
    if not model.share_embeddings_and_output_weights:
        after.append(Parameter(OUTPUT, (vocabulary, hidden)))
    final = {FINAL_NORM: HYBRID_FINAL_NORM} if has_hybrid_final_norm(model) else {}
    # Megatron stacks each weight over the layers, unless the layers may differ.
    may_differ = model.hybrid_layer_pattern or model.has_own_layer_keys or len(model.kinds) != 2
    is_stacked = model.moe_layer_freq == 1 and not model.linear_attention_freq and not may_differ
    stack = model.num_layers if is_stacked else None
    return [
        *(Weight(name, None, shape, name) for name, shape, *_ in before),
        *(weight for layer in range(model.num_layers) for weight in _layer(model, layer, stack)),
        *(Weight(name, None, shape, _renamed(name, final)) for name, shape, *_ in after),
    ]


def stored_key(key: str, prefix: str) -> str:
    """Return a key as it is in a checkpoint that has its text model under a prefix."""
    is_text = key.startswith(("embedding.", "decoder.", "output_layer.", "mtp."))
    return prefix + key if is_text else key


def has_hybrid_final_norm(model: Architecture) -> bool:
    """Tell whether the last norm has that key, as also in Megatron-Bridge's Falcon-H1."""
    return bool(model.hybrid_layer_pattern or model.parallel_mamba)


def module_of(name: str) -> str:
    """Return the module of a weight's name or key, which may end in a section's."""
    return re.sub(r"\.(weight|bias)\.\w+$|\.\w+$", "", name, count=1)


def within_layer(key: str) -> str:
    """Return a key without its `decoder.layers.` and its layer's number."""
    return key.removeprefix(LAYERS).lstrip("0123456789").removeprefix(".")


def layer_of(key: str) -> int | None:
    """Return the number of Megatron's layer that a key names, if it names one."""
    number = key.removeprefix(LAYERS).partition(".")[0]
    return int(number) if key.startswith(LAYERS) and number.isdecimal() else None


def count_parameters(model: Architecture) -> int:
    """Return how many numbers a model's weights hold."""
    return sum(prod(weight.shape) * (weight.experts or 1) for weight in weights_of(model))


def extra_state_keys(model: Architecture) -> list[str]:
    """List the `_extra_state` items that the local layers or Transformer Engine's ask for."""
    # Unlike `GPTModel`, a `HybridModel` asks for its head's.
    keys = dict.fromkeys(["output_layer._extra_state/shard_0_1"] * bool(model.hybrid_layer_pattern))
    for weight in weights_of(model):
        for key in filter(None, (weight.key, weight.alias)):
            module = module_of(key)
            if module.startswith("decoder.") and not module.endswith(("router", "shared_experts")):
                count = ".".join(map(str, weight.leading_shape or (1,)))
                for expert in weight.each_expert():
                    index = ".".join(map(str, weight.index(expert) or (0,)))
                    keys[f"{module}._extra_state/shard_{index}_{count}"] = None
    return list(keys)


def _layer(model: Architecture, layer: int, stack: int | None) -> Iterator[Weight]:
    for kind in model.kinds_of(layer):
        local_keys, engine_keys = (
            layer_keys(model, layer, kind, engine=on) for on in (False, True)
        )
        prefix = LAYERS if stack else f"{LAYERS}{model.megatron_layer(layer, kind)}."
        for name, shape, experts, fp32, adaptable in kind.parameters(model.in_layer(layer)):
            key, alias = prefix + _renamed(name, local_keys), prefix + _renamed(name, engine_keys)
            other = None if alias == key else alias
            yield Weight(name, layer, shape, key, other, stack, experts, fp32, adaptable)


def layer_keys(model: Architecture, layer: int, kind: Kind, *, engine: bool) -> dict[str, str]:
    """Return the starts of names that a checkpoint spells otherwise, in the layer with a kind."""
    kinds = [kind] if model.hybrid_layer_pattern else model.kinds_of(layer)
    return {old: new for kind in kinds for old, new in kind.keys(model, engine=engine).items()}


def _renamed(name: str, prefixes: dict[str, str]) -> str:
    old = next((prefix for prefix in prefixes if name.startswith(prefix)), None)
    return name.replace(old, prefixes[old], 1) if old else name
