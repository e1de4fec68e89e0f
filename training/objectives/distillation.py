"""Distillation: the divergence from a teacher, computed for a few tokens at a time."""

# torch is loosely typed here.
# pyright: reportUnknownMemberType=false, reportUnknownVariableType=false
# pyright: reportUnknownArgumentType=false
from collections.abc import Mapping
from functools import partial
from typing import Any, NamedTuple, override

import torch
import torch.distributed as dist
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from ..data.batches import IGNORED
from ..job import Job
from .base import BALANCING, Loss, TokenLosses, summed, weighted
from .head import Head
from .next_token import NextToken

#: How many tokens' logits exist at once.
CHUNK_TOKENS = 256
# A logit whose chance is zero, and whose difference from another is a number.
_NEVER = -1e30
_TERMS = ("cross_entropy", "divergence")


class Teacher(NamedTuple):
    """A teacher's pass over a micro-batch: one hidden state for each label, in their order."""

    hidden: Tensor
    head: Head
    temperature: float


def distilled(
    hidden: Tensor, head: Head, teacher: Teacher, labels: Tensor, group: Any = None
) -> tuple[Tensor, Tensor]:
    """Return each label's cross-entropy, and KL(teacher || student) at the temperature.

    Args:
        hidden: The student's, one for each label.
        head: The student's.
        teacher: Its head has the same rows on each rank, as far as it has them.
        labels: Of any shape, which the results have too. They are zero where it is `IGNORED`.
        group: The ranks that share the rows of the heads.
    """
    counted = labels.flatten() != IGNORED
    chunks = (
        each[counted].split(CHUNK_TOKENS) for each in (hidden, teacher.hidden, labels.flatten())
    )
    of_chunk = partial(_of_chunk, head, teacher, group)
    # The logits are made again in the backward pass.
    found: list[Any] = [
        checkpoint(of_chunk, *chunk, use_reentrant=False) for chunk in zip(*chunks, strict=True)
    ]
    both = found[0].new_zeros(len(counted), 2).index_put((counted,), torch.cat(found))
    return both[:, 0].view_as(labels).clone(), both[:, 1].view_as(labels).clone()


def _of_chunk(
    head: Head, teacher: Teacher, group: Any, hidden: Tensor, taught: Tensor, labels: Tensor
) -> Tensor:
    logits, width = head.logits(hidden), len(head.weight)
    tokens = torch.arange(width, device=logits.device) + (group.rank() * width if group else 0)

    def centred(logits: Tensor, size: int) -> tuple[Tensor, Tensor]:
        """Return the logits less their largest, and the logarithm of the softmax's divisor."""
        is_padding = tokens[: logits.shape[1]] >= size
        largest = logits.detach().masked_fill(is_padding, -torch.inf).amax(dim=1, keepdim=True)
        if group:
            dist.all_reduce(largest, dist.ReduceOp.MAX, group)
        logits = (logits - largest).masked_fill(is_padding, _NEVER)
        return logits, summed(logits.exp().sum(dim=1), group).log()

    own, divisor = centred(logits, head.vocabulary)
    entropy = divisor - summed(torch.where(tokens == labels[:, None], own, 0).sum(dim=1), group)
    # Two models with one tokenizer may pad their vocabularies differently.
    size, shared = (
        min(head.vocabulary, teacher.head.vocabulary),
        min(width, len(teacher.head.weight)),
    )
    own, divisor = centred(logits[:, :shared] / teacher.temperature, size)
    with torch.no_grad():
        theirs = teacher.head.logits(taught)[:, :shared] / teacher.temperature
        theirs, their_divisor = centred(theirs, size)
        chances = (theirs - their_divisor[:, None]).exp()
    expected = summed((chances * (theirs - own)).sum(dim=1), group)
    return torch.stack([entropy, expected + divisor - their_divisor], dim=1)


class Distillation(NextToken):
    """As `NextToken`, with a share of each label's loss from the teacher."""

    metrics, reference = (BALANCING, *_TERMS), "teacher"

    def __init__(self, job: Job) -> None:
        super().__init__(job)
        self._settings = job.profile.distill

    @override
    def loss(self, output: TokenLosses, fields: Mapping[str, Any], rows: int) -> Loss:
        assert output.divergences is not None
        settings, count = self._settings, (fields["labels"] != IGNORED).sum()
        entropy, divergence = sums = [t.double().sum() for t in (output.losses, output.divergences)]
        total = settings.weight * settings.temperature**2 * divergence
        loss = weighted(total + (1 - settings.weight) * entropy, count, output.balancing, count)
        return loss._replace(metrics={**loss.metrics, **dict(zip(_TERMS, sums, strict=True))})
