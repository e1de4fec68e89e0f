"""The layer spec of a model: Megatron-Core's own, with our layers put in where it needs them."""

# Megatron-Core is untyped.
# pyright: reportUnknownMemberType=false, reportUnknownVariableType=false
# pyright: reportUnknownArgumentType=false, reportPrivateUsage=false

import json
import os
from copy import copy
from dataclasses import fields
from functools import partial
from typing import Any

import torch
from megatron.core import activations
from megatron.core.fusions.fused_bias_geglu import quick_gelu
from megatron.core.models.gpt import GPTModel
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_decoder_block_spec
from megatron.core.transformer.identity_op import IdentityOp
from megatron.core.transformer.transformer_layer import get_transformer_layer_offset
from torch import Tensor, nn
from torch.nn import functional

from ...common.errors import InputError
from ..architecture import Architecture, OwnLayers
from ..megatron.arguments import LAYERS_VARIABLE
from . import layers
from .attention import FusedAttention

__all__ = ["layer_spec"]

ACTIVATIONS: dict[str, Any] = {
    "fast_gelu": activations.fast_gelu,
    "gelu": functional.gelu,
    "quick_gelu": quick_gelu,
    "relu": functional.relu,
    "silu": functional.silu,
    "squared_relu": activations.squared_relu,
}
# The attribute by which a `TransformerConfig` tells `_on_registration` about its model.
_MARK = "_megaferry_layers"


def layer_spec(config: Any, vp_stage: int | None = None, **settings: Any) -> Any:
    """Return the layers of a model that stock Megatron-Core cannot express.

    This is what Megatron-LM's `--spec` and the checkpoint's `run_config.yaml` name.

    Args:
        config: Megatron's `GPTModelConfig`.
        vp_stage: The virtual pipeline stage.
        **settings: What `megaferry inspect` lists under `own_layers`. Without any, they are read as
            JSON from `MEGAFERRY_LAYERS`.
    """
    transformer = config.transformer
    if not settings and LAYERS_VARIABLE in os.environ:
        settings = json.loads(os.environ[LAYERS_VARIABLE])
    elif not settings and not _may_need_no_settings(transformer):
        raise InputError(
            f"this layer spec needs {LAYERS_VARIABLE}",
            "`megaferry inspect MODEL` prints its value.",
        )
    own = {f.name: settings.pop(f.name) for f in fields(OwnLayers) if f.name in settings}
    # The rest are Megatron's own settings, for which Megatron-LM has no flag.
    if "activation_func" in settings:
        settings["activation_func"] = ACTIVATIONS[settings["activation_func"]]
        settings["bias_activation_fusion"] = False
    for name, value in settings.items():
        holders = [holder for holder in (config, transformer) if hasattr(holder, name)]
        if not holders:
            raise InputError(f"this layer spec has no setting {name}", "Copy them from `inspect`.")
        for holder in holders:
            setattr(holder, name, value)

    stated = {
        field.name: getattr(holder, field.name)
        for field in fields(Architecture)
        for holder in (transformer, config)
        if hasattr(holder, field.name)
    }
    model = Architecture.of(stated | own | {"max_sequence_length": config.seq_length})
    return block_spec(transformer, model, vp_stage)


def _may_need_no_settings(config: Any) -> bool:
    return config.multi_latent_attention or (config.num_moe_experts and config.add_bias_linear)


def block_spec(
    config: Any, model: Architecture, vp_stage: int | None = None, *, fused_attention: bool = False
) -> Any:
    """Return the spec of this stage's layers, for a `TransformerConfig`."""
    engine = config.transformer_impl == "transformer_engine"
    block: Any = get_gpt_decoder_block_spec(
        config, use_transformer_engine=engine, vp_stage=vp_stage
    )
    first = get_transformer_layer_offset(config, vp_stage=vp_stage)
    block.layer_specs = [_copied(spec) for spec in block.layer_specs]
    own_norms = not engine and (config.layernorm_zero_centered_gamma or config.sequence_parallel)
    if own_norms:
        block.layer_norm = layers.Norm
    for number, spec in enumerate(block.layer_specs, start=first):
        layer = spec.submodules
        if own_norms:
            _use_own_norms(layer)
        for kind in model.kinds_of(number):
            kind.adapt_spec(layer, model, number, engine=engine)
        if fused_attention or (config.context_parallel_size > 1 and not engine):
            layer.self_attention.submodules.core_attention = FusedAttention
        if (scale := model.residual_multiplier) != 1:
            layer.self_attn_bda = layers.scaled_residual(layer.self_attn_bda, scale)
            layer.mlp_bda = layers.scaled_residual(layer.mlp_bda, scale)
    setattr(config, _MARK, model.own_layers())
    return block


def _copied(spec: Any) -> Any:
    """Copy as much of a layer's spec as we change, because Megatron shares one among the layers."""
    spec = copy(spec)
    layer = spec.submodules = copy(spec.submodules)
    layer.self_attention = copy(layer.self_attention)
    layer.self_attention.submodules = copy(layer.self_attention.submodules)
    layer.mlp = layers.with_own_submodules(layer.mlp)
    return spec


def _use_own_norms(layer: Any) -> None:
    attention = layer.self_attention.submodules
    layer.input_layernorm = layer.pre_mlp_layernorm = layers.Norm
    for name in ("q_layernorm", "k_layernorm", "kv_layernorm"):
        if getattr(attention, name, None) not in (None, IdentityOp):
            setattr(attention, name, layers.Norm)


def _on_registration(parent: nn.Module, name: str, module: nn.Module | None) -> None:
    """Scale the embeddings and the logits of a `GPTModel` that is being built from our spec.

    A spec reaches neither, and Megatron-LM lets us supply nothing but the spec.
    """
    if module is None or not isinstance(parent, GPTModel) or not hasattr(parent.config, _MARK):
        return
    own = OwnLayers(**getattr(parent.config, _MARK))
    if name == "embedding" and own.embedding_multiplier != 1:
        module.register_forward_hook(partial(_scale_embeddings, own))
    if name == "output_layer" and (own.logits_divisor != 1 or own.final_logit_softcapping):
        module.register_forward_hook(partial(_scale_logits, own))


def _scale_embeddings(own: OwnLayers, _module: nn.Module, _inputs: Any, output: Tensor) -> Tensor:
    return output * own.embedding_multiplier


def _scale_logits(own: OwnLayers, _module: nn.Module, _inputs: Any, output: Any) -> Any:
    logits = output[0] / own.logits_divisor
    if cap := own.final_logit_softcapping:
        logits = torch.tanh(logits / cap) * cap
    return logits, output[1]


nn.modules.module.register_module_module_registration_hook(_on_registration)
