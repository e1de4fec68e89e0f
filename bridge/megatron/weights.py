"""The weights that Megatron-Core's `GPTModel` has, and their keys in a checkpoint."""

from collections.abc import Iterator
from dataclasses import dataclass
from math import prod

from ..architecture import Architecture
from ..boxes import Shape

EMBEDDING = "embedding.word_embeddings.weight"
OUTPUT = "output_layer.weight"
ROUTER_BIAS = "mlp.router.expert_bias"
LAYERS = "decoder.layers."
EXPERTS = "mlp.experts."

# Transformer Engine fuses these norms into the linear that follows, and names them after it.
_FUSED_NORMS = {
    "input_layernorm.": "self_attention.linear_qkv.layer_norm_",
    "pre_mlp_layernorm.": "mlp.linear_fc1.layer_norm_",
}
_FUSED_LATENT_NORMS = {
    "pre_mlp_layernorm.": "mlp.linear_fc1.layer_norm_",
    "self_attention.q_layernorm.": "self_attention.linear_q_up_proj.layer_norm_",
    "self_attention.kv_layernorm.": "self_attention.linear_kv_up_proj.layer_norm_",
}

type _Shapes = Iterator[tuple[str, Shape]]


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
    """

    name: str
    layer: int | None
    shape: Shape
    key: str
    alias: str | None = None
    stack: int | None = None
    experts: int | None = None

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
    before: list[tuple[str, Shape]] = [(EMBEDDING, (vocabulary, hidden))]
    if model.position_embedding_type == "learned_absolute":
        before.append(("embedding.position_embeddings.weight", (model.max_sequence_length, hidden)))
    after = [*_norm(model, "decoder.final_layernorm", hidden)]
    if not model.share_embeddings_and_output_weights:
        after.append((OUTPUT, (vocabulary, hidden)))
    return [
        *(Weight(name, None, shape, name) for name, shape in before),
        *(weight for layer in range(model.num_layers) for weight in _layer(model, layer)),
        *(Weight(name, None, shape, name) for name, shape in after),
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


def _layer(model: Architecture, layer: int) -> Iterator[Weight]:
    # Megatron stacks each weight over the layers, unless the layers may differ.
    stack = model.num_layers if model.moe_layer_freq == 1 else None
    prefix = LAYERS if stack else f"{LAYERS}{layer}."
    sparse = model.has_experts(layer)
    for name, shape in (*_attention(model), *_mlp(model, sparse=sparse)):
        standalone = sparse and name.startswith("pre_mlp_layernorm.")
        if model.multi_latent_attention:
            local, engine = name, name if standalone else _renamed(name, _FUSED_LATENT_NORMS)
        else:
            local = _renamed(name, _FUSED_NORMS)
            engine = name if standalone else local
        yield Weight(
            name,
            layer,
            shape,
            key=prefix + local.replace(EXPERTS, f"{EXPERTS}experts."),
            alias=None if engine == local else prefix + engine,
            stack=stack,
            experts=model.num_moe_experts if name.startswith(EXPERTS) else None,
        )


def _renamed(name: str, prefixes: dict[str, str]) -> str:
    old = next((prefix for prefix in prefixes if name.startswith(prefix)), None)
    return name.replace(old, prefixes[old]) if old else name


def _attention(model: Architecture) -> _Shapes:
    hidden, heads, size = model.hidden_size, model.num_attention_heads, model.kv_channels
    yield from _norm(model, "input_layernorm", hidden)
    if model.multi_latent_attention:
        yield from _latent_projections(model)
        size = model.v_head_dim
    else:
        rows = (heads + 2 * model.num_query_groups) * size
        bias = model.add_bias_linear or model.add_qkv_bias
        yield from _linear("self_attention.linear_qkv", (rows, hidden), bias=bias)
        if model.qk_layernorm:
            yield from _norm(model, "self_attention.q_layernorm", size)
            yield from _norm(model, "self_attention.k_layernorm", size)
    if model.softmax_type == "learnable":
        yield "self_attention.core_attention.softmax_offset", (heads,)
    bias = model.add_bias_linear or model.attention_output_bias
    yield from _linear("self_attention.linear_proj", (hidden, heads * size), bias=bias)
    if model.post_norms:
        yield from _norm(model, "self_attention.linear_proj.post_layernorm", hidden)


def _latent_projections(model: Architecture) -> _Shapes:
    hidden, heads = model.hidden_size, model.num_attention_heads
    queries = heads * (model.qk_head_dim + model.qk_pos_emb_head_dim)
    if rank := model.q_lora_rank:
        yield "self_attention.linear_q_down_proj.weight", (rank, hidden)
        yield from _norm(model, "self_attention.q_layernorm", rank)
        yield "self_attention.linear_q_up_proj.weight", (queries, rank)
    else:
        yield "self_attention.linear_q_proj.weight", (queries, hidden)
    rank, keys_and_values = model.kv_lora_rank, heads * (model.qk_head_dim + model.v_head_dim)
    yield "self_attention.linear_kv_down_proj.weight", (rank + model.qk_pos_emb_head_dim, hidden)
    yield from _norm(model, "self_attention.kv_layernorm", rank)
    yield "self_attention.linear_kv_up_proj.weight", (keys_and_values, rank)


def _mlp(model: Architecture, *, sparse: bool) -> _Shapes:
    hidden, experts = model.hidden_size, model.num_moe_experts or 0
    yield from _norm(model, "pre_mlp_layernorm", hidden)
    if not sparse:
        yield from _feed_forward(model, "mlp.", model.ffn_hidden_size)
        if model.post_norms:
            yield from _norm(model, "mlp.linear_fc2.post_layernorm", hidden)
        return
    yield from _linear("mlp.router", (experts, hidden), bias=model.add_bias_linear)
    if model.moe_router_enable_expert_bias:
        yield ROUTER_BIAS, (experts,)
    yield from _feed_forward(model, EXPERTS, model.moe_ffn_hidden_size or model.ffn_hidden_size)
    if shared := model.moe_shared_expert_intermediate_size:
        yield from _feed_forward(model, "mlp.shared_experts.", shared)
        if model.moe_shared_expert_gate:
            yield "mlp.shared_experts.gate_weight", (1, hidden)


def _feed_forward(model: Architecture, prefix: str, width: int) -> _Shapes:
    rows, bias = width * (2 if model.gated_linear_unit else 1), model.add_bias_linear
    yield from _linear(f"{prefix}linear_fc1", (rows, model.hidden_size), bias=bias)
    yield from _linear(f"{prefix}linear_fc2", (model.hidden_size, width), bias=bias)


def _linear(name: str, shape: Shape, *, bias: bool) -> _Shapes:
    yield f"{name}.weight", shape
    if bias:
        yield f"{name}.bias", shape[:1]


def _norm(model: Architecture, name: str, size: int) -> _Shapes:
    return _linear(name, (size,), bias=model.normalization == "LayerNorm")
