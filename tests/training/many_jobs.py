"""A rank that runs many prepared jobs in turn, because importing Megatron takes longer than one."""

import sys
from dataclasses import replace
from pathlib import Path

import torch
import torch.distributed as dist
from case_loop import run_cases
from megatron.core import parallel_state
from megatron.core.transformer.moe.moe_logging import destroy_moe_metrics_tracker

from megaferry.bridge.convert import importing
from megaferry.bridge.model import grouped
from megaferry.training.backends.megatron import configs, learner, lora, microbatches, shards, state

#: The size of each block that this case has read from checkpoints, under `count_reads`.
_READS = []
_GROUPED = []


def _attend_across_samples(patch):
    sound = microbatches._on_device
    patch.setattr(
        microbatches, "_on_device", lambda i, t, p, _, packed: sound(i, t, p, None, packed)
    )


def _mean_of_means(patch):
    sound = learner.MegatronLearner._forward

    def forward(self, totals, _weight, parts, model):
        part = next(parts)
        return sound(self, totals, 1 / (part.labels >= 0).sum().clamp(min=1), iter([part]), model)

    patch.setattr(learner.MegatronLearner, "_forward", forward)


def _count_reads(patch):
    sound = shards.read

    def read(*arguments):
        _READS.append((block := sound(*arguments)).nbytes)
        return block

    patch.setattr(shards, "read", read)


def _as_on_a_gpu(patch):
    """Take the paths that a CPU would not. torch has their operations on a CPU too."""
    sound, ddp_config = torch.nn.functional.grouped_mm, configs.ddp_config

    def grouped_mm(*arguments, **keywords):
        _GROUPED.append(1)
        return sound(*arguments, **keywords)

    patch.setattr(torch.nn.functional, "grouped_mm", grouped_mm)
    patch.setattr(grouped, "has_kernel", lambda _: True)
    patch.setattr(
        configs,
        "ddp_config",
        lambda *given: replace(ddp_config(*given), average_in_collective=True),
    )


#: Planted faults, for the negative controls, and probes.
FAULTS = {
    "as_on_a_gpu": _as_on_a_gpu,
    "count_reads": _count_reads,
    "omit_aliases": lambda patch: patch.setattr(importing, "weights_of", lambda _: []),
    "omit_extra_state": lambda patch: patch.setattr(importing, "extra_state_keys", lambda _: []),
    "attend_across_samples": _attend_across_samples,
    "mean_of_means": _mean_of_means,
    "forget_optimizer": lambda patch: patch.setattr(state.OptimizerState, "load", lambda *_: None),
    "keep_partial_gradients": lambda patch: patch.setattr(lora, "_sum_gradients", lambda *_: None),
}


def _held(learner):
    """Count the bytes of the weights, of their gradients and of the optimizer's own tensors."""

    def storages(tensors):
        return {(held := t.untyped_storage()).data_ptr(): held.nbytes() for t in tensors}

    weights = storages(p for chunk in learner.chunks for p in chunk.parameters())
    buffers = (b for r in learner._replicas for b in (*r.buffers, *r.expert_parallel_buffers))
    states = [part.optimizer.state for part in learner._state._parts]
    own = storages(t for s in states for p in s for t in (p, *s[p].values()) if t.dim())
    parts = {
        "weights": sum(weights.values()),
        "gradients": sum(storages(buffer.grad_data for buffer in buffers).values()),
        "optimizer": sum(size for place, size in own.items() if place not in weights),
    }
    return {"held": parts}


def _record(trainer, workspace):
    """Keep the first hidden states of the last stage, and each stage's copy of a tied embedding."""
    seen = {"bytes_read": sum(_READS)}
    chunks = getattr(trainer.learner, "chunks", [])
    if chunks and chunks[-1].post_process:

        def keep(_module, _inputs, output):
            seen.setdefault("hidden", output.detach().clone())

        chunks[-1].decoder.register_forward_hook(keep)
    trainer.run()
    for chunk in chunks:
        if chunk.share_embeddings_and_output_weights and (chunk.pre_process or chunk.post_process):
            seen["tied"] = chunk.shared_embedding_or_output_weight().detach().clone()
    seen["grouped_products"] = len(_GROUPED)
    seen |= _held(trainer.learner) if chunks else {}
    torch.save(seen, workspace / f"seen{dist.get_rank()}.pt")


def _reset():
    _READS.clear()
    _GROUPED.clear()
    destroy_moe_metrics_tracker()
    parallel_state.destroy_model_parallel()


if __name__ == "__main__":
    run_cases(Path(sys.argv[1]), FAULTS, _record, _reset)
