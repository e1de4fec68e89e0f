"""Run a script, and turn what it did into facts. This is for a process of its own."""

# pyright: reportUnknownMemberType=false, reportUnknownVariableType=false
# pyright: reportUnknownArgumentType=false

import logging
import math
import os
import re
import shutil
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from threading import Thread
from types import SimpleNamespace
from typing import Any, cast

import psutil
import torch
from torch import Tensor, nn

from ...common.errors import outage
from ...common.text import size
from ...training.command import Command
from ...training.data.seeding import seed_all
from ...training.faults import TRAIL, ConfigFault, described, print_traceback
from ...training.plugins.scripts.overlay import scratch_copy, scratch_of
from ...training.plugins.scripts.stage import Stage
from ...validation.port_record import Line, OptimizerFacts, Recording
from ..gates.batches import same
from ..probing.losses import shown
from ..probing.probe import layers_of
from ..reading import line_of
from ..spec.schema import Spec
from ..untouched import refuse_writes
from . import updates
from .recorder import Enough, Pass, Recorder, Step, without_dropout
from .slicing import Slicer, names_in, nesting
from .tape import Taped
from .tracing import Trace, Underivable
from .variables import ways_to

_log = logging.getLogger(__name__)
_SAME = 5e-6
_BY_ENTRY_POINTS = "Port it by source_entrypoints.model and .dataset, which compares less."
_REMEDIES = {
    "No module named": "Install that package beside megaferry.",
    "CUDA": "Add the script's option for the CPU to the command, such as --device=cpu.",
    "NVIDIA": "Add the script's option for the CPU to the command, such as --device=cpu.",
    **dict.fromkeys(
        ("URLError", "onnect", "download", "HTTP"),
        "Run the script once where it can fetch its files, or give it local ones.",
    ),
}


def record(spec: Spec, folder: Path) -> Recording:
    """Record a few steps in a folder.

    Raises:
        ConfigFault: The script fails, does not train, or trains in a way that cannot be followed.
    """
    text, source = spec.source_entrypoints.command or "", spec.source_repo_path
    refuse_writes(source)
    root = scratch_copy(source, folder)
    stage, recorder = (
        Stage(root, Command.of(text)),
        Recorder(root, folder, max(2, spec.acceptance.steps)),
    )
    Thread(target=_bound_memory, args=[spec.acceptance.memory], daemon=True).start()
    TRAIL.debug("config: `%s`", text)
    try:
        with stage.surroundings(), without_dropout(recorder.note_dropout) as dropped:
            seed_all(0)
            _run(stage, recorder, text)
            return _Facts(recorder, spec, root, folder).recording(has_dropout=bool(dropped))
    except Underivable as reason:
        raise ConfigFault(f"`{text}` cannot be followed: {reason}", _BY_ENTRY_POINTS) from reason
    finally:
        shutil.rmtree(scratch_of(root), ignore_errors=True)


def _run(stage: Stage, recorder: Recorder, command: str) -> None:
    try:
        with suppress(Enough), recorder.watching():
            stage.run()
    except Underivable:
        raise
    except (Exception, SystemExit) as error:
        if not isinstance(error, SystemExit) or error.code:
            print_traceback()
            said = described(error).replace(f"{stage.file.parent}/", "")
            remedies = (remedy for word, remedy in _REMEDIES.items() if word in said)
            fallback = (
                known.remedy if (known := outage(error)) else "Fix the script or the command."
            )
            raise ConfigFault(f"`{command}` raised {said}", next(remedies, fallback)) from error
    recorder.close_step()
    if len(recorder.steps) < 2:
        did = "changed its weights only once" if recorder.steps else "never changed its weights"
        raise ConfigFault(f"`{command}` {did}", "Give a command that trains for two steps or more.")


def _bound_memory(given: int | None) -> None:
    most, process = given or psutil.virtual_memory().total // 2, psutil.Process()
    while process.memory_info().rss < most:
        time.sleep(0.05)
    _log.info(
        "It was stopped at %s. Give it a smaller model, or raise acceptance.memory.", size(most)
    )
    os._exit(137)


