"""Training steps through Megatron-Core's own DDP, optimizer and schedules."""

# Megatron-Core is untyped.
# pyright: reportUnknownMemberType=false, reportUnknownVariableType=false
# pyright: reportUnknownArgumentType=false, reportPrivateUsage=false

from collections.abc import Generator, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any, override

import numpy as np
import torch.distributed as dist
from megatron.core import parallel_state, tensor_parallel
from megatron.core.distributed import DistributedDataParallel, finalize_model_grads
from megatron.core.optimizer import get_megatron_optimizer
from megatron.core.transformer.module import Float16Module
from megatron.core.transformer.moe.moe_logging import get_moe_metrics_tracker
from torch import Tensor

from ....bridge.convert.exporting import find_target
from ....bridge.convert.importing import CHUNK_BYTES
from ....bridge.megatron import record, run_config
from ....bridge.megatron.checkpoint import open_checkpoint
from ....bridge.megatron.layouts import expert_tp
from ....bridge.model.build import start_parallel_state
from ....bridge.tensors import TensorStore
from ....bridge.vision.config import Vision
from ...data.batches import Batch
from ...data.images.loader import Loader
from ...job import Job
from ...objectives.base import BALANCING, Objective, TokenLosses, Totals
from ...planning.checks import trained_model
from ...planning.costs import costs_of
from .. import adapters, checkpoints
from ..checkpoints import Progress
from ..freezing import frozen_sources
from ..learner import FirstValues, Learner
from ..merging import Base
from . import configs
from .building import build_model
from .compiling import compile_layers
from .expert_lora import ExpertAdapter
from .freezing import freeze, unchanged
from .heads import losses_of
from .lora import Adapter, add_adapters
from .microbatches import MicroBatch, micro_batches, own_rows
from .prediction import PREDICTION, first_weights
from .recomputing import recompute_selectively
from .reference import Reference, Teaching, frozen, run_pipeline
from .saving import Saver, publish
from .shards import Shard, Slice, fill, parts_to_write, shards_of
from .state import OptimizerState, saved_state, start_added_tokens
from .token_lora import TokenAdapter, adapt_tokens


