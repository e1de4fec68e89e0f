"""One rank of the `parallel` gate: load this rank's slices, and run the reference's probe."""

# Megatron-Core and transformers are not fully typed.
# pyright: reportUnknownMemberType=false, reportUnknownVariableType=false
# pyright: reportUnknownArgumentType=false

import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import torch
from megatron.core import parallel_state
from megatron.core.pipeline_parallel import get_forward_backward_func
from torch import Tensor

from ...bridge.hf import hub
from ...bridge.hf.source import open_source
from ...bridge.megatron.checkpoint import open_checkpoint
from ...bridge.megatron.layouts import Layout, expert_tp
from ...bridge.model.attention import own_positions
from ...bridge.model.build import build_chunks, start_parallel_state
from ...common.device import device
from ...profiles.settings import Profile
from ...training.launch.process import as_rank
from ..subject import Subject
from .megatron_model import config_for, fillable, images_of
from .routing import Routing
from .trace import OUTPUT, Expectation, largest_difference

_JOB = "job.pt"


class _Job(NamedTuple):
    source: Path
    checkpoint: Path
    profile: Profile
    layout: Layout
    expected: Expectation


def write_job(workspace: Path, subject: Subject, layout: Layout, expected: Expectation) -> None:
    """Hand the ranks their work, in a folder that only this user can write to."""
    sides = (subject.source.location.folder, subject.checkpoint.folder)
    torch.save((*sides, subject.profile, layout, expected), workspace / _JOB)


def read_differences(workspace: Path) -> dict[int, float]:
    """Return the largest difference that each rank of the last stage found."""
    return {int(path.stem): float(path.read_text()) for path in sorted(workspace.glob("*.diff"))}


@torch.no_grad()
def _compare(job: _Job, workspace: Path, rank: int) -> None:
    source = open_source(hub.locate(job.source), job.profile.convert)
    subject = Subject(source, open_checkpoint(job.checkpoint), job.profile, "")
    layout, expected, model = job.layout, job.expected, subject.model
    start_parallel_state(
        tensor_model_parallel_size=layout.tp,
        pipeline_model_parallel_size=layout.pp,
        context_parallel_size=layout.cp,
        expert_model_parallel_size=layout.ep,
        expert_tensor_parallel_size=expert_tp(model, layout),
    )
    config = config_for(subject, torch.float32)
    # Transformer Engine's attention has no context parallelism in fp32.
    (probe,), trace = expected.probes, expected.trace
    vision = subject.vision if probe.images else None
    (chunk,) = build_chunks(
        model, config, fused_attention=layout.cp > 1, vision=vision, parallel_output=False
    )
    slices, fill = fillable(subject, [chunk])
    fill(slices)

    own = own_positions(len(probe.ids), layout.cp, parallel_state.get_context_parallel_rank())
    routed = own.chunk(layout.tp)[chunk.tp_group.rank()] if config.sequence_parallel else own
    trace.routes = {layer: routes[:, routed] for layer, routes in trace.routes.items()}
    trace.keys = {layer: keys[:, own] for layer, keys in trace.keys.items()}
    wanted = trace.streams[OUTPUT][:, own]

    def report(logits: Tensor, **_: object) -> None:
        difference = largest_difference(logits[..., : wanted.shape[-1]].cpu(), wanted)
        (workspace / f"{rank}.diff").write_text(repr(float(difference)))

    def forward(_batches: Iterator[None], stage: Any) -> tuple[Tensor, Any]:
        ids, positions = (values[None, own].to(device()) for values in (probe.ids, probe.positions))
        return stage(ids, positions, attention_mask=None, **images_of(probe)), report

    with Routing().following(chunk.eval(), model, expected):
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
        _compare(_Job(*torch.load(folder / _JOB, weights_only=False)), folder, own_rank)
