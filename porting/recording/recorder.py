"""Watch a script's calls of modules, of `backward` and of its optimizers."""

# pyright: reportUnknownMemberType=false, reportUnknownVariableType=false
# pyright: reportUnknownArgumentType=false

import os
from collections import Counter
from collections.abc import Callable, Generator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial, update_wrapper
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.modules.module import register_module_forward_hook, register_module_forward_pre_hook
from torch.optim import Optimizer
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)
from torch.overrides import TorchFunctionMode

from .tape import Taped
from .tracing import Graph, Node, Trace, Underivable, Writer
from .updates import copies_of
from .variables import Frame, frames_in, reachable

_DROPOUTS = ("dropout", "dropout1d", "dropout2d", "dropout3d", "alpha_dropout")


class Enough(BaseException):
    """Stops the script."""


@contextmanager
def without_dropout(
    noting: Callable[[str, Tensor, float], Tensor] | None = None,
) -> Generator[list[bool]]:
    """Turn torch's dropouts off. Yield a list that is filled once one would have dropped.

    `noting` gets each such one's name, input and rate, and returns what stands for its result.
    """
    used, attend = list[bool](), functional.scaled_dot_product_attention

    def kept(
        name: str,
        input: Tensor,  # noqa: A002
        p: float = 0.5,
        training: bool = True,
        inplace: bool = False,
    ) -> Tensor:
        used[:] = used or [True] * bool(p and training)
        return noting(name, input, p) if noting and p and training else input

    def attending(*arguments: Any, **options: Any) -> Tensor:
        rate = arguments[4] if len(arguments) > 4 else options.pop("dropout_p", 0)
        used[:] = used or [True] * bool(rate)
        return attend(*arguments[:4], *[0.0] * (len(arguments) > 4), *arguments[5:], **options)

    def recurrent(module: nn.Module, arguments: Any) -> None:
        if isinstance(module, nn.RNNBase):
            used[:], module.dropout = used or [True] * bool(module.dropout), 0.0

    changes: dict[str, Any] = {
        name: update_wrapper(partial(kept, name), getattr(functional, name)) for name in _DROPOUTS
    }
    with (
        patch.multiple(functional, **changes, scaled_dot_product_attention=attending),
        register_module_forward_pre_hook(recurrent),
    ):
        yield used


@dataclass
class Pass:
    """One forward and backward pass. `frames` end with the one that is there for both."""

    frames: list[Frame]
    trace: Trace | Underivable
    random: Tensor
    loss: float


@dataclass
class Step:
    """The passes before one change of the weights, and that change."""

    passes: list[Pass] = field(default_factory=list[Pass])
    gradients: dict[str, Tensor] = field(default_factory=dict[str, Tensor])
    optimizers: list[Optimizer] = field(default_factory=list[Optimizer])
    groups: list[list[dict[str, Any]]] = field(default_factory=lambda: [])
    frames: list[Frame] = field(default_factory=list[Frame])
    clip: float = 0.0


