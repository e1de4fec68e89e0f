"""The one place where Megatron-Core's model is built."""

# Megatron-Core is untyped.
# pyright: reportUnknownMemberType=false, reportUnknownVariableType=false
# pyright: reportUnknownArgumentType=false, reportPrivateUsage=false

from collections.abc import Generator, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from megatron.core import parallel_state, tensor_parallel
from megatron.core.models.gpt import GPTModel
from megatron.core.transformer import multi_latent_attention
from megatron.core.transformer.transformer_config import MLATransformerConfig, TransformerConfig
from torch import Tensor, nn

from ...common.device import device
from ...common.extensions import has_compiler
from ..architecture import Architecture
from ..kinds.base import Kind
from ..megatron.layouts import end_stages
from ..vision.config import Vision
from .cpu import adapt_to_cpu
from .multi_tensor import use_torch_kernels
from .spec import ACTIVATIONS, block_spec


def adapt_megatron() -> None:
    """Make Megatron-Core run with whatever this machine has and lacks."""
    # It passes this to `isinstance` even without Transformer Engine, when it is `None`.
    latent: Any = multi_latent_attention
    latent.QuantizedTensor = latent.QuantizedTensor or type("QuantizedTensor", (), {})
    # `@jit_fuser` is torch.compile, which needs a compiler, and on a CPU costs minutes.
    if not (torch.cuda.is_available() and has_compiler()):
        # Unlike `_dynamo.config.disable`, this also holds in autograd's threads.
        torch.compiler.set_stance("force_eager")
    use_torch_kernels()
    adapt_to_cpu()


def start_parallel_state(seed: int = 0, **sizes: Any) -> None:
    """Set up Megatron's process groups, and a world of one rank if there is none."""
    adapt_megatron()
    if not dist.is_initialized():
        backend = "cpu:gloo,cuda:nccl" if torch.cuda.is_available() else "gloo"
        store = dist.HashStore()  # pyright: ignore[reportPrivateImportUsage]
        dist.init_process_group(backend, store=store, rank=0, world_size=1)
    parallel_state.initialize_model_parallel(**sizes)
    tensor_parallel.model_parallel_cuda_manual_seed(seed)


@contextmanager
def single_rank() -> Generator[None]:
    """Run Megatron in this process, and leave no process group behind that was not there."""
    had_world, had_state = dist.is_initialized(), parallel_state.model_parallel_is_initialized()
    if not had_state:
        start_parallel_state()
    try:
        yield
    finally:
        if not had_state:
            parallel_state.destroy_model_parallel()
        if not had_world:
            dist.destroy_process_group()


def transformer_config(
    model: Architecture, dtype: torch.dtype, overrides: Mapping[str, Any] | None = None
) -> Any:
    """Return the `TransformerConfig` of a model, at the layout of Megatron's `parallel_state`."""
    tp = parallel_state.get_tensor_model_parallel_world_size()
    arguments: dict[str, Any] = model.config_arguments() | {
        "activation_func": ACTIVATIONS[model.activation_func],
        "tensor_model_parallel_size": tp,
        "pipeline_model_parallel_size": parallel_state.get_pipeline_model_parallel_world_size(),
        "virtual_pipeline_model_parallel_size": (
            parallel_state.get_virtual_pipeline_model_parallel_world_size()
        ),
        "context_parallel_size": parallel_state.get_context_parallel_world_size(),
        "expert_model_parallel_size": parallel_state.get_expert_model_parallel_world_size()
        if model.num_moe_experts
        else 1,
        "expert_tensor_parallel_size": parallel_state.get_expert_tensor_parallel_world_size(),
        "params_dtype": dtype,
        "pipeline_dtype": dtype,
        "bf16": dtype == torch.bfloat16,
        "fp16": dtype == torch.float16,
        "transformer_impl": "local",
        "use_cpu_initialization": not torch.cuda.is_available(),
        "perform_initialization": False,
    }
    if model.dsa_indexer_topk:
        arguments |= {"sequence_parallel": tp > 1, "cp_comm_type": "allgather"}
    stages = arguments["pipeline_model_parallel_size"]
    if model.num_layers % stages and (ends := end_stages(model.num_layers, stages)):
        arguments["num_layers_in_first_pipeline_stage"] = ends[0]
        arguments["num_layers_in_last_pipeline_stage"] = ends[1]
    kind: Any = MLATransformerConfig if model.multi_latent_attention else TransformerConfig
    arguments |= overrides or {}
    for end in ("num_layers_in_first_pipeline_stage", "num_layers_in_last_pipeline_stage"):
        arguments[end] = arguments.get(end) and arguments[end] * model.halves
    config = kind(**arguments)
    vars(config).update(model.yarn_attributes())
    return config


