"""Our settings, as the configs of Megatron-Core."""

# Megatron-Core is untyped.
# pyright: reportUnknownMemberType=false, reportUnknownVariableType=false
# pyright: reportUnknownArgumentType=false, reportPrivateUsage=false

from typing import Any

import torch
from megatron.core.distributed import DistributedDataParallelConfig
from megatron.core.optimizer import OptimizerConfig

from ....bridge.architecture import Architecture
from ....bridge.megatron.layouts import Layout
from ....common.extensions import has_compiler
from ....profiles.settings import Profile
from ....profiles.training import Train
from ...planning.layout import is_sequence_parallel, stage_ends

_RECOMPUTE: dict[str, dict[str, Any]] = {
    "none": {},
    "selective": {"recompute_granularity": "selective"},
    "full": {
        "recompute_granularity": "full",
        "recompute_method": "uniform",
        "recompute_num_layers": 1,
    },
}


def transformer_settings(
    model: Architecture, profile: Profile, layout: Layout, *, engine: bool
) -> dict[str, Any]:
    """Return the fields of `TransformerConfig` that training sets. `megatron.*` wins over them."""
    parallel, train = profile.parallel, profile.train
    settings: dict[str, Any] = {"sequence_parallel": is_sequence_parallel(model, profile, layout)}
    if not recomputes_by_itself(profile, engine=engine):
        settings |= _RECOMPUTE[parallel.recompute]
    # On a GPU, the local linears would need Apex for this, and the embedding needs Triton.
    can_fuse = not torch.cuda.is_available() or (engine and has_compiler())
    settings["gradient_accumulation_fusion"] = can_fuse
    settings["deallocate_pipeline_outputs"] = True
    # Unless Megatron compiles it, its fused activation is the slower one.
    is_compiled = train.compile or (torch.cuda.is_available() and has_compiler())
    is_swiglu = model.gated_linear_unit and model.activation_func == "silu"
    settings["bias_activation_fusion"] = is_swiglu and (engine or is_compiled)
    if ends := stage_ends(model, profile, layout):
        settings["num_layers_in_first_pipeline_stage"] = ends[0]
        settings["num_layers_in_last_pipeline_stage"] = ends[1]
    if parallel.vp > 1:
        # Batched, the two directions between a pair of stages could be mistaken for each other.
        settings |= {"overlap_p2p_comm": True, "batch_p2p_comm": False}
    if model.num_moe_experts:
        balancing = train.balancing_loss
        settings |= {
            "moe_token_dispatcher_type": "alltoall",
            # Per sequence, because over a micro-batch it would depend on the layout.
            "moe_router_load_balancing_type": "seq_aux_loss",
            "moe_aux_loss_coeff": model.moe_aux_loss_coeff if balancing is None else balancing,
        }
        if train.adapts:
            settings["moe_router_bias_update_rate"] = 0.0
    settings |= (_engine_settings(model, train) if engine else {}) | profile.megatron
    # The output layer's gradient is computed with the loss, so none is left to defer.
    return settings | {"defer_embedding_wgrad_compute": False}


def recomputes_by_itself(profile: Profile, *, engine: bool) -> bool:
    """Tell whether `recomputing` takes the place of Megatron's selective recomputation."""
    is_chosen = profile.megatron.keys() & {"recompute_modules", "recompute_granularity"}
    return profile.parallel.recompute == "selective" and not (engine or is_chosen)


def _engine_settings(model: Architecture, train: Train) -> dict[str, Any]:
    settings: dict[str, Any] = {
        "transformer_impl": "transformer_engine",
        "apply_rope_fusion": model.position_embedding_type == "rope"
        and not model.multi_latent_attention,
        # Grouped experts with biases refuse it.
        "bias_dropout_fusion": not (model.num_moe_experts and model.add_bias_linear),
    }
    if model.num_moe_experts:
        settings |= {"moe_grouped_gemm": True, "moe_permute_fusion": has_compiler()}
    if train.precision == "fp8":
        # Scaled in blocks, gradients too fit the narrower range of e4m3.
        in_blocks = train.fp8_recipe in ("blockwise", "mxfp8")
        settings |= {"fp8": "e4m3" if in_blocks else "hybrid", "fp8_recipe": train.fp8_recipe}
    return settings


def ddp_config(profile: Profile, layout: Layout) -> DistributedDataParallelConfig:
    """Shard the optimizer among replicas, and on GPUs hide their traffic, unless told otherwise."""
    parallel = profile.parallel
    pays = layout.dp * layout.cp > 1 and not profile.train.adapts
    sharded = layout.dp * layout.cp > 1 and profile.shards_optimizer
    sharded |= bool(parallel.distributed_optimizer)
    overlap = pays and torch.cuda.is_available() if parallel.overlap is None else parallel.overlap
    return DistributedDataParallelConfig(
        grad_reduce_in_fp32=True,
        average_in_collective=torch.cuda.is_available(),
        use_distributed_optimizer=sharded,
        overlap_grad_reduce=overlap,
        overlap_param_gather=overlap and sharded,
    )


def optimizer_config(train: Train, ddp: DistributedDataParallelConfig) -> OptimizerConfig:
    """Return the optimizer's settings. Weights in bf16 get master weights in fp32."""
    return OptimizerConfig(
        optimizer="muon" if train.optimizer == "muon" else "adam",
        muon_nesterov=True,
        # Its updates are then as large as AdamW's, so that one rate serves both.
        muon_extra_scale_factor=0.2,
        muon_fp32_matmul_prec="highest" if train.precision == "fp32" else "medium",
        lr=train.lr,
        min_lr=train.min_lr,
        adam_beta1=train.adam_beta1,
        adam_beta2=train.adam_beta2,
        adam_eps=train.adam_eps,
        weight_decay=train.weight_decay,
        clip_grad=train.clip_grad,
        bf16=train.precision != "fp32",
        params_dtype=getattr(torch, train.dtype),
        use_distributed_optimizer=ddp.use_distributed_optimizer,
        overlap_param_gather=ddp.overlap_param_gather,
    )
