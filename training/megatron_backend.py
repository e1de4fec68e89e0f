"""Training steps and checkpoints through Megatron-Core's own DDP, optimizer and schedule."""

# Megatron-Core is untyped.
# pyright: reportUnknownMemberType=false, reportUnknownVariableType=false
# pyright: reportUnknownArgumentType=false

import shutil
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from megatron.core import dist_checkpointing, parallel_state
from megatron.core.distributed import (
    DistributedDataParallel,
    DistributedDataParallelConfig,
    finalize_model_grads,
)
from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer
from megatron.core.pipeline_parallel import get_forward_backward_func
from megatron.core.transformer.module import Float16Module
from torch import Tensor

from ..bridge import record, run_config
from ..bridge.checkpoint import open_checkpoint
from ..bridge.exporting import find_target
from ..bridge.importing import TRACKER
from ..bridge.model.build import build_chunks, device, start_parallel_state, transformer_config
from ..bridge.model.loading import Loader, sharded_metadata
from ..bridge.staging import write_file
from ..bridge.tensors import PRECISIONS, Array
from .job import Job


class MegatronBackend:
    """One rank's part of a model, and its optimizer."""

    def __init__(self, job: Job) -> None:
        self._job, layout, train = job, job.layout, job.profile.train
        start_parallel_state(
            train.seed,
            tensor_model_parallel_size=layout.tp,
            pipeline_model_parallel_size=layout.pp,
            expert_model_parallel_size=layout.ep,
        )
        self._start = open_checkpoint(job.checkpoint)
        target = find_target(self._start, None, job.profile.convert)
        self._model, dtype = target.config.architecture, getattr(torch, PRECISIONS[train.precision])
        overrides = {"finalize_model_grads_func": finalize_model_grads, **job.profile.megatron}
        config = transformer_config(self._model, dtype, overrides)
        self._chunks = build_chunks(self._model, config)
        wrapped = [Float16Module(config, chunk) if config.bf16 else chunk for chunk in self._chunks]
        loader = Loader(self._start, target.config.plan())
        loader.fill(loader.slices(wrapped))
        ddp = DistributedDataParallelConfig(grad_reduce_in_fp32=True)
        self._replicas: list[Any] = [DistributedDataParallel(config, ddp, m) for m in wrapped]
        self._optimizer: Any = get_megatron_optimizer(
            OptimizerConfig(
                lr=train.lr,
                weight_decay=train.weight_decay,
                clip_grad=train.clip_grad,
                bf16=config.bf16,
                params_dtype=dtype,
            ),
            self._replicas,
        )
        for group in self._optimizer.param_groups:
            group["fused"] = True

    def step(self, batch: Array) -> tuple[float, dict[str, float]]:
        """Train on a global batch. Return its mean loss, and other metrics."""
        job = self._job
        own = torch.from_numpy(batch).chunk(job.layout.dp)[parallel_state.get_data_parallel_rank()]
        micro_batches = own.to(device()).split(job.micro_batch)
        for replica in self._replicas:
            replica.zero_grad_buffer()
        self._optimizer.zero_grad()
        reports = get_forward_backward_func()(
            forward_step_func=_forward,
            data_iterator=[iter(micro_batches) for _ in self._replicas],
            model=self._replicas,
            num_microbatches=len(micro_batches),
            seq_length=job.profile.train.seq_len,
            micro_batch_size=job.micro_batch,
            forward_only=False,
        )
        _, grad_norm, _ = self._optimizer.step()
        total = sum(
            (r["total"] for r in reports), torch.zeros(2, dtype=torch.float64, device=device())
        )
        dist.all_reduce(total)
        return float(total[0] / total[1]), {"grad_norm": float(grad_norm or 0)}

    def save(self, step: int) -> None:
        """Save an iteration, which appears under its name only when it is complete."""
        final = self._job.output / f"iter_{step:07d}"
        unfinished = final.with_name(f".{final.name}.partial")
        if dist.get_rank() == 0:
            shutil.rmtree(unfinished, ignore_errors=True)
            unfinished.mkdir(parents=True)
        dist.barrier()
        state = {
            f"model{index}": chunk.sharded_state_dict(metadata=sharded_metadata())
            for index, chunk in enumerate(self._chunks)
        }
        dist_checkpointing.save(
            state | {"checkpoint_version": 3.0, "iteration": step}, str(unfinished)
        )
        if dist.get_rank() == 0:
            self._describe(unfinished)
            unfinished.rename(final)
            write_file(self._job.output / TRACKER, str(step).encode())

    def _describe(self, folder: Path) -> None:
        dtype = PRECISIONS[self._job.profile.train.precision]
        write_file(folder / run_config.FILE, run_config.write(self._model, dtype))
        if origin := self._start.record:
            shutil.copytree(self._start.folder / record.FOLDER, folder / record.FOLDER)
            write_file(folder / record.RECORD, replace(origin, trained=True).to_bytes())


def _forward(micro_batches: Iterator[Tensor], model: Any) -> tuple[Tensor, Any]:
    samples = next(micro_batches)
    inputs, labels = samples[:, :-1], samples[:, 1:].contiguous()
    positions = torch.arange(inputs.shape[1], device=inputs.device).expand_as(inputs)
    # A mask would replace the causal one.
    return model(inputs, positions, attention_mask=None, labels=labels), _loss


def _loss(losses: Tensor) -> tuple[Tensor, Tensor, dict[str, Tensor]]:
    total, count = losses.float().sum(), torch.tensor(losses.numel(), device=losses.device)
    return total, count, {"total": torch.stack([total.detach().double(), count.double()])}
