"""Build a rank's part of the model to train, on the best layers that this node can run."""

# Megatron-Core is untyped.
# pyright: reportUnknownMemberType=false, reportUnknownVariableType=false
# pyright: reportUnknownArgumentType=false, reportPrivateUsage=false

import socket
from dataclasses import dataclass
from importlib import import_module
from typing import Any, cast

import torch
import torch.distributed as dist
from megatron.core.tensor_parallel import layers as linears

from ....bridge.architecture import Architecture
from ....bridge.kinds.attention import Attention, needs_torch_attention
from ....bridge.kinds.sparse import SparseAttention
from ....bridge.model.build import build_chunks, transformer_config
from ....bridge.model.grouped import group_experts
from ....bridge.vision.config import Vision
from ....common.errors import InputError
from ....common.extensions import ENGINE, engine_problem, has_compiler, has_engine
from ...events import Note, emit
from ...job import Job
from ...planning.checks import engine_setting
from . import configs


@dataclass(frozen=True)
class Built:
    """A model without its weights.

    Attributes:
        model: Its architecture.
        config: Its `TransformerConfig`.
        chunks: One model for each virtual stage of this rank.
        end_to_end: Whether it takes packs as one sequence with the samples' bounds.
        micro_batch: The sequences in one forward pass.
    """

    model: Architecture
    config: Any
    chunks: list[Any]
    end_to_end: bool
    micro_batch: int


def build_model(model: Architecture, job: Job, vision: Vision | None = None) -> Built:
    """Build the model, and tell the user of anything that makes it slower than they expect."""
    profile, engine = job.profile, _chooses_engine(job)
    if torch.cuda.is_available() and not has_compiler():
        _note(job, "warning: Triton's kernels are off; install gcc and Python's headers")
    settings = configs.transformer_settings(model, profile, job.layout, engine=engine)
    if engine:
        # The only local linear is then the output layer. It asks for Apex, and is never called.
        cast("Any", linears)._grad_accum_fusion_available = True
    try:
        config = transformer_config(model, getattr(torch, profile.train.dtype), settings)
        its_attention = engine and _chooses_engine_attention(model, config, job, vision)
        chunks = build_chunks(
            model,
            config,
            fused_attention=not its_attention,
            vision=vision,
            depths=job.prediction_depths,
        )
    except (AssertionError, ImportError, TypeError, ValueError, NotImplementedError) as error:
        raise InputError(
            f"Megatron-Core refuses these settings: {error}",
            "Change megatron.*, parallel.* or train.layers.",
        ) from error
    if not engine:
        for chunk in chunks:
            group_experts(chunk)
    end_to_end = its_attention and profile.data.packing
    # Joined and then cut over tensor-parallel ranks, sequences would share a balancing loss.
    one_by_one = end_to_end and config.sequence_parallel and config.moe_aux_loss_coeff
    rows = 1 if one_by_one else job.micro_batch
    built = Built(model, config, chunks, end_to_end, rows * profile.train.sequences_per_row)
    if config.tp_comm_overlap:
        from megatron.training.initialize import _initialize_tp_communicators

        _initialize_tp_communicators(
            config, sequence_length=profile.train.seq_len, micro_batch_size=built.micro_batch
        )
    return built


def _chooses_engine(job: Job) -> bool:
    if job.profile.train.layers == "local":
        return False
    # All ranks must choose alike, since the two kinds order their parameters differently.
    reports = _from_all_ranks((socket.gethostname(), engine_problem(), has_engine()))
    if not (lacking := [(node, problem) for node, problem, _ in reports if problem]):
        return True
    problem = f"{lacking[0][1]} (on {lacking[0][0]})"
    if asked := engine_setting(job.profile):
        raise InputError(
            f"{asked} needs Transformer Engine, but {problem}",
            "`megaferry doctor` on that node says how to install it. The local layers need none.",
        )
    is_installed = any(installed for *_, installed in reports)
    if len(lacking) < len(reports) or (is_installed and torch.cuda.is_available()):
        _note(job, f"warning: the layers are local, not Transformer Engine's, because {problem}")
    return False


