"""Find the loss in a model's output, and what it is the mean of."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, cast

import torch
from torch import Tensor

from ...training.faults import ModelFault
from ..source import SourceCode
from .fields import LABELS, Key
from .signatures import Signature, literal

# A few roundings of fp32.
_SAME = 2e-6
_HINT = "hints.model.loss: a key, a place from 0, cross_entropy, or FILE:FUNCTION"

type Fields = Mapping[str, Any]


def shown(value: Any) -> str:
    """Describe a value by its types and shapes."""
    if isinstance(value, Tensor):
        return f"{str(value.dtype).removeprefix('torch.')}{list(value.shape)}"
    if parts := _parts(value):
        inner = (
            shown(v) if isinstance(k, int) else f"{k}={shown(v)}" for k, (_, v) in parts.items()
        )
        return f"{type(value).__name__}({', '.join(inner):.200})"
    return "None" if value is None else type(value).__name__


def find_loss(output: Any, hint: Key | None) -> str | None:
    """Return the expression for the loss in an output, if there is any."""
    parts = _parts(output)
    if hint is not None:
        if hint not in parts:
            raise ModelFault(
                f"the model returns {shown(output)}, with no {hint}", f"Correct {_HINT}."
            )
        return parts[hint][0]
    if "loss" in parts:
        return parts["loss"][0] if parts["loss"][1] is not None else None
    if getattr(output, "loss", None) is not None:
        return "output.loss"
    candidates = parts.values() if parts else [("output", output)]
    scalars = {code: v for code, v in candidates if isinstance(v, Tensor) and v.numel() == 1}
    learning = [code for code, value in scalars.items() if value.requires_grad] or [*scalars]
    if len(learning) > 1:
        raise ModelFault(
            f"the model returns {shown(output)}, of which several could be the loss",
            f"Say which with {_HINT}.",
        )
    return next(iter(learning), None)


def no_loss(output: Any) -> ModelFault:
    """Report an output that holds no loss."""
    return ModelFault(
        f"the model returns {shown(output)}, with no scalar loss",
        f"Have it return one, or say how to get it with {_HINT}.",
    )


def computed_loss(
    source: SourceCode, hint: str, left: Mapping[Key, str]
) -> tuple[str, dict[str, str]]:
    """Return the expression for a loss that is computed outside the model, and its fields."""
    function, wanted = None, 1
    if ":" in hint:
        function, found = source.named(hint, ModelFault)
        wanted = len(Signature.of(found).required) - 1
    keys = sorted(left, key=lambda key: key not in LABELS)[:wanted]
    fields = {f"target_{n}" if n else "target": left[key] for n, key in enumerate(keys)}
    if len(fields) < wanted:
        raise ModelFault(
            f"{hint} needs {wanted} fields beside those of forward, and a batch has {len(left)}",
            "Correct hints.model.loss.",
        )
    if function:
        return f"{function}({', '.join(['output', *fields])})", fields
    return "torch.nn.functional.cross_entropy(output.flatten(0, -2), target.flatten())", fields


def check_loss(loss: Any, code: str) -> Tensor:
    """Refuse a loss that nothing can be learned from."""
    if not isinstance(loss, Tensor) or loss.numel() != 1:
        problem = f"is {shown(loss)}, not a scalar tensor"
    elif not loss.requires_grad:
        problem = "is detached from the parameters"
    elif not loss.isfinite():
        problem = f"is {loss.item()}"
    else:
        return loss
    raise ModelFault(
        f"the loss, {code}, {problem}", f"Fix the model, or name another with {_HINT}."
    )


@dataclass(frozen=True)
class Weighting:
    """How the losses of micro-batches make that of a batch. `ModelFacts` has the meanings."""

    items: str | None
    summed: bool
    splits: bool


def find_weighting(
    source: SourceCode,
    model: torch.nn.Module,
    loss_of: Callable[[Fields], Tensor],
    trials: Sequence[Sequence[tuple[int, Fields]]],
) -> Weighting:
    """Try ways to weight the parts of some batches, for the one that gives each whole one's loss.

    Args:
        source: Evaluates the ways.
        model: The model.
        loss_of: Runs it.
        trials: Each a batch and then its parts, with their numbers of samples.
    """

    @torch.no_grad()
    def losses(*, training: bool) -> list[list[float]]:
        model.train(training)
        return [[loss_of(fields).item() for _, fields in trial] for trial in trials]

    def holds(items: str | None, summed: bool, found: list[list[float]]) -> bool:
        for (_, *parts), (whole, *own) in zip(trials, found, strict=True):
            counts = [float(source.run(items, **fields)) if items else n for n, fields in parts]
            shares = [1 if summed else count / (sum(counts) or 1) for count in counts]
            joined = sum(share * loss for share, loss in zip(shares, own, strict=True) if share)
            if not abs(joined - whole) <= _SAME * max(1, abs(whole)):
                return False
        return True

    # Without dropout and batch statistics, which would hide the answer.
    at_rest, counts = losses(training=False), [*_counts([trial[0][1] for trial in trials])]
    ignoring = [code for code in counts if "-100" in code]
    ways = [(code, False) for code in (*ignoring, None, *counts)] + [(None, True)]
    way = next((way for way in ways if holds(*way, at_rest)), None)
    before, in_training = torch.get_rng_state(), losses(training=True)
    if not way:
        return Weighting(next(iter(ignoring), None), summed=False, splits=False)
    return Weighting(*way, splits=before.equal(torch.get_rng_state()) and holds(*way, in_training))


def _counts(batches: Sequence[Fields]) -> Iterator[str]:
    """Yield expressions that may count what a loss is the mean of, the likeliest first."""
    for name in sorted(batches[0], key=lambda name: name not in LABELS):
        tensors = [batch[name] for batch in batches]
        if not all(isinstance(tensor, Tensor) and tensor.dim() for tensor in tensors):
            continue
        if tensors[0].is_floating_point() or tensors[0].dtype == torch.bool:
            paddings = [0]
        else:
            ends = Counter(v for t in tensors for v in t[..., [0, -1]].flatten().tolist())
            usual = [v for v in (-100, -1, 0) if any((t == v).any() for t in tensors)]
            paddings = [*dict.fromkeys([*usual, *(value for value, _ in ends.most_common(3))])]
        for part in [name, f"{name}[:, 1:]"][: tensors[0].dim()]:
            yield from (f"({part} != {padding}).sum()" for padding in paddings)
        if tensors[0].dim() == 1:  # Lengths.
            yield from (f"{name}.sum()", f"({name} - 1).sum()")


def _parts(output: Any) -> dict[Key, tuple[str, Any]]:
    """Return the members of an output, each with the expression for it."""
    if isinstance(output, Mapping):
        return {
            k: (f"output[{literal(k)}]", v) for k, v in cast("Mapping[Key, Any]", output).items()
        }
    own = [] if isinstance(output, Tensor) else getattr(output, "__dict__", [])
    names = getattr(output, "_fields", None) or own
    named: dict[Key, tuple[str, Any]] = {n: (f"output.{n}", getattr(output, n)) for n in names}
    if not hasattr(output, "_fields") and isinstance(output, tuple | list):
        return {n: (f"output[{n}]", v) for n, v in enumerate(cast("list[Any]", output))}
    return named
