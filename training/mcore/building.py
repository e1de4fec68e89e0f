"""Build a rank's part of the model to train, on the layers that the job asks for."""

# Megatron-Core is untyped.
# pyright: reportUnknownMemberType=false, reportUnknownVariableType=false
# pyright: reportUnknownArgumentType=false, reportPrivateUsage=false

from typing import Any

import torch

from ...bridge.architecture import Architecture
from ...bridge.model.build import build_chunks, transformer_config
from ...profiles.errors import InputError
from ..job import Job, uses_engine
from . import configs


def build_model(model: Architecture, job: Job) -> tuple[Any, list[Any], bool]:
    """Return the `TransformerConfig`, the chunks, and whether they take packs end to end."""
    profile = job.profile
    engine, packing = uses_engine(model, profile), profile.data.packing
    # Under context parallelism, Transformer Engine would need every sample padded.
    end_to_end = engine and packing and job.layout.cp == 1
    fused = not engine or (packing and not end_to_end)
    settings = configs.transformer_settings(model, profile, job.layout, engine=engine)
    try:
        config = transformer_config(model, getattr(torch, profile.train.dtype), settings)
        chunks = build_chunks(model, config, fused_attention=fused)
    except (AssertionError, ImportError, TypeError, ValueError, NotImplementedError) as error:
        raise InputError(
            f"Megatron-Core refuses these settings: {error}",
            "Change megatron.*, parallel.* or train.layers.",
        ) from error
    if config.tp_comm_overlap:
        from megatron.training.initialize import _initialize_tp_communicators

        _initialize_tp_communicators(
            config, sequence_length=profile.train.seq_len, micro_batch_size=job.micro_batch
        )
    return config, chunks, end_to_end
