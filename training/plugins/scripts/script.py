"""A training script as the source of a model, of batches and of rates.

Its set-up runs as it is. Its loop runs as a skeleton, in a thread that waits at each batch.
"""

# pyright: reportUnknownMemberType=false, reportUnknownVariableType=false
# pyright: reportUnknownArgumentType=false

import builtins
import logging
import random
import sys
from collections.abc import Generator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from queue import SimpleQueue
from threading import Thread
from typing import Any, ClassVar
from unittest.mock import patch

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from ...command import SCRATCH, Command
from ...data.seeding import seed_all
from ...faults import ConfigFault, DataFault, blaming
from .overlay import scratch_copy
from .skeleton import ASIDE, HOOK, Lines, digest_of, skeleton
from .stage import Stage

_log = logging.getLogger(__name__)
_AGAIN = "Run `megaferry port` again, after deleting any plugin that you have edited."
_STEPS_KEPT = 3

type Fields = dict[str, Tensor]
type Groups = list[dict[str, Any]]


class _Ended(BaseException):
    """The script has left its training loop."""


def _random_state() -> tuple[Any, Any, Tensor]:
    return random.getstate(), np.random.get_state(), torch.get_rng_state()


def _restore(state: tuple[Any, Any, Tensor]) -> None:
    random.setstate(state[0])
    np.random.set_state(state[1])
    torch.set_rng_state(state[2])


class _Run:
    """One pass through a skeleton. It has its own random state, and runs only within `advance`."""

    def __init__(self, stage: Stage, seed: int) -> None:
        self._stage, self._seed, self._random = stage, seed, None
        self._reports, self._turns = SimpleQueue[Any](), SimpleQueue[None]()
        self._is_aside = False
        self.optimizers: list[Optimizer] = []
        #: The script's variables, as they were at its last report.
        self.variables: dict[str, Any] = {}
        Thread(target=self._main, name=SCRATCH, daemon=True).start()

    def advance(self) -> str:
        """Run on to the next `batch`, `update` or `end`, and say which it is."""
        ours, construct = _random_state(), Optimizer.__init__

        def noting(optimizer: Any, *arguments: Any, **options: Any) -> None:
            construct(optimizer, *arguments, **options)
            self.optimizers.append(optimizer)

        with (
            self._stage.surroundings(),
            patch.object(Optimizer, "__init__", noting),
            patch.object(builtins, HOOK, self._report, create=True),
            patch.object(builtins, ASIDE, self._aside, create=True),
        ):
            _restore(self._random) if self._random else seed_all(self._seed)
            self._turns.put(None)
            event = self._reports.get()
        self._random = _random_state()
        _restore(ours)
        if isinstance(event, BaseException):
            raise event
        return event

    def _main(self) -> None:
        self._turns.get()
        try:
            self._stage.run()
        except (_Ended, SystemExit):
            pass
        except BaseException as error:
            self._reports.put(error)
        self._reports.put("end")

    @contextmanager
    def _aside(self) -> Generator[None]:
        state, before, self._is_aside = _random_state(), self._is_aside, True
        try:
            yield
        finally:
            self._is_aside = before
            _restore(state)

    def _step(self, *_: object, **__: object) -> None:
        self._report("update")

    def _report(self, event: str, *scopes: Mapping[str, Any]) -> None:
        if self._is_aside:
            return
        if event == "end":
            raise _Ended
        if event == "batch" and not torch.is_grad_enabled():  # The same loop also validates.
            return
        self.variables = {**scopes[0], **scopes[1]} if scopes else self.variables
        for optimizer in self.optimizers:
            vars(optimizer)["step"] = self._step
        self._reports.put(event)
        self._turns.get()


