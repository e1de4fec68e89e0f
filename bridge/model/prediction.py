"""Give a model Megatron-Core's multi-token-prediction layers.

Its own way of running them shifts tokens across the samples of a pack, unless that has Transformer
Engine's form, and hides their loss in the backward pass. So they are given shifted tokens here.
"""

# Megatron-Core is untyped.
# pyright: reportUnknownMemberType=false, reportUnknownVariableType=false
# pyright: reportUnknownArgumentType=false, reportPrivateUsage=false, reportUnknownLambdaType=false

from copy import copy
from functools import partial
from typing import Any
from unittest.mock import patch

import torch
from megatron.core.models.backends import get_backend
from megatron.core.models.common.embeddings.language_model_embedding import LanguageModelEmbedding
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_decoder_layer_specs
from megatron.core.transformer import multi_token_prediction as stock
from torch import Tensor

from ..architecture import Architecture
from ..megatron.weights import MLP_PARTS
from .layers import Norm
from .spec import adapted

_OF_ATTENTION = ("attention_mask", "rotary_pos_emb", "packed_seq_params")


def add_prediction(chunk: Any, model: Architecture, depths: int, *, fused_attention: bool) -> None:
    """Have a chunk take `ahead`: for each depth, the tokens and the labels that far ahead.

    It then returns what its `output_processor` makes of each `depth`, from 0, stacked.
    """
    for module in chunk.modules():  # The layers of a hybrid have copies.
        if hasattr(module, "config"):
            module.config.mtp_num_layers = depths
    if chunk.post_process:
        chunk.mtp_process, spec = True, _spec(chunk.config, model, fused_attention)
        layers: Any = stock.MultiTokenPredictionBlockSubmodules([spec] * depths)
        # Without Transformer Engine, that question raises.
        with patch.object(stock, "is_inference_column_parallel_linear", lambda _: False):
            chunk.mtp = stock.MultiTokenPredictionBlock(
                chunk.config, layers, chunk.vp_stage, chunk.pg_collection
            )
    if chunk.post_process and not chunk.pre_process:
        sizes = chunk.vocab_size, chunk.max_sequence_length, chunk.position_embedding_type
        chunk.embedding = LanguageModelEmbedding(chunk.config, *sizes)
        if model.share_embeddings_and_output_weights:
            chunk.output_layer.weight = None  # The embedding is this stage's copy of it.
    chunk.setup_embeddings_and_output_layer()
    chunk.forward = partial(_forward, chunk, chunk.forward)


def _spec(config: Any, model: Architecture, fused_attention: bool) -> Any:
    """Return that of a layer like the model's last, between two norms, a projection and a norm."""
    engine, last, plain = config.transformer_impl != "local", model.num_layers - 1, copy(config)
    plain.experimental_attention_variant, plain.num_layers = None, 1
    plain.moe_layer_freq = [int(model.has_experts(last))]
    specs: Any = get_gpt_decoder_layer_specs(plain, engine)
    layer = adapted(specs[0], config, model, last, fused_attention=fused_attention)
    if model.hybrid_layer_pattern and not engine:  # Each half has its own keys there.
        keys = layer.submodules.sharded_state_dict_keys_map
        layer.submodules.sharded_state_dict_keys_map = {
            old: new for old, new in keys.items() if not old.startswith(MLP_PARTS)
        }
    spec: Any = stock.get_mtp_layer_spec_for_backend(layer, get_backend(config.transformer_impl))
    spec.submodules.enorm = spec.submodules.hnorm = spec.submodules.layer_norm = Norm
    return spec


def _forward(
    chunk: Any, plain: Any, *, ahead: Tensor, output_processor: Any, **arguments: Any
) -> Tensor:
    given: dict[str, Any] = {}
    with (
        patch.multiple(chunk, post_process=False, mtp_process=False),
        chunk.decoder.register_forward_pre_hook(lambda _, __, k: given.update(k), with_kwargs=True),
    ):
        hidden = plain(**arguments)
    if not chunk.post_process:
        return hidden
    is_tied = chunk.share_embeddings_and_output_weights
    weight = chunk.shared_embedding_or_output_weight() if is_tied else None

    head = {"output_layer": chunk.output_layer, "output_weight": weight, "config": chunk.config}
    states, attention = [hidden], {name: given.get(name) for name in _OF_ATTENTION}
    for layer, (tokens, _) in zip(chunk.mtp.layers, ahead, strict=True):
        embedded = chunk.embedding(tokens, arguments["position_ids"])
        states.append(layer._proj_and_transformer_layer(states[-1], embedded, **attention))
    return torch.stack(
        [output_processor(hidden_states=each, depth=n, **head) for n, each in enumerate(states)]
    )