class Recorder(TorchFunctionMode):
    """Writes a tape of so many steps to a folder, and then stops the script.

    Attributes:
        model: What is trained, and `way` the script's expression for it.
        trainable: Its weights that are not frozen, and `modes` whether each module is training.
        steps: Those that are complete.
        optimizers: All that the script has made.
        calls: In how many passes each class of module was called by all its instances.
        copies: After each step, the script's other sets of weights, by their expressions.
    """

    def __init__(self, root: Path, folder: Path, wanted: int) -> None:
        super().__init__()
        self._root, self._folder, self._wanted, self._process = root, folder, wanted, os.getpid()
        self._graph, self._depth, self._step = Graph(), 0, Step()
        self._calls, self._called = list[Node](), set[nn.Module]()
        self._entry: tuple[list[Frame], Tensor] | None = None
        self._weights: dict[str, Tensor] = {}
        self.model: nn.Module | None = None
        self.trainable, self.modes = set[str](), dict[str, bool]()
        self.way, self.steps, self.optimizers = "", list[Step](), list[Optimizer]()
        self.calls, self.copies = Counter[nn.Module](), list[dict[str, dict[str, Tensor]]]()

    @contextmanager
    def watching(self) -> Generator[None]:
        """Record whatever runs meanwhile."""
        construct, clip = Optimizer.__init__, nn.utils.clip_grad_norm_

        def noting(optimizer: Any, *arguments: Any, **options: Any) -> None:
            construct(optimizer, *arguments, **options)
            self.optimizers.append(optimizer)

        def clipping(parameters: Any, max_norm: float, *arguments: Any, **options: Any) -> Any:
            self._step.clip = float(max_norm)
            return clip(parameters, max_norm, *arguments, **options)

        with ExitStack() as stack:
            for context in (
                patch.object(Optimizer, "__init__", noting),
                patch.object(nn.utils, "clip_grad_norm_", clipping),
                register_module_forward_pre_hook(self._enter),
                register_module_forward_hook(self._leave, with_kwargs=True, always_call=True),
                register_optimizer_step_pre_hook(self._before_step),
                register_optimizer_step_post_hook(self._after_step),
                self,
            ):
                stack.enter_context(context)
            yield

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        options = kwargs or {}
        if self._depth or os.getpid() != self._process:
            return func(*args, **options)
        if func in (Tensor.backward, torch.autograd.backward):
            return self._backward(func, args, options)
        result = func(*args, **options)
        name = getattr(func, "__name__", "")
        if name.endswith("_") and not name.startswith("__g") and args and self._is_weight(args[0]):
            self._step.frames = self._step.frames or frames_in(self._root)
        elif torch.is_grad_enabled() or self._calls:
            self._graph.add(func, args, options, result)
        return result

    def note_dropout(self, name: str, tensor: Tensor, rate: float) -> Tensor:
        """Keep one that lies outside the model in the trace."""
        if self._depth:
            return tensor
        same = tensor.view_as(tensor)
        self._graph.add(f"torch.nn.functional.{name}", (tensor, rate, True), {}, same)
        return same

    def _is_weight(self, tensor: Any) -> bool:
        if (
            not (self.model and self._step.passes and isinstance(tensor, Tensor))
            or tensor.is_sparse
        ):
            return False
        return any(weight.data_ptr() == tensor.data_ptr() for weight in self.model.parameters())

    def _enter(self, module: nn.Module, _arguments: Any) -> None:
        self._called.add(module)
        if self._depth or any(True for _ in module.parameters()):
            self._depth += 1
            if self._depth == 1 and torch.is_grad_enabled():
                self._entry = frames_in(self._root), torch.get_rng_state()

    def _leave(self, module: nn.Module, arguments: Any, *rest: Any) -> None:
        if self._depth == 1 and len(rest) == 2:
            node = self._graph.add(module, arguments, *rest)
            if node and self._entry and any(p.requires_grad for p in module.parameters()):
                node.frames, node.random = self._entry
                self._calls.append(node)
            self._entry = None
        self._depth = max(0, self._depth - 1)

    def _before_step(self, optimizer: Optimizer, *_: Any) -> None:
        self._depth += 1
        if self._depth == 1 and self._step.passes:
            self._step.frames = frames_in(self._root)
            self._step.optimizers.append(optimizer)
            self._step.groups.append([dict(group) for group in optimizer.param_groups])

    def _after_step(self, *_: Any) -> None:
        self._depth -= 1

    def _backward(self, func: Any, arguments: Any, options: Any) -> Any:
        loss, now = arguments[0], frames_in(self._root)
        loss = loss if isinstance(loss, Tensor) else loss[0]
        # An earlier call in another place was a trial or a validation.
        last = (
            {frame.frame for frame in self._calls[-1].frames} & {f.frame for f in now}
            if self._calls
            else set()
        )
        calls = [call for call in self._calls if last and last <= {f.frame for f in call.frames}]
        calls = _needed(calls, self._graph.value(loss)) or calls[-1:]
        if not calls or calls[0].random is None:
            raise Underivable("it calls backward without having called a module of torch")
        frames = [frame for frame in calls[0].frames if frame.frame in last]
        self._depth += 1
        if self.model is None:
            self.way, self.model = _model_of([call.function for call in calls], frames[-1])
            self._keep_weights(Taped({}), 0, frames[-1])
            self.trainable = {n for n, p in self.model.named_parameters() if p.requires_grad}
            self.modes = {name: part.training for name, part in self.model.named_modules()}
        self.close_step(now[len(frames) - 1])
        try:
            trace = Writer(self.model, calls, frames[-1].variables).trace(self._graph.value(loss))
        except Underivable as reason:
            trace = reason
        result = func(*arguments, **options)
        self._step.passes.append(Pass(frames, trace, calls[0].random, float(loss.detach().sum())))
        named = self.model.named_parameters()
        self._step.gradients = {
            n: p.grad.to_dense().clone() for n, p in named if p.grad is not None
        }
        self.calls.update(self._called)
        self._calls, self._called, self._graph.turn = [], set(), self._graph.turn + 1
        self._depth -= 1
        return result

    def close_step(self, frame: Frame | None = None) -> None:
        """End the step, if the weights have been changed. Stop the script after the last."""
        if not (self.model and (step := self._step).passes):
            return
        named = self.model.named_parameters()
        if step.optimizers or not all(weight.equal(self._weights[name]) for name, weight in named):
            self.steps.append(step)
            taped = Taped({}, step.gradients, sum(each.loss for each in step.passes))
            self._keep_weights(taped, len(self.steps), frame or step.passes[-1].frames[-1])
            self._step, step.gradients = Step(), dict.fromkeys(step.gradients, torch.empty(0))
            if frame and len(self.steps) == self._wanted:
                raise Enough

    def _keep_weights(self, taped: Taped, step: int, frame: Frame) -> None:
        assert self.model
        self._weights = {name: p.detach().clone() for name, p in self.model.named_parameters()}
        taped._replace(weights=self._weights).write(self._folder, step)
        self.copies.append(copies_of(self.model, frame.variables))


