"""Run packs as training cuts them, and save this rank's logits with their positions."""

import json
import sys
from pathlib import Path

import numpy as np
import torch
from megatron.core import parallel_state
from megatron.core.pipeline_parallel import get_forward_backward_func

from megaferry.bridge.convert.exporting import find_target
from megaferry.bridge.megatron.checkpoint import open_checkpoint
from megaferry.bridge.model.attention import own_positions
from megaferry.bridge.model.build import build_chunks, start_parallel_state, transformer_config
from megaferry.bridge.model.loading import Loader
from megaferry.profiles import Profile
from megaferry.training.backends.megatron.microbatches import micro_batches
from megaferry.training.data.batches import Batch
from megaferry.training.launch.process import as_rank


@torch.no_grad()
def run(case, rank):
    pp, cp = case["pp"], case["cp"]
    start_parallel_state(pipeline_model_parallel_size=pp, context_parallel_size=cp)
    checkpoint = open_checkpoint(case["checkpoint"])
    config = find_target(checkpoint, None, Profile().convert).config
    model = config.architecture
    (chunk,) = build_chunks(model, transformer_config(model, torch.float32), fused_attention=True)
    loader = Loader(checkpoint, config.plan())
    loader.fill(loader.slices([chunk]))
    if case["leaks"]:  # The control: only attention hears of the samples.
        from megaferry.bridge.model import delta_net, mamba

        sound, delta_net.samples_of = delta_net.samples_of, lambda _: None
        mamba.samples_of = delta_net.samples_of

    ids, positions = np.array(case["ids"]), np.array(case["positions"])
    places = own_positions(ids.shape[1], cp, parallel_state.get_context_parallel_rank())
    replicas = parallel_state.get_data_parallel_world_size()
    batch = Batch(*(np.tile(array, (replicas, 1)) for array in (ids, ids, positions)))
    (part,) = micro_batches(batch, len(ids), end_to_end=False)

    def keep(logits, **_):
        torch.save((places, logits), f"{case['out']}.{rank}")

    get_forward_backward_func()(
        forward_step_func=lambda _, stage: (stage(**part.arguments | {"labels": None}), keep),
        data_iterator=iter([None]),
        model=[chunk.eval()],
        num_microbatches=1,
        seq_length=ids.shape[1],
        micro_batch_size=len(ids),
        forward_only=True,
        collect_non_loss_data=True,
    )
    if case["leaks"]:
        mamba.samples_of = delta_net.samples_of = sound
    parallel_state.destroy_model_parallel()


if __name__ == "__main__":
    workspace = Path(sys.argv[1])
    with as_rank(workspace) as own_rank:
        for each in json.loads((workspace / "cases.json").read_text()):
            run(each, own_rank)