def _from_all_ranks[T](own: T) -> list[T]:
    everyone = [own] * dist.get_world_size()
    dist.all_gather_object(everyone, own)
    return everyone


def _chooses_engine_attention(
    model: Architecture, config: Any, job: Job, vision: Vision | None
) -> bool:
    """Take its attention where it has a fused kernel. Its fallback holds every score in memory."""
    cut, packing = job.layout.cp > 1, job.profile.data.packing
    if cut and packing:
        lacking = "packs under context parallelism, unless every sample is padded"
    elif vision and any(vision.two_way):
        lacking = "an image whose tokens see each other"
    elif own := needs_torch_attention(model):
        lacking = own
    elif "attention_backend" in job.profile.megatron or not _dense_attentions(model):
        lacking = None
    elif cut and model.window_size:
        lacking = "a sliding window under context parallelism"
    elif not all(_from_all_ranks(_has_fused_kernel(model, config, job))):
        lacking = f"this model's attention in {job.profile.train.precision} on this GPU"
        if model.attn_logit_softcapping:
            lacking += " (a soft cap needs flash-attn)"
    else:
        lacking = None
    if not lacking:
        _note(job, "layers: Transformer Engine's")
        return True
    _note(
        job,
        f"warning: Transformer Engine has no fused kernel for {lacking}, so its layers get "
        "PyTorch's attention",
    )
    return False


def _dense_attentions(model: Architecture) -> list[tuple[Architecture, Any, tuple[int, int]]]:
    """List the attentions that Transformer Engine would run, with their windows and head sizes."""
    found: dict[bool, tuple[Architecture, Any, tuple[int, int]]] = {}
    for layer in range(model.num_layers):
        kind, own, windowed = (
            model.kinds_of(layer)[0],
            model.in_layer(layer),
            model.has_window(layer),
        )
        if isinstance(kind, Attention) and not isinstance(kind, SparseAttention):
            found[windowed] = own, model.window_size if windowed else None, kind.head_sizes(own)
    return [*found.values()]


def _has_fused_kernel(model: Architecture, config: Any, job: Job) -> bool:
    """Ask Transformer Engine's own dispatch, for the layers with a window and those without."""
    dispatch: Any = import_module(f"{ENGINE}.pytorch.attention.dot_product_attention.utils")
    layout, packing, length = job.layout, job.profile.data.packing, job.profile.train.seq_len
    for own, window, (keys, values) in _dense_attentions(model):
        asked = dispatch.AttentionParams(
            qkv_dtype=config.params_dtype,
            qkv_layout="thd_thd_thd" if packing else "sbhd_sbhd_sbhd",
            attn_mask_type="padding_causal" if packing else "causal",
            bottom_right_diagonal=False,
            batch_size=job.micro_batch,
            max_seqlen_q=length,
            max_seqlen_kv=length,
            num_tokens_q=job.micro_batch * length * packing,
            num_tokens_kv=job.micro_batch * length * packing,
            num_heads=model.num_attention_heads // layout.tp,
            num_gqa_groups=own.num_query_groups // layout.tp,
            head_dim_qk=keys,
            head_dim_v=values,
            window_size=tuple(window or (-1, 0)),
            softcap=model.attn_logit_softcapping or 0.0,
            softmax_type=own.softmax_type,
            attention_dropout=config.attention_dropout,
            context_parallel=layout.cp > 1,
            cp_size=layout.cp,
            deterministic=config.deterministic_mode,
        )
        flash, _, cudnn, *_ = dispatch.get_attention_backend(asked)
        if not (flash or cudnn):
            return False
    return True


def _note(job: Job, text: str) -> None:
    if dist.get_rank() == 0:
        emit(job.workspace, Note(text=text))
