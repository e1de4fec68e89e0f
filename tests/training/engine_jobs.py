"""`many_jobs`, for ranks that have Transformer Engine, with faults particular to its layers."""

import sys
from functools import partial
from pathlib import Path

import many_jobs
import torch.distributed as dist
from case_loop import run_cases

from megaferry.bridge.model import layers
from megaferry.training.backends.megatron import building, microbatches


def _change_packs(change, patch):
    sound = microbatches.PackedSeqParams
    patch.setattr(microbatches, "PackedSeqParams", lambda **given: sound(**given | change(given)))


def _whole_sequences(given):
    bounds, length = given["cu_seqlens_q"], given["tokens_per_sample"]
    bounds = bounds[bounds % length == 0]
    return {"cu_seqlens_q": bounds, "cu_seqlens_kv": bounds} | dict.fromkeys(
        ("max_seqlen_q", "max_seqlen_kv"), length
    )


FAULTS = many_jobs.FAULTS | {
    "second_rank_lacks_engine": lambda patch: patch.setattr(
        building, "engine_problem", lambda: "it does not import" if dist.get_rank() else None
    ),
    "join_samples": partial(_change_packs, _whole_sequences),
    "pool_balancing": partial(_change_packs, lambda _: {"tokens_per_sample": None}),
    "share_epsilon": lambda patch: patch.setattr(
        layers, "with_latent_epsilon", lambda kind, _: kind
    ),
}

if __name__ == "__main__":
    run_cases(Path(sys.argv[1]), FAULTS, many_jobs._record, many_jobs._reset)
