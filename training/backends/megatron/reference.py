"""The model that sees each batch first: the one that training began with, or a teacher."""

# Megatron-Core is untyped.
# pyright: reportUnknownMemberType=false, reportUnknownVariableType=false
# pyright: reportUnknownArgumentType=false, reportUnknownLambdaType=false
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from megatron.core.pipeline_parallel import get_forward_backward_func
from megatron.core.transformer.module import Float16Module
from torch import Tensor

from ....bridge.architecture import Architecture
from ....bridge.plan import Plan
from ....bridge.tensors import TensorStore
from ....bridge.vision.config import Vision
from ...data.batches import Batch
from ...data.images.loader import Loader
from ...job import Job
from ...objectives.distillation import Teacher, distilled
from ...planning.checks import for_teacher
from ...planning.teacher import open_teacher
from ..learner import FirstValues
from .building import Built, build_model
from .heads import group_of, head_of, hidden_of, losses_of
from .microbatches import MicroBatch, micro_batches
from .shards import fill, shards_of


def run_pipeline(
    models: Sequence[Any], parts: Sequence[MicroBatch], job: Job, forward: Callable[..., Any]
) -> None:
    """Pass micro-batches through Megatron's schedule, and back unless gradients are off."""
    sequences, length = parts[0].labels.shape
    get_forward_backward_func()(
        forward_step_func=forward,
        data_iterator=[iter(parts) for _ in models],
        model=[*models],
        num_microbatches=len(parts),
        seq_length=length * job.layout.cp,
        micro_batch_size=sequences,
        forward_only=not torch.is_grad_enabled(),
    )


class Reference:
    """Gives the losses of a frozen model, or of the trained one with its adapters' first values."""

    def __init__(self, job: Job, built: Built, first: FirstValues | None = None) -> None:
        self._job, self._built, self._first = job, built, first or FirstValues()
        config = built.config
        self._models: list[Any] = [
            Float16Module(config, c) if config.bf16 else c for c in built.chunks
        ]

    @torch.no_grad()
    def add_to(self, parts: list[MicroBatch], batch: Batch, loader: Loader | None) -> None:
        """Run this rank's share of a batch, and give the last stage's micro-batches the result."""
        built, outputs = self._built, list[Tensor]()
        own = micro_batches(batch, built.micro_batch, end_to_end=built.end_to_end, loader=loader)

        def keep(output: Tensor) -> tuple[Tensor, dict[str, Tensor]]:
            outputs.append(output.flatten(end_dim=1))
            return output.new_zeros(()), {}

        def forward(each: Iterator[MicroBatch], model: Any) -> tuple[Tensor, Any]:
            return model(**(part := next(each)).arguments, output_processor=self._head(part)), keep

        was_training = built.chunks[0].training
        for model in self._models:
            model.eval()
        with self._first.restored():
            run_pipeline(self._models, own, self._job, forward)
        for model in self._models:
            model.train(was_training)
        if outputs:
            sizes = [part.labels.numel() for part in parts]
            for part, output in zip(parts, torch.cat(outputs).split(sizes), strict=True):
                self._give(part, output)

    def _head(self, part: MicroBatch) -> Callable[..., Tensor]:
        compiled = self._job.profile.train.compile
        return partial(losses_of, self._built.model, part.targets, summed=False, compiled=compiled)

    def _give(self, part: MicroBatch, output: Tensor) -> None:
        part.fields["reference"] = output.view_as(part.labels)


def frozen(
    model: Architecture, job: Job, plan: Plan, weights: TensorStore, vision: Vision | None = None
) -> Built:
    """Build a model that is not trained, with these weights."""
    built = build_model(model, job, vision)
    fill(shards_of(built.chunks, plan), weights)
    for chunk in built.chunks:
        chunk.requires_grad_(False)
    return built


class Teaching(Reference):
    """Gives a teacher's last hidden states, from which the student's head gets its losses."""

    def __init__(self, job: Job, student: Architecture) -> None:
        assert job.teacher
        config, plan, weights = open_teacher(job.teacher, job.profile)
        self._student, self._teacher = student, config.architecture
        # With the student's rows, so that each tensor-parallel rank has the same tokens of both.
        model = replace(self._teacher, vocab_size=student.vocab_size)
        own = job.model_copy(update={"profile": for_teacher(job.profile)})
        super().__init__(job, frozen(model, own, plan, weights))

    def _head(self, part: MicroBatch) -> Callable[..., Tensor]:
        return hidden_of

    def _give(self, part: MicroBatch, output: Tensor) -> None:
        last = self._built.chunks[-1]
        is_tied = last.share_embeddings_and_output_weights
        tied = last.shared_embedding_or_output_weight() if is_tied else None
        head = head_of(self._teacher, last.output_layer, tied)
        teacher = Teacher(output, head, self._job.profile.distill.temperature)
        part.arguments["output_processor"] = partial(self._losses, teacher, part.labels)

    def _losses(self, teacher: Teacher, counted: Tensor, **given: Any) -> Tensor:
        layer, hidden = given["output_layer"], hidden_of(**given).flatten(end_dim=1)
        head = head_of(self._student, layer, given["output_weight"])
        return torch.stack(distilled(hidden, head, teacher, counted, group_of(layer)))
