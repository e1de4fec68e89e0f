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
from megatron.core.models.backends import get_backend
from megatron.core.models.common.language_module.language_module import LanguageModule
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_decoder_block_spec
from megatron.core.transformer.identity_op import IdentityOp
from megatron.core.transformer.transformer_layer import get_transformer_layer_offset
from torch import Tensor, nn
from torch.nn import functional

from ...common.errors import InputError
from ..architecture import Architecture
from ..kinds.attention import needs_torch_attention
from ..kinds.experts import ROUTED
from ..kinds.sparse import SparseAttention
from ..megatron.arguments import LAYERS_VARIABLE
from ..megatron.weights import layer_keys
from ..own_layers import OwnLayers
from . import blocks, layers
from .attention import FusedAttention
from .cpu import adapt_to_cpu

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
    model = stated_model([config.transformer, config], settings, config.seq_length)
    return block_spec(config.transformer, model, vp_stage)


def stated_model(holders: list[Any], settings: dict[str, Any], length: int) -> Architecture:
    """Return the model that another trainer's configs and our settings describe together.

    Args:
        holders: Its `TransformerConfig`, and then any config around that. They are corrected.
        settings: As for `layer_spec`.
        length: The longest sequence.
    """
    transformer, settings = holders[0], dict(settings)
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
        if not (having := [holder for holder in holders if hasattr(holder, name)]):
            raise InputError(f"this layer spec has no setting {name}", "Copy them from `inspect`.")
        for holder in having:
            setattr(holder, name, value)

    stated = {
        field.name: getattr(holder, field.name)
        for field in fields(Architecture)
        for holder in holders
        if hasattr(holder, field.name)
    }
    return Architecture.of({"vocab_size": 0} | stated | own | {"max_sequence_length": length})


def _may_need_no_settings(config: Any) -> bool:
    experts = config.num_moe_experts and (config.add_bias_linear or config.moe_latent_size)
    kinds = config.multi_latent_attention or config.linear_attention_freq or config.is_hybrid_model
    return kinds or experts or config.layernorm_zero_centered_gamma


def block_spec(
    config: Any, model: Architecture, vp_stage: int | None = None, *, fused_attention: bool = False
) -> Any:
    """Return the spec of this stage's layers in a `GPTModel`, for a `TransformerConfig`."""
    engine, plain = config.transformer_impl == "transformer_engine", copy(config)
    plain.experimental_attention_variant = None
    block: Any = get_gpt_decoder_block_spec(plain, use_transformer_engine=engine, vp_stage=vp_stage)
    first = get_transformer_layer_offset(config, vp_stage=vp_stage)
    block.layer_specs = [
        adapted(spec, config, model, number, fused_attention=fused_attention)
        for number, spec in enumerate(block.layer_specs, start=first)
    ]
    if _needs_own_norms(config, model):
        block.layer_norm = partial(layers.Norm, bias=model.norm_bias)
    if model.parallel_mamba:
        block.layer_norm = layers.FinalNorm
    config.hetereogenous_dist_checkpoint |= model.has_own_layer_keys
    mark(config, model)
    return block


def mark(config: Any, model: Architecture) -> None:
    """Prepare for building a model, once the specs have imported all its modules."""
    setattr(config, _MARK, model.own_layers())
    adapt_to_cpu()


def adapted(
    spec: Any, config: Any, model: Architecture, number: int, *, fused_attention: bool
) -> Any:
    """Return a copy of Megatron's spec of an attention and an MLP, made into a model's layer."""
    engine, spec = config.transformer_impl == "transformer_engine", _copied(spec)
    layer, kinds = spec.submodules, model.kinds_of(number)
    if engine and (
        not model.pre_norms or not model.norm_bias or model.shared_norm or model.parallel_mamba
    ):
        _unfuse_norms(layer, model)
    if _needs_own_norms(config, model):
        _use_own_norms(layer, partial(layers.Norm, bias=model.norm_bias))
    if not model.pre_norms:
        layer.input_layernorm = IdentityOp
    if not model.pre_norms or model.shared_norm:
        layer.pre_mlp_layernorm = IdentityOp
    for kind in kinds:
        kind.adapt_spec(layer, model, number, engine=engine)

    modules, is_cut = layer.self_attention.submodules, config.context_parallel_size > 1
    is_fused = fused_attention or needs_torch_attention(model) or (is_cut and not engine)
    if hasattr(modules, "core_attention") and not isinstance(kinds[0], SparseAttention):
        if is_fused:
            modules.core_attention = FusedAttention
        elif not engine and model.needs_own_layers:
            modules.core_attention = layers.LocalAttention
    if (scale := model.residual_multiplier) != 1:
        layer.self_attn_bda = layers.scaled_residual(layer.self_attn_bda, scale)
        layer.mlp_bda = layers.scaled_residual(layer.mlp_bda, scale)
    if model.parallel_block:
        spec.module = blocks.ParallelLayer
        spec.params = spec.params | {"shares_norm": model.shared_norm}
    elif model.layer_scalars:
        spec.module = blocks.ScaledLayer
    keys = layer_keys(model, number, kinds[0], engine=engine)
    # The experts double the end of their keys themselves.
    keys = {old: new.replace(ROUTED, ".experts.") for old, new in keys.items()}
    keys = {old: new for old, new in keys.items() if old != new}
    layer.sharded_state_dict_keys_map = (layer.sharded_state_dict_keys_map if engine else {}) | keys
    return spec


def _copied(spec: Any) -> Any:
    """Copy as much of a layer's spec as we change, because Megatron shares one among the layers."""
    spec = copy(spec)
    layer = spec.submodules = copy(spec.submodules)
    layer.self_attention = copy(layer.self_attention)
    layer.self_attention.submodules = copy(layer.self_attention.submodules)
    layer.mlp = layers.with_own_submodules(layer.mlp)
    return spec


def _needs_own_norms(config: Any, model: Architecture) -> bool:
    is_local = config.transformer_impl != "transformer_engine"
    lacking = config.layernorm_zero_centered_gamma or config.sequence_parallel
    return (is_local and lacking) or not model.norm_bias


def _use_own_norms(layer: Any, norm: Any) -> None:
    attention = layer.self_attention.submodules
    layer.input_layernorm = layer.pre_mlp_layernorm = norm
    for name in ("q_layernorm", "k_layernorm", "kv_layernorm"):
        if getattr(attention, name, None) not in (None, IdentityOp):
            setattr(attention, name, layers.Norm)


def _unfuse_norms(layer: Any, model: Architecture) -> None:
    """Take the norms out of Transformer Engine's linears."""
    linear = get_backend("transformer_engine").column_parallel_linear()
    layer.input_layernorm, layer.self_attention.submodules.linear_qkv = layers.Norm, linear
    if not model.parallel_mamba:
        layer.pre_mlp_layernorm, layer.mlp.keywords["submodules"].linear_fc1 = layers.Norm, linear


def _on_registration(parent: nn.Module, name: str, module: nn.Module | None) -> None:
    """Scale the embeddings and the logits of a model that is being built from our spec.

    A spec reaches neither, and Megatron-LM lets us supply nothing but the spec.
    """
    if (
        not isinstance(parent, LanguageModule)
        or module is None
        or not hasattr(parent.config, _MARK)
    ):
        return
    own = OwnLayers(**getattr(parent.config, _MARK))
    # Only when it builds its decoder does a `HybridModel` read the spec.
    if name == "decoder" and own.embedding_multiplier != 1 and hasattr(parent, "embedding"):
        parent.get_submodule("embedding").register_forward_hook(partial(_scale_embeddings, own))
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