@dataclass(eq=False)
class Script:
    """A script, which starts when it is first asked for anything.

    Attributes:
        source: The repository.
        command: As its README runs it.
        loop: For each file with a part of the training loop, what runs of it.
        fields: The expression for each tensor of a batch, where the model would be called.
        accumulation: The batches of one step.
        rate: For an update that is written by hand, the expression for its rate.
        seed: For a script that sets none.
    """

    source: Path
    command: str
    loop: Mapping[str, Lines]
    fields: Mapping[str, str]
    accumulation: int = 1
    rate: str | None = None
    seed: int = 0
    _root: Path | None = field(default=None, init=False)
    _is_whole: bool = field(default=False, init=False)
    _run: _Run | None = field(default=None, init=False)
    _first: dict[str, Any] = field(default_factory=dict[str, Any], init=False)
    _optimizers: list[Optimizer] = field(default_factory=list[Optimizer], init=False)
    _steps: dict[int, tuple[list[Fields], Groups]] = field(default_factory=lambda: {}, init=False)
    _has_ended: bool = field(default=False, init=False)

    def __getitem__(self, expression: str) -> Any:
        """Evaluate an expression where the script would first call its model."""
        if not self._first:
            self._start()
        return eval(expression, dict(self._first))

    def optimizer_class(self, index: int) -> type:
        """Return the class of one of the optimizers that it makes."""
        self["None"]
        return type(self._optimizers[index])

    def batches(self, step: int) -> list[Fields]:
        """Return a step's, which are fewer if the script updates early. Steps count from 1."""
        return self._step(step)[0]

    def batches_of_whole(self, steps: int) -> list[list[Fields]]:
        """Run all lines of the loop for some steps, and return their batches. Call this first.

        Only the kept lines move the random generators, so that the batches can be compared.
        """
        whole, path = replace(self), [*sys.path]
        whole._is_whole = True
        found = [whole.batches(step + 1) for step in range(steps)]
        for name, module in [*sys.modules.items()]:
            places = [getattr(module, "__dict__", {}).get(key) for key in ("__file__", "__path__")]
            if str(whole._root) in str(places):
                del sys.modules[name]
        sys.path[:] = path
        return found

    def schedule(self, step: int, *names: str) -> Groups:
        """Return these settings of each group of its optimizers at a step."""
        return [
            {name: group[name] for name in names if name in group} for group in self._step(step)[1]
        ]

    def _start(self) -> None:
        if not self._root:
            root = scratch_copy(self.source.resolve())
            for file, lines in self.loop.items():
                if digest_of(text := (root / file).read_bytes()) != lines.digest:
                    raise ConfigFault(f"{self.source / file} has changed since the port", _AGAIN)
                (root / file).write_text(
                    skeleton(text, lines, whole=self._is_whole), encoding="utf-8"
                )
            self._root = root
        self._run = _Run(Stage(self._root, Command.of(self.command)), self.seed)
        while (event := self._advance()) == "update":
            pass
        if event != "batch":
            raise DataFault(f"`{self.command}` ended before its first batch", _AGAIN)
        if not self._first:
            self._first, self._optimizers = self._run.variables, self._run.optimizers

    def _advance(self) -> str:
        assert self._run
        with blaming(
            DataFault,
            f"`{self.command}`",
            "Fix the script, or the lines that its data plugin keeps.",
        ):
            return self._run.advance()

    def _groups(self) -> Groups:
        assert self._run
        if self.rate:
            return [{"lr": abs(float(eval(self.rate, dict(self._run.variables))))}]
        return [
            {**group, "params": None}
            for each in self._run.optimizers
            for group in each.param_groups
        ]

    def _step(self, step: int) -> tuple[list[Fields], Groups]:
        self["None"]
        if step not in self._steps and step < max(self._steps, default=0):
            self._steps, self._has_ended = {}, False
            self._start()
        while step not in self._steps:
            last, has_ended = max(self._steps, default=0), self._has_ended
            batches, groups = self._read_step()
            if has_ended:
                groups = self._steps[last][1]
            # A checkpoint asks for the first again.
            kept = {n: s for n, s in self._steps.items() if n == 1 or n > last - _STEPS_KEPT}
            self._steps = kept | {last + 1: (batches, groups)}
        return self._steps[step]

    def _read_step(self) -> tuple[list[Fields], Groups]:
        batches, groups = list[Fields](), list[dict[str, Any]]()
        for _ in range(self.accumulation):
            assert self._run
            with blaming(DataFault, "taking the tensors of the script's batch", _AGAIN):
                names = dict(self._run.variables)
                batches.append({n: eval(code, names).clone() for n, code in self.fields.items()})
            groups, updates = self._groups(), 0
            while (event := self._advance()) == "update":
                groups, updates = groups if updates else self._groups(), updates + 1
            if event == "end":
                if not self._has_ended:
                    _log.info(
                        "The script ends here. Any further step repeats its data, at its last rate."
                    )
                self._has_ended = True
                self._start()
            if updates:
                break
        return batches, groups


class ScriptBatches:
    """A dataset of a script's batches, in its order. Each sample is one rank's share of one.

    With more samples in a step than the script has batches, each batch is cut by its rows if it
    `splits`, and is otherwise given whole to several ranks. The field `share` weights the loss.
    """

    script: ClassVar[Script]
    splits: ClassVar[bool] = False
    in_order = True

    def __init__(self, path: Path) -> None:
        if path.resolve() != self.script.source.resolve():
            raise DataFault(
                f"the script reads its own data, so dataset_path={path} would have no effect",
                "Change the command in the spec, and port again.",
            )
        self._shares = 1

    def __len__(self) -> int:
        return 1 << 48

    def take_in_steps_of(self, samples: int) -> None:
        """Learn `train.global_batch`."""
        self._shares, rest = divmod(samples, self.script.accumulation)
        if rest:
            raise ConfigFault(
                f"train.global_batch={samples} counts shares of the script's batches, of which a "
                f"step has {self.script.accumulation}",
                "Give a multiple of that. The script's command sets the size of a batch.",
            )

    def count(self, **fields: Tensor) -> Any:
        """Count what the loss of some rows is the mean of."""
        return len(next(iter(fields.values())))

    def __getitem__(self, index: int) -> Fields:
        step, place = divmod(index, self._shares * self.script.accumulation)
        share, number = divmod(place, self.script.accumulation)
        if number >= len(batches := self.script.batches(step + 1)):
            return batches[0] | {"share": torch.tensor(0.0)}
        whole = batches[number]
        if not self.splits:
            return whole | {"share": torch.tensor(1 / self._shares)}
        rows = {name: tensor.tensor_split(self._shares)[share] for name, tensor in whole.items()}
        weight = float(self.count(**rows)) / max(1, float(self.count(**whole)))
        return (rows if weight else whole) | {"share": torch.tensor(weight)}

    def collate_fn(self, samples: Sequence[Fields]) -> Fields:
        """Pass on the one sample, which is a batch already."""
        if len(samples) > 1:
            raise ConfigFault("each sample is a batch of the script", "Set train.micro_batch=1.")
        return samples[0]


def named(model: nn.Module, *patterns: str) -> list[nn.Parameter]:
    """Return the parameters with these names, in which `*` stands for a number."""
    return [parameter for name, parameter in model.named_parameters() if matches(name, patterns)]


def matches(name: str, patterns: Sequence[str]) -> bool:
    """Tell whether a parameter has one of those names."""
    parts = name.replace("._checkpoint_wrapped_module", "").split(".")
    return any(
        len(wanted := pattern.split(".")) == len(parts)
        and all(a == b or (b == "*" and a.isdecimal()) for a, b in zip(parts, wanted, strict=True))
        for pattern in patterns
    )
