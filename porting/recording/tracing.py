"""Write what a script does between its batch and `backward` as lines of Python."""

# pyright: reportUnknownMemberType=false, reportUnknownVariableType=false
# pyright: reportUnknownArgumentType=false

import inspect
import json
import keyword
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import count
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.overrides import resolve_name
from torch.utils.weak import WeakIdKeyDictionary

from .variables import Frame, members, ways_to

_MOST_LINES, _MOST_LITERAL_NUMBERS = 80, 16
_OPERATORS = {"add": "+", "sub": "-", "mul": "*", "div": "/", "truediv": "/", "pow": "**"}
_COPIES = ("detach", "clone", "__get__")
_RESERVED = ("self", "share", "torch", "loss", "output")


class Underivable(Exception):
    """What the script does cannot be written down. The message says why."""


@dataclass(eq=False)
class Node:
    """A call of a function of torch, or of a module, which is not looked into.

    Attributes:
        number: Its place among all calls.
        turn: How many backward passes came before it.
        frames: For a module, the script's.
        random: For a module, torch's random state before it.
    """

    function: Any
    arguments: Any
    options: Any
    number: int
    turn: int
    frames: list[Frame] = field(default_factory=list[Frame])
    random: Tensor | None = None


class Value(NamedTuple):
    """A tensor, with the call that it came from and the way to it in that call's result."""

    tensor: Tensor
    node: Node | None = None
    way: str = ""


class Graph:
    """Knows where each tensor came from."""

    def __init__(self) -> None:
        self._origins, self._numbers, self.turn = WeakIdKeyDictionary(), count(), 0

    def value(self, given: Any) -> Any:
        """Return arguments with each tensor as it is known now."""
        if isinstance(given, Tensor):
            return Value(given, *self._origins.get(given) or ())
        if isinstance(given, Mapping):
            return {name: self.value(member) for name, member in given.items()}
        if isinstance(given, tuple | list) and not isinstance(given, torch.Size):
            return (list if isinstance(given, list) else tuple)(map(self.value, given))
        return given

    def add(self, function: Any, arguments: Any, options: Any, result: Any) -> Node | None:
        """Note a call, unless it made no tensor."""
        is_module, made = isinstance(function, nn.Module), [*_tensors("", result)]
        is_same = arguments and result is arguments[0]
        if not is_module and (not made or (is_same and not function.__name__.endswith("_"))):
            return None
        node = Node(
            function, self.value(arguments), self.value(options), next(self._numbers), self.turn
        )
        for way, tensor in reversed(made):
            self._origins[tensor] = (node, way)
        return node


def _tensors(way: str, result: Any, depth: int = 3) -> Iterator[tuple[str, Tensor]]:
    if isinstance(result, Tensor):
        yield way, result
    elif depth and not isinstance(result, nn.Module):
        for step, member in members(result):
            yield from _tensors(way + step, member, depth - 1)


@dataclass(frozen=True)
class Trace:
    """One pass, as the body of a plugin's `forward`.

    Attributes:
        lines: They leave the result in `loss`.
        fields: The script's expression for each tensor that they take.
        carried: For each tensor that the pass before has left, its expression, shape and type.
    """

    lines: tuple[str, ...]
    fields: Mapping[str, str]
    carried: tuple[tuple[str, tuple[int, ...], str], ...] = ()