def _needed(calls: list[Node], loss: Any) -> list[Node]:
    """Return those of the calls that a value comes from."""
    seen, waiting = set[Node](), [loss]
    while waiting:
        if node := getattr(value := waiting.pop(), "node", None):
            if node not in seen and calls and node.turn == calls[0].turn:
                seen.add(node)
                waiting += [node.arguments, node.options]
        elif isinstance(value, dict | list | tuple) and not hasattr(value, "tensor"):
            waiting += value.values() if isinstance(value, dict) else value
    return [call for call in calls if call in seen]


def _model_of(called: list[nn.Module], frame: Frame) -> tuple[str, nn.Module]:
    """Return the script's expression for the module that holds all these, and that module."""
    known = [
        (way, value) for way, value in reachable(frame.variables) if isinstance(value, nn.Module)
    ]
    for way, module in known:
        if {*called} <= {*module.modules()}:
            return way, module
    parts = {way: module for way, module in reversed(known) if module in called}
    parts = {next(w for w, m in known if m is module): module for module in parts.values()}
    if {*called} - {*parts.values()}:
        raise Underivable(f"no variable holds its model at {frame.file.name}:{frame.line}")
    names = {
        "".join(c for c in way.rpartition(".")[2] if c.isalnum() or c == "_"): way
        for way in sorted(parts)
    }
    inner = ", ".join(f'"{name}": {way}' for name, way in names.items())
    way = f'__import__("torch").nn.ModuleDict({{{inner}}})'
    return way, nn.ModuleDict({name: parts[way] for name, way in names.items()})
