"""Training steps through Megatron-Core's own DDP, optimizer and schedules."""

# Megatron-Core is untyped.
# pyright: reportUnknownMemberType=false, reportUnknownVariableType=false
# pyright: reportUnknownArgumentType=false, reportPrivateUsage=false

from collections.abc import Generator, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from megatron.core import parallel_state, tensor_parallel
from megatron.core.distributed import DistributedDataParallel, finalize_model_grads
from megatron.core.optimizer import get_megatron_optimizer
from megatron.core.pipeline_parallel import get_forward_backward_func
from megatron.core.transformer.module import Float16Module
from megatron.core.transformer.moe.moe_logging import get_moe_metrics_tracker
from torch import Tensor

from ....bridge.convert.exporting import find_target
from ....bridge.convert.importing import CHUNK_BYTES
from ....bridge.megatron import run_config
from ....bridge.megatron.checkpoint import open_checkpoint
from ....bridge.megatron.layouts import expert_tp
from ....bridge.model.build import device, start_parallel_state
from ....bridge.tensors import TensorStore
from ....common.atomic import writing
from ...data.batches import Batch
from ...job import Job
from ...planning.costs import flops_per_token
from .. import adapters, checkpoints
from ..checkpoints import Progress
from . import configs
from .building import build_model
from .lora import Adapter, add_adapters
from .microbatches import MicroBatch, micro_batches
from .saving import Saver
from .shards import Slice, fill, parts_to_write, shards_of
from .state import OptimizerState, saved_state, start_added_tokens