class MegatronLearner(Learner):
    """A rank's chunks of a model, as they are after `steps_done` steps."""

    def __init__(self, job: Job, objective: Objective[Any], steps_done: int) -> None:
        super().__init__(job, objective)
        layout, profile = job.layout, job.profile
        self._start = open_checkpoint(job.checkpoint)
        target = find_target(self._start, None, profile.convert)
        hf_config, sees = target.config, job.data.has_images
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
        self._plan = hf_config.plan(loaded=True)
        self._model = replace(trained_model(hf_config, profile), vocab_size=job.vocabulary)
        grown = replace(hf_config, model=self._model)
        self._saved_plan = (
            grown.plan_with_prediction(dict.fromkeys(target.names))
            if job.prediction_depths
            else grown.plan()
        )
        self.costs = costs_of(self._model, profile.train)

        self._built = build_model(self._model, job, hf_config.vision if sees else None)
        self._images = Loader(job.assets) if sees else None
        config, self.chunks = self._built.config, self._built.chunks
        wrapped = [Float16Module(config, chunk) if config.bf16 else chunk for chunk in self.chunks]
        self._adapters: list[Adapter | ExpertAdapter | TokenAdapter] = []
        self._first: FirstValues | None = None
        resumed = open_checkpoint(job.output, steps_done) if steps_done else None
        saved = resumed and saved_state(resumed, self._saved_plan)
        self._known_tokens = hf_config.architecture.vocab_size
        self._load_weights(saved)
        self._partly_frozen: list[Shard] = []
        learns = job.data.trains_on_images
        if (profile.train.freeze or sees != learns) and not profile.train.adapts:
            chosen = frozen_sources(grown, target.names, profile.train, has_images=learns)
            self._partly_frozen = freeze(self.chunks, *chosen)
        self._reference = self._reference_model(hf_config.vision if sees else None)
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
            group["weight_decay"] = profile.train.weight_decay * group.get("wd_mult", 1.0)
        self._state = OptimizerState(self._optimizer)
        if saved:
            self._state.load(shards_of(self.chunks, self._saved_plan), saved, steps_done)
        self._saver = Saver(self._model, hf_config.prefix, background=profile.train.background_save)
        if configs.recomputes_by_itself(profile, engine=config.transformer_impl != "local"):
            for chunk in self.chunks:
                recompute_selectively(chunk)
        if profile.train.compile:
            compile_layers(self.chunks)

    def _load_weights(self, saved: TensorStore | None) -> None:
        job, train = self.job, self.job.profile.train
        if saved and not train.adapts:
            fill(shards_of(self.chunks, self._saved_plan), saved)
            return
        further = self._saved_plan.predicting
        own = shards_of(self.chunks, replace(self._plan, weights=self._saved_plan.weights))
        fill([s for s in own if s.key not in further.megatron], self._start.weights(self._plan))
        if job.prediction_depths:
            first = first_weights(self._saved_plan, self._start.carried)
            fill([shard for shard in own if shard.key in further.megatron], first)
        for chunk in self.chunks if job.added_tokens else ():
            start_added_tokens(chunk, job.added_tokens, self._known_tokens)
        if train.adapts:
            self._add_adapters(saved)

    def _add_adapters(self, saved: TensorStore | None) -> None:
        train, lora = self.job.profile.train, self.job.profile.lora
        chosen, dora = (
            adapters.adapted_modules(self._plan, self.job.profile),
            train.recipe == "dora",
        )
        for chunk in self.chunks:
            self._adapters += add_adapters(
                chunk, self._model, chosen, lora, dora=dora, seed=train.seed
            )
            if tokens := self.job.added_tokens:
                added = adapt_tokens(chunk, adapters.token_tables(self._plan), tokens)
                chunk.adapters.extend(added)
                self._adapters += added
        if lora.init:
            fill(self._adapter_shards(), adapters.first_values(lora.init))
        if self.objective.reference == "start":
            self._first = FirstValues(shard.data for shard in self._adapter_shards())
        if saved:
            fill(self._adapter_shards(), saved)

    def _adapter_shards(self) -> list[Shard]:
        return shards_of([chunk.adapters for chunk in self.chunks], self._plan)

    def _reference_model(self, vision: Vision | None) -> Reference | None:
        job, kind = self.job, self.objective.reference
        if kind != "start":
            return kind and Teaching(job, self._model)
        if job.profile.train.adapts:
            return Reference(job, self._built, self._first)
        built = frozen(self._model, job, self._plan, self._start.weights(self._plan), vision)
        for chunk in built.chunks if job.added_tokens else ():
            start_added_tokens(chunk, job.added_tokens, self._known_tokens)
        return Reference(job, built)

    @override
    def _backward(self, batch: Batch, step: int) -> Totals:
        self._seed(step)
        for replica in self._replicas:
            replica.zero_grad_buffer()
        self._optimizer.zero_grad()
        self._score(batch, totals := Totals(self.objective))
        for adapter in self._adapters:
            if isinstance(adapter, TokenAdapter):
                adapter.finish_gradient()
        return totals.over_ranks()

    @override
    def _fetch(self, batch: Batch) -> None:
        if self._images and self.chunks[0].pre_process:
            self._images.start(((image.stored,),) for image in own_rows(batch).images)

    @override
    def _update(self, rate: float, step: int) -> dict[str, float]:
        for group in self._optimizer.param_groups:
            group["lr"] = rate
        _, norm, _ = self._optimizer.step()
        # Without clipping, the optimizer may not have computed it.
        norm = norm if self.job.profile.train.clip_grad else self._optimizer.get_grad_norm()
        return {"lr": rate, "grad_norm": float(norm)}

    @override
    def _write(self, progress: Progress) -> None:
        job, profile = self.job, self.job.profile
        files = {run_config.FILE: run_config.write(self._model, profile.train.dtype)}
        if profile.train.adapts:
            origin = self._start.record
            base = origin.source if origin and not origin.trained else str(job.checkpoint)
            chosen = adapters.adapted_modules(self._plan, profile)
            modules = [module for found in chosen.values() for module in found]
            names = {module.source: module.name for module in modules}
            transposed = any(m.moves[0][0].transposed and not m.experts for m in modules)
            entries = adapters.peft_config(
                names, profile, transposed=transposed, exact=bool(self._start.prefix)
            )
            entries |= adapters.token_config(
                adapters.token_tables(self._plan).values(), job.added_tokens
            )
            files[adapters.CONFIG] = adapters.config_file(entries, base)
        if profile.lora.save == "adapter":
            files[record.BASE] = Base.of(job).model_dump_json().encode()
        with self._at_rest():
            self._saver.write(
                self._slices_to_write(),
                progress.step,
                checkpoints.unfinished(job, progress.step),
                partial(publish, job, self._start, self._saved_plan, progress, files),
            )

    @override
    def finish_saving(self, *, wait: bool = True) -> None:
        self._saver.finish(wait=wait)

    def _slices_to_write(self) -> Iterator[Slice]:
        """Yield this rank's share of an iteration, merging one weight's adapters at a time."""
        tower = self._plan.tower_keys
        weights = shards_of(self.chunks, self._saved_plan)
        weights = [shard for shard in weights if shard.data.requires_grad or shard.key not in tower]
        if self.job.profile.lora.save == "adapter":
            weights = self._adapter_shards()
        elif dist.get_rank() == 0 and tower:
            # Not through the model, whose type may be narrower.
            kept = sorted(tower.keys() - {shard.key for shard in weights})
            yield from unchanged(self._start.weights(self._plan), kept)
        merges = {id(base): merge for each in self._adapters for base, merge in each.merges()}
        state = (*self._state.shards(weights), *self._state.blanks(self._partly_frozen))
        further = self._saved_plan.predicting.megatron
        weights = [replace(s, key=PREDICTION * (s.key in further) + s.key) for s in weights]
        for shard, part in parts_to_write([*weights, *state]):
            # Even for an empty part, because DoRA's merge is a collective of the tensor ranks.
            data = merges[id(shard.data)]() if id(shard.data) in merges else shard.data
            yield from replace(shard, data=data).slices(part, CHUNK_BYTES)

    def _seed(self, step: int) -> None:
        """Derive the random state from the step, so that a resumed run needs none to be stored."""
        stage = parallel_state.get_pipeline_model_parallel_rank()
        replica = parallel_state.get_data_parallel_rank(with_context_parallel=True)
        entropy = np.random.SeedSequence([self.job.profile.train.seed, step, stage, replica])
        tensor_parallel.model_parallel_cuda_manual_seed(int(entropy.generate_state(1)[0]) >> 1)

    @override
    def _score(self, batch: Batch, totals: Totals) -> None:
        """Pass a global batch through the pipeline, and back unless gradients are off."""
        layout, items = self.job.layout, self.objective.count(batch)
        assert items is not None
        size, end_to_end = self._built.micro_batch, self._built.end_to_end
        depths, whole = self.job.prediction_depths, self.objective.of_batch(batch)
        parts = micro_batches(
            batch, size, end_to_end=end_to_end, loader=self._images, depths=depths
        )
        for part in parts:
            part.fields.update(whole)
            part.arguments["output_processor"] = partial(
                losses_of,
                self._model,
                part.targets,
                summed=self.objective.sums_losses,
                compiled=self.job.profile.train.compile,
            )
        if self._reference:
            self._reference.add_to(parts, batch, self._images)
        # Megatron takes the mean over micro-batches and replicas. This makes it one over items.
        weight = len(parts) * layout.dp / max(1, items)
        run_pipeline(self._replicas, parts, self.job, partial(self._forward, totals, weight))
        tracker = get_moe_metrics_tracker()
        balancing = sum(
            e.values.sum() for name, e in tracker.metrics.items() if "balancing" in name
        )
        tracker.clear()
        sparse = sum(map(self._model.has_experts, range(self._model.num_layers)))
        sparse += depths * self._model.has_experts(self._model.num_layers - 1)
        totals.add_metric(BALANCING, balancing / (weight * max(1, sparse)))

    def _forward(
        self, totals: Totals, weight: float, parts: Iterator[MicroBatch], model: Any
    ) -> tuple[Tensor, Any]:
        (arguments, fields, _), layout = next(parts), self.job.layout
        fields["group"] = parallel_state.get_context_parallel_group()
        rows = self._built.micro_batch // self.job.profile.train.sequences_per_row

        def minimized(losses: Tensor) -> tuple[Tensor, dict[str, Tensor]]:
            output = TokenLosses(losses)
            if self.objective.reference == "teacher":
                output = TokenLosses(losses[0], divergences=losses[1])
            elif "ahead" in arguments:
                output = TokenLosses(losses[0], further=losses[1:])
            loss = self.objective.loss(output, fields, rows)
            totals.add(loss, copies=layout.tp * (layout.cp if self.objective.of_whole_rows else 1))
            return (loss.total + loss.penalty).float() * weight, {}

        return model(**arguments), minimized

    @override
    @contextmanager
    def _at_rest(self) -> Generator[None]:
        for replica in self._replicas:
            replica.eval()
            if self._ddp.overlap_param_gather:
                replica.disable_forward_pre_hook()
        yield
        for replica in self._replicas:
            replica.train()
            if self._ddp.overlap_param_gather:
                replica.enable_forward_pre_hook()
