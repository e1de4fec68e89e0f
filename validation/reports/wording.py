"""How the evidence is put into words, for every view alike."""

import math
from typing import NamedTuple

from ...common.text import counted
from ...training.data.preview import Shown
from ..evidence import FailedCase, Figure, Gate, within

#: What each gate asks, for a reader who meets it for the first time.
QUESTIONS = {
    "coverage": "Does every tensor of both sides have a fate?",
    "config": "Does the checkpoint describe the same model?",
    "round_trip": "Does an export give back the source, bit for bit?",
    "finite": "Is every weight a finite number?",
    "tokenizer": "Are ids, chat template and stop tokens the same?",
    "logits": "Does Megatron-Core compute what transformers does?",
    "gradients": "Does it learn the same way?",
    "prediction": "Do the multi-token-prediction layers compute the same?",
    "parallel": "Is it the same at the layout you will train at?",
    "train": "Did every rank finish, with finite losses?",
    "stragglers": "Does any rank hold the others up?",
    "export": "Is the exported model the trained one?",
    "knowledge": "Do the entry points run, and does every claim check out?",
    "functional": "Do the plugins register, build and agree with the profile?",
    "reliability": "Are bad settings refused, and both ways of loading sound?",
    "parity": "Are loss and gradients those of the source in one process?",
    "source_untouched": "Is every file of the source as it was?",
}


class Reading(NamedTuple):
    """One figure of a gate, as it is shown."""

    metric: str
    value: str
    limit: str
    exceeded: bool


def figure(value: Figure) -> str:
    """Show a number briefly."""
    if value is None or not math.isfinite(value):
        return "not finite"
    return f"{value:,}" if isinstance(value, int) else f"{value:.3g}"


def readings(gate: Gate) -> list[Reading]:
    """List a gate's figures, those with a limit first."""
    return [
        Reading(
            metric,
            figure(gate.metrics[metric]),
            figure(gate.limits[metric]) if metric in gate.limits else "",
            metric in gate.limits and not within(gate.metrics[metric], gate.limits[metric]),
        )
        for metric in gate.limits | gate.metrics
    ]


def place(case: FailedCase) -> str:
    """Say where a fault lies."""
    known = case.location.model_dump(exclude_none=True)
    return ", ".join(f"{name} {value}" for name, value in known.items())


def sample(shown: Shown) -> str:
    """Say where a sample is from, and how much of it there is."""
    more = {"more are cut by train.seq_len": shown.left_out, "are not shown": shown.not_shown}
    counts = "".join(f"; {count:,} {words}" for words, count in more.items() if count)
    side = f"{shown.side}, " if shown.side else ""
    return f"{shown.source}, {side}{counted(shown.tokens, 'token')}{counts}"
