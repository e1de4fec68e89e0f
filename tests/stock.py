"""Load a checkpoint as Megatron-Core's users do: with a strict `dist_checkpointing.load`."""

from pathlib import Path

import torch
from megatron.core import dist_checkpointing

from megaferry.bridge.convert.exporting import find_target
from megaferry.bridge.megatron.checkpoint import iteration_folder, open_checkpoint
from megaferry.bridge.model.build import build_chunks, single_rank, transformer_config
from megaferry.bridge.model.loading import sharded_metadata
from megaferry.profiles import Profile
from tiny import tokens


def architecture_of(checkpoint):
    return find_target(open_checkpoint(checkpoint), None, Profile().convert).config.architecture


def loaded_model(checkpoint, architecture=None, **overrides):
    architecture = architecture or architecture_of(checkpoint)
    config = transformer_config(architecture, torch.float32, overrides)
    (model,) = build_chunks(architecture, config)
    wanted = model.sharded_state_dict(metadata=sharded_metadata())
    folder = iteration_folder(Path(checkpoint))
    state = dist_checkpointing.load(wanted, str(folder), strict="raise_unexpected")
    assert not [
        key
        for key in model.load_state_dict(state, strict=False).missing_keys
        if "_extra" not in key
    ]
    return model.eval()


@torch.no_grad()
def logits_of(model, ids=None):
    ids = tokens() if ids is None else ids
    return model(ids, torch.arange(ids.shape[1]).expand_as(ids), None)


def megatron_logits(checkpoint, architecture=None, ids=None):
    with single_rank():
        return logits_of(loaded_model(checkpoint, architecture), ids)


def gap(first, second):
    return float((first - second).abs().max())
