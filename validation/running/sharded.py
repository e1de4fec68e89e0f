"""One rank of the `parallel` gate: load this rank's slices, and run the reference's probe."""

# Megatron-Core and transformers are not fully typed.
# pyright: reportUnknownMemberType=false, reportUnknownVariableType=false
# pyright: reportUnknownArgumentType=false

import pickle
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import torch
from megatron.core import parallel_state
from megatron.core.pipeline_parallel import get_forward_backward_func
from torch import Tensor

from ...bridge.layouts import Layout, expert_tp
from ...bridge.model.attention import own_positions
from ...bridge.model.build import build_chunks, device, start_parallel_state, transformer_config
from ...training.process import as_rank
from ..subject import Subject
from .candidate import fillable
from .routing import Routing
from .trace import OUTPUT, Expectation, largest_difference


class _Job(NamedTuple):
    subject: Subject
    layout: Layout
    expected: Expectation


def write_job(workspace: Path, subject: Subject, layout: Layout, expected: Expectation) -> None:
    """Hand the ranks their work, in a folder that only this user can write to."""
    (workspace / "job.pickle").write_bytes(pickle.dumps((subject, layout, expected)))


def read_differences(workspace: Path) -> dict[int, float]:
    """Return the largest difference that each rank of the last stage found."""
    return {int(path.stem): float(path.read_text()) for path in sorted(workspace.glob("*.diff"))}


@torch.no_grad()
def _compare(job: _Job, workspace: Path, rank: int) -> None:
    layout, expected, model = job.layout, job.expected, job.subject.model
    start_parallel_state(
        tensor_model_parallel_size=layout.tp,
        pipeline_model_parallel_size=layout.pp,
        context_parallel_size=layout.cp,
        expert_model_parallel_size=layout.ep,
        expert_tensor_parallel_size=expert_tp(model, layout),
    )
    (chunk,) = build_chunks(model, transformer_config(model, torch.float32), parallel_output=False)
    slices, fill = fillable(job.subject, [chunk])
    fill(slices)
    (probe,), wanted = expected.probes, expected.trace.streams[OUTPUT]
    own = own_positions(len(probe.ids), layout.cp, parallel_state.get_context_parallel_rank())
    wanted = wanted[:, own]

    def report(logits: Tensor, **_: object) -> None:
        difference = largest_difference(logits[..., : wanted.shape[-1]].cpu(), wanted)
        (workspace / f"{rank}.diff").write_text(repr(float(difference)))

    def forward(_batches: Iterator[None], stage: Any) -> tuple[Tensor, Any]:
        ids, positions = probe.ids[None, own].to(device()), probe.positions[None, own].to(device())
        return stage(ids, positions, attention_mask=None), report

    with Routing().following(chunk.eval(), expected):
        get_forward_backward_func()(
            forward_step_func=forward,
            data_iterator=iter([None]),
            model=[chunk],
            num_microbatches=1,
            seq_length=len(probe.ids),
            micro_batch_size=1,
            forward_only=True,
            collect_non_loss_data=True,
        )


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    with as_rank(folder) as own_rank:
        _compare(_Job(*pickle.loads((folder / "job.pickle").read_bytes())), folder, own_rank)