class Writer:
    """Writes the trace of one pass.

    Args:
        model: What is trained.
        calls: The pass's calls of it or its parts, in their order.
        variables: The script's, at the first of those.
    """

    def __init__(self, model: nn.Module, calls: list[Node], variables: Mapping[str, Any]) -> None:
        self._model, self._calls, self._turn = model, calls, calls[0].turn
        self._tensors, self._modules = ways_to(variables, Tensor), ways_to(variables, nn.Module)
        self._parts = {id(part): name for name, part in model.named_modules()}
        self._texts: dict[Node, str] = {}
        self._fields: dict[str, str] = {}
        self._carried: dict[str, tuple[tuple[int, ...], str]] = {}

    def trace(self, loss: Value) -> Trace:
        """Return it.

        Raises:
            Underivable: It cannot be written.
        """
        for call in self._calls:
            self._name(call)
        result, nodes = self._text(loss), sorted(self._texts, key=lambda node: node.number)
        outputs = {call: f"output{n or ''}" for n, call in enumerate(self._calls)}
        steps = {
            node: f"value{n}" for n, node in enumerate((n for n in nodes if n not in outputs), 1)
        }
        names = {f"<{node.number}>": name for node, name in (outputs | steps).items()}
        lines = [f"<{node.number}> = {self._texts[node]}" for node in nodes]
        if result == f"<{nodes[-1].number}>" and nodes[-1] not in outputs:
            names[result] = "loss"
        else:
            lines.append(f"loss = {result}")
        named = (
            re.sub(r"<\d+>", lambda found: names.get(found[0], found[0]), line) for line in lines
        )
        return Trace(
            (*named,), self._fields, (*((way, *kind) for way, kind in self._carried.items()),)
        )

    def _text(self, given: Any) -> str:
        if isinstance(given, Value):
            return self._tensor(given)
        if isinstance(given, dict):
            return f"{{{', '.join(f'{self._text(k)}: {self._text(v)}' for k, v in given.items())}}}"
        if isinstance(given, list | tuple):
            inner = ", ".join(map(self._text, given))
            return (
                f"[{inner}]" if isinstance(given, list) else f"({inner}{',' * (len(given) == 1)})"
            )
        if isinstance(given, torch.device) or (isinstance(given, str) and given == "cpu"):
            return "share.device"
        if isinstance(given, slice):
            return f"slice{self._text((given.start, given.stop, given.step))}"
        if isinstance(given, str):
            return json.dumps(given)
        if isinstance(given, float):
            return str(float(given)).replace("inf", "torch.inf")
        if given is None or given is ... or isinstance(given, int | torch.dtype):
            return str(given)
        raise Underivable(f"it passes on a {type(given).__name__}")

    def _tensor(self, value: Value) -> str:
        tensor, node, way = value
        for name, parameter in self._model.named_parameters():
            if parameter is tensor:
                return f"self.model.get_parameter({json.dumps(name)})"
        if not tensor.requires_grad:
            if carried := self._from_before(value):
                self._carried[carried] = (tuple(tensor.shape), str(tensor.dtype))
                return f"self.carried{[*self._carried].index(carried)}"
            if id(tensor) in self._tensors and not (node and node.number >= self._calls[0].number):
                return self._field(self._tensors[id(tensor)])
        if node and node.turn == self._turn:
            return self._name(node) + way
        for path, part in self._model.named_modules():
            for name, held in (*vars(part).items(), *part.named_buffers(recurse=False)):
                if held is tensor:
                    return f"{self._part(path)}.{name}"
        if not tensor.requires_grad and tensor.numel() <= _MOST_LITERAL_NUMBERS:
            values = self._text(tensor.tolist())
            return f"torch.tensor({values}, dtype={tensor.dtype}, device=share.device)"
        raise Underivable(
            "it uses a tensor that no function of torch made, as of a custom autograd function"
        )

    def _from_before(self, value: Value) -> str | None:
        """Return the expression for the output of the pass before that a tensor is a copy of."""
        _, node, way = value
        while node and getattr(node.function, "__name__", "") in _COPIES:
            _, node, way = node.arguments[0]
        first = self._calls[0]
        return (
            f"output{way}"
            if node and node.function is first.function and node.turn == self._turn - 1
            else None
        )

    def _field(self, way: str) -> str:
        for name, known in self._fields.items():
            if known == way:
                return name
        *earlier, last = re.findall(r"\w+", way)
        name = last if last.isidentifier() else "_".join([*earlier, last])
        while (
            name in self._fields
            or keyword.iskeyword(name)
            or name.rstrip("0123456789") in (*_RESERVED, "value")
        ):
            name += "_"
        self._fields[name] = way
        return name

    def _part(self, path: str) -> str:
        return f"self.model.get_submodule({json.dumps(path)})" if path else "self.model"

    def _name(self, node: Node) -> str:
        if node not in self._texts:
            if len(self._texts) >= _MOST_LINES:
                raise Underivable(f"it takes more than {_MOST_LINES} operations outside the model")
            self._texts[node] = ""
            self._texts[node] = self._call(node)
        return f"<{node.number}>"

    def _call(self, node: Node) -> str:
        function, options = node.function, dict(node.options)
        with suppress(TypeError, ValueError):  # torch's own functions pass on every default.
            for name, parameter in inspect.signature(function).parameters.items():
                if (
                    type(options.get(name, ...)) is type(parameter.default)
                    and options[name] == parameter.default
                ):
                    del options[name]
        given = [
            *map(self._text, node.arguments),
            *(f"{k}={self._text(v)}" for k, v in options.items()),
        ]
        if isinstance(function, str):
            name = function
        elif id(function) in self._parts:
            name = self._part(self._parts[id(function)])
        elif id(function) in self._modules:
            name = f"SCRIPT[{self._modules[id(function)]!r}]"
        elif isinstance(function, nn.Module) or not (name := resolve_name(function)):
            called = getattr(function, "__name__", type(function).__name__)
            raise Underivable(f"it calls {called}, which has no name here")
        if not name.startswith("torch.Tensor."):
            return f"{name}({', '.join(given)})"
        method, (own, *rest) = name.removeprefix("torch.Tensor."), given
        if method.endswith(".__get__"):
            return f"{own}.{method.removesuffix('.__get__')}"
        if len(rest) == 1 and method == "__getitem__":
            return f"{own}[{rest[0]}]"
        if len(rest) == 1 and (operator := _OPERATORS.get(method.strip("_"))):
            return f"{own} {operator} {rest[0]}"
        return f"{own}.{method}({', '.join(rest)})"