class _Facts:
    def __init__(self, recorder: Recorder, spec: Spec, root: Path, folder: Path) -> None:
        assert recorder.model
        self._recorder, self._model, self._steps = recorder, recorder.model, recorder.steps
        self._spec, self._root, self._folder = spec, root, folder
        self._passes = [each for step in self._steps for each in step.passes]

    def recording(self, *, has_dropout: bool) -> Recording:
        first, last = self._steps[0], self._passes[-1]
        if len({(len(step.passes), (*step.optimizers,)) for step in self._steps}) > 1:
            raise Underivable("its steps differ in their number of batches, or in their optimizer")
        if not first.frames:
            raise Underivable(
                "its weights change where no optimizer and no function of torch is seen"
            )
        slicer = Slicer(last.frames, self._model, self._root)
        trace, unwritten = self._trace(slicer)
        rate = None if first.optimizers else self._rate_by_hand(first)
        loop, skipped = slicer.lines(
            [*trace.fields.values(), rate or "0"], first.frames, by_hand=bool(rate)
        )
        average, decay = self._average()
        batches = self._complete_tape(trace, average)
        tapes = (Taped.read(self._folder, n + 1) for n in range(len(self._steps)))
        skips_unused = all(g.any() for taped in tapes for g in taped.gradients.values())
        learning = {name for step in self._steps for name in step.gradients}
        unused, modes = self._recorder.trainable - learning, self._recorder.modes
        learning |= unused if skips_unused else set[str]()
        groups = [[g for part in step.groups for g in part] for step in self._steps]
        varying = {
            k
            for other in groups
            for a, b in zip(groups[0], other, strict=True)
            for k in a
            if k != "params" and a[k] != b.get(k)
        }
        passes, everything = len(self._passes), [name for name, _ in self._model.named_parameters()]
        classes = dict.fromkeys(type(layer).__name__ for layer in layers_of(self._model))
        idle = {type(m).__name__ for m in self._model.modules() if self._recorder.calls[m] < passes}
        by_hand = OptimizerFacts(
            name="SGD",
            code="torch.optim.SGD",
            options="",
            groups=[
                (updates.patterns_of([n for n in everything if n in learning], everything), "")
            ],
        )
        return Recording(
            model=self._recorder.way,
            name=type(self._model).__name__,
            parameters=sum(weight.numel() for weight in self._model.parameters()),
            parameter_names=everything,
            blocks=[name for name in classes if name not in idle],
            call=self._line(last.frames[-1].file, last.frames[-1].line),
            update=self._line(first.frames[-1].file, first.frames[-1].line),
            loop={file: asdict(lines) for file, lines in loop.items()},
            unfollowed=[self._line(*place) for place in skipped],
            fields=dict(trace.fields),
            shapes={name: shown(tensor) for name, tensor in batches[0].items()},
            forward=[*trace.lines],
            unwritten=unwritten,
            carried=[*trace.carried],
            count=self._count(trace, batches) if trace.lines else None,
            has_dropout=has_dropout,
            modes={
                name: mode
                for name, mode in modes.items()
                if mode != (modes[name.rpartition(".")[0]] if name else True)
            },
            skips_unused=skips_unused,
            untrained=sorted(unused - learning),
            batches_differ=not all(
                same(batches[0], other) for other in batches[:: len(first.passes)]
            ),
            accumulation=len(first.passes),
            clip=first.clip,
            optimizers=[
                updates.optimizer_facts(
                    each, self._recorder.optimizers.index(each), own, self._model, learning
                )
                for each, own in sorted(
                    zip(first.optimizers, first.groups, strict=True),
                    key=lambda pair: self._recorder.optimizers.index(pair[0]),
                )
            ]
            or [by_hand],
            scheduled=sorted(varying | {"lr"}),
            rate=rate,
            average=decay,
            losses=[sum(each.loss for each in step.passes) for step in self._steps],
        )

    def _line(self, file: Path, number: int) -> Line:
        return line_of(self._spec.source_repo_path / file.relative_to(self._root), number)

    def _trace(self, slicer: Slicer) -> tuple[Trace, str | None]:
        """Return the one that all passes have, or else the fields alone and why."""
        # In the first, what later passes carry over is a variable.
        traces = [each.trace for each in self._passes[1:]]
        reason = next((str(trace) for trace in traces if isinstance(trace, Underivable)), None)
        if isinstance(traces[0], Trace) and all(trace == traces[0] for trace in traces):
            return traces[0], None
        slicer.taint(())
        first, last = (
            ways_to(each.frames[-1].variables, Tensor)
            for each in (self._passes[0], self._passes[-1])
        )
        ways = [way for key, way in last.items() if key not in first and way in first.values()]
        own = [
            w
            for w in ways
            if not slicer.follows_model(w) and not _value(w, self._passes[-1]).requires_grad
        ]
        fields = {"_".join(re.findall(r"\w+", w)): w for w in own}
        return Trace((), fields), reason or "it differs from one batch to the next"

    def _rate_by_hand(self, step: Step) -> str:
        """Return the script's expression for the rate, or else the number."""
        rate = updates.rate_by_hand(
            Taped.read(self._folder, 0), Taped.read(self._folder, 1), step.clip
        )
        scope = self._passes[0].frames[-1].variables
        names = sorted(names_in(nesting(step.frames[-1])[-1]))
        for name in (*names, *(name for name in scope if "lr" in name or "rate" in name)):
            with suppress(NameError, AttributeError, TypeError, ValueError, RuntimeError):
                if math.isclose(abs(float(eval(name, dict(scope)))), rate, rel_tol=1e-3):
                    return name
        return f"{rate:.5g}"

    def _average(self) -> tuple[str | None, float | None]:
        """Find a copy of the weights that follows them. Return its expression and its decay."""
        copies = self._recorder.copies
        for way, before in copies[-2].items():
            after = copies[-1].get(way, before)
            if not all(after[name].equal(before[name]) for name in before):
                decay = updates.decay_of(
                    before, after, Taped.read(self._folder, len(copies) - 1).weights
                )
                if 0.01 < decay < 1:  # One that is replaced whole is the best so far, or the like.
                    return way, 1 - float(f"{1 - decay:.3g}")
        return None, None

    def _complete_tape(self, trace: Trace, average: str | None) -> list[dict[str, Tensor]]:
        """Add the batches, and return them."""
        found: list[dict[str, Tensor]] = []
        for number, step in enumerate(self._steps, start=1):
            batches = [
                {n: _value(way, each).detach().clone() for n, way in trace.fields.items()}
                for each in step.passes
            ]
            random, averages = (
                [each.random for each in step.passes],
                self._recorder.copies[number].get(average or "", {}),
            )
            Taped.read(self._folder, number)._replace(
                batches=batches, random=random, averages=averages
            ).write(self._folder, number)
            found += batches
        return found

    def _count(self, trace: Trace, batches: Sequence[Mapping[str, Tensor]]) -> str | None:
        """Find what weights the halves of a batch so that they have its gradient, if any does."""
        sizes = {len(tensor) if tensor.dim() else 0 for tensor in batches[0].values()}
        has_statistics = any("BatchNorm" in type(part).__name__ for part in self._model.modules())
        if trace.carried or has_statistics or len(sizes) != 1 or min(sizes) < 2:
            return None
        codes, state = [*_counts(batches)], torch.get_rng_state()
        # Only batches whose halves the candidates weight differently can tell those apart.
        telling = sorted(batches, key=lambda batch: -len({_share(code, batch) for code in codes}))
        with suppress(Exception):  # Half a batch may not fit a shape that the script names.
            for batch in telling[:3]:
                halves = [{name: t.tensor_split(2)[n] for name, t in batch.items()} for n in (0, 1)]
                whole, *parts = (self._gradient(trace, fields) for fields in (batch, *halves))
                for code in [*codes]:
                    counts = [float(eval(code, dict(half))) for half in halves]
                    joined = sum(
                        count * part for count, part in zip(counts, parts, strict=True) if count
                    )
                    if not (joined / sum(counts) - whole).abs().max() <= _SAME * whole.abs().max():
                        codes.remove(code)
            return next(iter(codes), None) if state.equal(torch.get_rng_state()) else None
        return None

    def _gradient(self, trace: Trace, fields: Mapping[str, Tensor]) -> Any:
        scope = {
            "torch": torch,
            "self": SimpleNamespace(model=self._model),
            "share": torch.ones(()),
        }
        exec("\n".join(trace.lines), scope := scope | dict(fields))
        weights = [weight for weight in self._model.parameters() if weight.requires_grad]
        return nn.utils.parameters_to_vector(
            g.contiguous()
            for g in torch.autograd.grad(
                cast("Tensor", scope["loss"]), weights, materialize_grads=True
            )
        )


def _value(way: str, each: Pass) -> Tensor:
    return eval(way, dict(each.frames[-1].variables))


def _share(count: str, batch: Mapping[str, Tensor]) -> float:
    half = {name: tensor.tensor_split(2)[0] for name, tensor in batch.items()}
    return float(eval(count, half)) / max(1, float(eval(count, dict(batch))))


def _counts(batches: Sequence[Mapping[str, Tensor]]) -> Iterator[str]:
    """Yield what a loss may be the mean of. Labels that are left out count before rows do."""
    rows = f"len({next(iter(batches[0]))})"
    for padding in (-100, -1, 0):
        if padding == 0:  # It is an ordinary token more often than not.
            yield rows
        for name, tensor in reversed([*batches[0].items()]):
            is_of_ids = tensor.dim() > 1 and not tensor.is_floating_point()
            if is_of_ids and any((batch[name] == padding).any() for batch in batches):
                yield from (f"({part} != {padding}).sum()" for part in (name, f"{name}[:, 1:]"))