def build_chunks(
    model: Architecture,
    config: Any,
    *,
    fused_attention: bool = False,
    on: torch.device | None = None,
    vision: Vision | None = None,
    depths: int = 0,
    **arguments: Any,
) -> list[Any]:
    """Build this rank's part of a model, one chunk for each virtual stage. No weight is loaded.

    Args:
        model: What to build.
        config: From `transformer_config`. With `transformer_impl="transformer_engine"` among its
            overrides, the layers are Transformer Engine's.
        fused_attention: Use `attention.FusedAttention`. The local layers get it unasked under
            context parallelism, which their own attention lacks.
        on: Where it lives, if not on this rank's device.
        vision: Have it take images, as `images.add_vision` does.
        depths: Give it so many layers of `prediction.add_prediction`.
        **arguments: Further arguments of `GPTModel` or `HybridModel`.
    """
    adapt_megatron()
    fused_attention |= bool(vision and any(vision.two_way))
    if vision and vision.axes:
        config.apply_rope_fusion = False  # Its kernel takes one table for all sequences.
    tp = config.tensor_model_parallel_size
    padded = -(-model.vocab_size // tp) * tp
    arguments = {**model.model_arguments(), "vocab_size": padded, **arguments}
    stages = config.virtual_pipeline_model_parallel_size
    chunks: list[Any] = []
    for stage in range(stages) if stages else [None]:
        arguments |= {
            "pre_process": parallel_state.is_pipeline_first_stage(False, stage),
            "post_process": parallel_state.is_pipeline_last_stage(False, stage),
            "vp_stage": stage,
        }
        if model.hybrid_layer_pattern:
            from .hybrid import hybrid_model

            chunk: Any = hybrid_model(config, model, fused_attention=fused_attention, **arguments)
        else:
            spec = block_spec(config, model, stage, fused_attention=fused_attention)
            chunk = GPTModel(config, spec, **arguments)
        if chunk.post_process and padded != model.vocab_size:
            chunk.output_layer.register_forward_hook(
                partial(_mask_padding, model.vocab_size, padded)
            )
        if vision:
            from .images import add_vision

            add_vision(chunk, vision)
        if depths:
            from .prediction import add_prediction

            add_prediction(chunk, model, depths, fused_attention=fused_attention)
            config.mtp_num_layers = None  # A `HybridModel` would look for them in its pattern.
        # The local norms are made in fp32, and on the CPU, whatever the config says.
        chunks.append(chunk.to(on or device(), config.params_dtype))
        keep_router_bias_wide(chunk)
    config.mtp_num_layers = depths or config.mtp_num_layers
    return chunks


def layers_of(chunk: Any, model: Architecture) -> Iterator[tuple[int, Kind, Any]]:
    """Yield each mixer and MLP that a chunk has: its layer, its kind, and Megatron's layer."""
    held = {layer.layer_number - 1: layer for layer in chunk.decoder.layers}
    for number in range(model.num_layers):
        for kind in model.kinds_of(number):
            if (layer := held.get(model.megatron_layer(number, kind))) is not None:
                yield number, kind, layer


def keep_router_bias_wide(model: nn.Module) -> None:
    """Return each router's bias to fp32 after a cast, before it is loaded and would be rounded."""
    for module in model.modules():
        if hasattr(module, "_maintain_float32_expert_bias"):
            module._maintain_float32_expert_bias()  # pyright: ignore[reportCallIssue]


def _mask_padding(vocabulary: int, padded: int, _module: Any, _inputs: Any, output: Any) -> Any:
    """Keep padding out of the softmax, where it would make the loss depend on the layout."""
    logits: Tensor = output[0]
    width = logits.shape[-1]
    first = 0 if width == padded else parallel_state.get_tensor_model_parallel_rank() * width
    padding = torch.arange(first, first + width, device=logits.device) >= vocabulary
    return logits.masked_fill(padding, torch.finfo(logits.dtype).min), output[1]
