"""The layers of a `HybridModel`, in which each mixer and each MLP is a layer of its own."""

# Megatron-Core is untyped.
# pyright: reportUnknownMemberType=false, reportUnknownVariableType=false
# pyright: reportUnknownArgumentType=false, reportUntypedBaseClass=false, reportPrivateUsage=false
# pyright: reportIncompatibleMethodOverride=false

from copy import copy
from dataclasses import replace
from typing import Any
from unittest.mock import patch

from megatron.core.models.gpt.gpt_layer_specs import get_gpt_decoder_layer_specs
from megatron.core.models.hybrid.hybrid_block import HybridStack, HybridStackSubmodules
from megatron.core.models.hybrid.hybrid_model import HybridModel
from megatron.core.models.hybrid.layers.utils import get_layer_symbol_from_config
from megatron.core.process_groups_config import ProcessGroupCollection
from megatron.core.transformer.spec_utils import ModuleSpec
from megatron.core.transformer.transformer_block import get_num_layers_to_build
from megatron.core.transformer.transformer_layer import TransformerLayer, TransformerLayerSubmodules

from ..architecture import MLPS, Architecture
from ..kinds.base import Kind
from ..kinds.mamba import Mamba
from ..own_layers import OwnLayers
from .cpu import adapt_to_cpu
from .layers import Norm
from .spec import adapted, mark, stated_model

__all__ = ["STACK", "stack_spec"]


class OwnStack(HybridStack):
    """Makes its layers' specs from the config, which Megatron-LM's `--spec` is not given."""

    def __init__(
        self,
        config: Any,
        *,
        settings: dict[str, Any],
        layer_config_list: list[Any],
        fused_attention: bool = False,
        **kwargs: Any,
    ) -> None:
        # One layer of each kind that this stage has is enough, as they are all alike.
        symbols = "".join(dict.fromkeys(map(get_layer_symbol_from_config, layer_config_list)))
        model = stated_model([config, *layer_config_list], settings, length=1)
        model = replace(model, num_layers=len(symbols), hybrid_layer_pattern=symbols)
        plain = copy(config)
        plain.experimental_attention_variant, plain.num_layers = None, len(symbols)
        plain.moe_layer_freq = [int(symbol == "E") for symbol in symbols]
        engine = config.transformer_impl == "transformer_engine"
        slots: dict[str, Any] = {}
        stock: Any = get_gpt_decoder_layer_specs(plain, engine)
        for number, spec in enumerate(stock):
            whole = adapted(spec, config, model, number, fused_attention=fused_attention)
            (kind,) = model.kinds_of(number)
            slots[kind.slot] = _half(whole.submodules, kind)
        mark(config, model)
        submodules = HybridStackSubmodules(final_norm=Norm, **slots)
        super().__init__(config, submodules, layer_config_list=layer_config_list, **kwargs)


def _half(layer: Any, kind: Kind) -> ModuleSpec:
    if isinstance(kind, Mamba):
        from .mamba import layer_spec

        return layer_spec(layer)
    names = ("input_layernorm", "self_attention", "self_attn_bda")
    names = ("pre_mlp_layernorm", "mlp", "mlp_bda") if kind in MLPS else names
    kept = {name: getattr(layer, name) for name in (*names, "sharded_state_dict_keys_map")}
    return ModuleSpec(TransformerLayer, submodules=TransformerLayerSubmodules(**kept))


def stack_spec(**settings: Any) -> ModuleSpec:
    """Return the layers of a hybrid model. The checkpoint's `run_config.yaml` names this.

    Args:
        **settings: As for `layer_spec`.
    """
    return ModuleSpec(OwnStack, params={"settings": settings})


#: What Megatron-LM's `--spec` names.
STACK = stack_spec()


def hybrid_model(
    config: Any, model: Architecture, *, fused_attention: bool, **arguments: Any
) -> HybridModel:
    """Build one stage of a model. Its pattern says where the stages meet, in the config's stead."""
    pattern, staged = model.hybrid_layer_pattern or "", list[str]()
    for stage in range(config.virtual_pipeline_model_parallel_size or 1):
        for rank in range(config.pipeline_model_parallel_size):
            virtual = stage if config.virtual_pipeline_model_parallel_size else None
            count = get_num_layers_to_build(config, vp_stage=virtual, pp_rank=rank)
            staged, pattern = [*staged, pattern[:count]], pattern[count:]
    spec = stack_spec(**model.group(OwnLayers))
    spec.params["fused_attention"] = fused_attention
    arguments["hybrid_layer_pattern"] = "|".join(staged)
    arguments["pg_collection"] = ProcessGroupCollection.use_mpu_process_groups()
    adapt_to_cpu()
    with patch.multiple(
        config, num_layers_in_first_pipeline_stage=None, num_layers_in_last_pipeline_stage=None
    ):
        return HybridModel(config, spec, **arguments)