class MegatronBackend:
    """One rank's part of a model and of its optimizer, as they are after `steps_done` steps."""

    def __init__(self, job: Job, steps_done: int) -> None:
        self._job, layout, profile = job, job.layout, job.profile
        self._start = open_checkpoint(job.checkpoint)
        hf_config = find_target(self._start, None, profile.convert).config
        start_parallel_state(
            tensor_model_parallel_size=layout.tp,
            pipeline_model_parallel_size=layout.pp,
            virtual_pipeline_model_parallel_size=profile.parallel.vp
            if profile.parallel.vp > 1
            else None,
            context_parallel_size=layout.cp,
            expert_model_parallel_size=layout.ep,
            expert_tensor_parallel_size=expert_tp(hf_config.architecture, layout),
        )
        self._plan = hf_config.plan()
        self._model = replace(hf_config.architecture, vocab_size=job.vocabulary)
        self._saved_plan = replace(hf_config, model=self._model).plan()
        self.flops_per_token = flops_per_token(self._model, profile)

        self._built = build_model(self._model, job)
        config, self.chunks = self._built.config, self._built.chunks
        wrapped = [Float16Module(config, chunk) if config.bf16 else chunk for chunk in self.chunks]
        self._adapters: list[Adapter] = []
        resumed = open_checkpoint(job.output, steps_done) if steps_done else None
        saved = resumed and saved_state(resumed, self._saved_plan)
        self._load_weights(saved, hf_config.architecture.vocab_size)

        self._ddp = configs.ddp_config(profile, layout)
        self._replicas: list[Any] = [DistributedDataParallel(config, self._ddp, m) for m in wrapped]
        config.finalize_model_grads_func = finalize_model_grads
        if self._ddp.overlap_grad_reduce:
            holds = [replica.no_sync for replica in self._replicas]
            config.no_sync_func = holds if len(holds) > 1 else holds[0]
        self._optimizer: Any = get_megatron_optimizer(
            configs.optimizer_config(profile.train, self._ddp), self._replicas
        )
        for group in self._optimizer.param_groups:
            # torch's AdamW reads it here, and is then several times faster.
            group["fused"] = True
        self._schedule = configs.scheduler(self._optimizer, profile.train)
        self._state = OptimizerState(self._optimizer)
        if saved:
            self._state.load(shards_of(self.chunks, self._saved_plan), saved, steps_done)
        self._saver = Saver(self._model, background=profile.train.background_save)

    def _load_weights(self, saved: TensorStore | None, known_tokens: int) -> None:
        job, train = self._job, self._job.profile.train
        if saved and not train.adapts:
            fill(shards_of(self.chunks, self._saved_plan), saved)
            return
        fill(shards_of(self.chunks, self._plan), self._start.weights(self._plan))
        for chunk in self.chunks if job.added_tokens else ():
            start_added_tokens(chunk, job.added_tokens, known_tokens)
        if train.adapts:
            lora, dora = job.profile.lora, train.recipe == "dora"
            chosen = adapters.adapted_modules(self._plan, lora.targets)
            for chunk in self.chunks:
                self._adapters += add_adapters(chunk, chosen, lora, dora=dora, seed=train.seed)
        if saved:
            fill(shards_of([chunk.adapters for chunk in self.chunks], self._plan), saved)

    def step(self, batch: Batch, step: int) -> tuple[float, dict[str, float]]:
        """Train on a global batch. Return its mean loss, and other metrics."""
        self._seed(step)
        self._schedule.step(step - self._schedule.num_steps)
        for replica in self._replicas:
            replica.zero_grad_buffer()
        self._optimizer.zero_grad()
        total, balancing = self._run(batch, learning=True)
        _, grad_norm, _ = self._optimizer.step()
        metrics = {"lr": self._schedule.get_lr({}), "grad_norm": self._norm(grad_norm)}
        return total / batch.learned, metrics | ({"balancing_loss": balancing} if balancing else {})

    @torch.no_grad()
    def evaluate(self, batches: Iterable[Batch]) -> float:
        """Return the mean loss over all the tokens of these batches."""
        total = count = 0
        with self._at_rest():
            for batch in batches:
                total, count = total + self._run(batch, learning=False)[0], count + batch.learned
        return total / count

    def save(self, progress: Progress) -> None:
        """Save an iteration, which appears under its name only when it is complete."""
        job, profile = self._job, self._job.profile
        self._saver.finish(wait=True)
        if dist.get_rank() == 0:
            with writing(job.output):
                checkpoints.begin(job, progress.step)
        dist.barrier()
        files = {run_config.FILE: run_config.write(self._model, profile.train.dtype)}
        if profile.train.adapts:
            origin = self._start.record
            base = origin.source if origin and not origin.trained else None
            files[adapters.CONFIG] = adapters.peft_config(self._plan, profile, base)
        with self._at_rest():
            self._saver.write(
                self._slices_to_write(),
                progress.step,
                checkpoints.unfinished(job, progress.step),
                partial(
                    checkpoints.publish, job, self._start, progress.model_copy(deep=True), files
                ),
            )

    def finish_saving(self, *, wait: bool = True) -> None:
        """Raise the error of a save in the background, after waiting for it or if it has ended."""
        self._saver.finish(wait=wait)

    def _slices_to_write(self) -> Iterator[Slice]:
        """Yield this rank's share of an iteration, merging one weight's adapters at a time."""
        weights = shards_of(self.chunks, self._saved_plan)
        adapted = {id(adapter.base): adapter for adapter in self._adapters}
        for shard, part in parts_to_write([*weights, *self._state.shards(weights)]):
            # Even for an empty part, because DoRA's merge is a collective of the tensor ranks.
            data = adapted[id(shard.data)].merged() if id(shard.data) in adapted else shard.data
            yield from replace(shard, data=data).slices(part, CHUNK_BYTES)

    def _seed(self, step: int) -> None:
        """Derive the random state from the step, so that a resumed run needs none to be stored."""
        stage = parallel_state.get_pipeline_model_parallel_rank()
        replica = parallel_state.get_data_parallel_rank(with_context_parallel=True)
        entropy = np.random.SeedSequence([self._job.profile.train.seed, step, stage, replica])
        tensor_parallel.model_parallel_cuda_manual_seed(int(entropy.generate_state(1)[0]) >> 1)

    def _norm(self, reported: Any) -> float:
        # Without clipping, the optimizer may not have computed it.
        clips = self._job.profile.train.clip_grad
        return float(reported if clips else self._optimizer.get_grad_norm())

    def _run(self, batch: Batch, *, learning: bool) -> tuple[float, float]:
        """Pass a global batch through the model. Return its summed loss, and the balancing loss."""
        layout = self._job.layout
        parts = micro_batches(batch, self._built.micro_batch, end_to_end=self._built.end_to_end)
        sequences, length = parts[0].counted.shape
        # Megatron takes the mean over micro-batches and replicas. This makes it one over tokens.
        weight = len(parts) * layout.dp / max(1, batch.learned)
        reports = get_forward_backward_func()(
            forward_step_func=partial(_forward, weight),
            data_iterator=[iter(parts) for _ in self._replicas],
            model=self._replicas,
            num_microbatches=len(parts),
            seq_length=length * layout.cp,
            micro_batch_size=sequences,
            forward_only=not learning,
        )
        sums, tracker = (
            torch.zeros(2, dtype=torch.float64, device=device()),
            get_moe_metrics_tracker(),
        )
        sums[0] = sum(report["total"] for report in reports) / layout.tp
        sums[1] = sum(e.values.sum() for name, e in tracker.metrics.items() if "balancing" in name)
        tracker.clear()
        dist.all_reduce(sums)
        sparse = sum(map(self._model.has_experts, range(self._model.num_layers)))
        return float(sums[0]), float(sums[1]) / (len(parts) * layout.dp * max(1, sparse))

    @contextmanager
    def _at_rest(self) -> Generator[None]:
        """Turn dropout off, and finish gathering the weights that the last step changed."""
        for replica in self._replicas:
            replica.eval()
            if self._ddp.overlap_param_gather:
                replica.disable_forward_pre_hook()
        yield
        for replica in self._replicas:
            replica.train()
            if self._ddp.overlap_param_gather:
                replica.enable_forward_pre_hook()


def _forward(weight: float, parts: Iterator[MicroBatch], model: Any) -> tuple[Tensor, Any]:
    part = next(parts)

    def loss(losses: Tensor) -> tuple[Tensor, dict[str, Tensor]]:
        counted = torch.where(part.counted, losses.float(), 0)
        return counted.sum() * weight, {"total": counted.detach().double().sum()}

    return model(**part.arguments), loss
