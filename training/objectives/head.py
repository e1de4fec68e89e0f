"""A model's output layer and its cross-entropy, computed for a few tokens at a time.

torch 2.11 lacks `linear_cross_entropy`, and that has neither a soft cap nor a cut vocabulary.
"""

# torch is loosely typed here.
# pyright: reportUnknownMemberType=false, reportIncompatibleMethodOverride=false

from collections.abc import Sequence
from functools import cache
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn.functional import linear

from ...bridge.tensors import Array
from ...common.device import device
from ..data.batches import IGNORED
from ..planning.costs import LOGIT_TOKENS

_FEW_CHUNKS = 4


class Head(NamedTuple):
    """What makes a model's logits of its last hidden states.

    Attributes:
        weight: This rank's rows of the output layer.
        vocabulary: How many rows of all ranks' are tokens.
        bias: That layer's.
        scale: What multiplies the logits.
        cap: What they are then softly held to.
    """

    weight: Tensor
    vocabulary: int
    bias: Tensor | None = None
    scale: float = 1.0
    cap: float | None = None

    def logits(self, hidden: Tensor) -> Tensor:
        """Return them in fp32."""
        logits = linear(hidden.to(self.weight.dtype), self.weight, self.bias).float() * self.scale
        return torch.tanh(logits / self.cap) * self.cap if self.cap else logits


class Targets(NamedTuple):
    """The labels that count: their places among all labels, and their tokens."""

    places: Tensor
    tokens: Tensor

    @classmethod
    def of(cls, labels: Array) -> "Targets":
        """Find them on the host. On the device, the host would have to wait for their number."""
        places = np.flatnonzero(labels != IGNORED)
        both = torch.from_numpy(np.stack([places, labels.ravel()[places]]))
        return cls(*both.to(device(), non_blocking=True))


def cross_entropy(
    hidden: Tensor,
    head: Head,
    targets: Targets,
    *,
    summed: bool,
    group: Any = None,
    compiled: bool = False,
) -> Tensor:
    """Return each label's loss, with zero for those that do not count, or the sum of all.

    Args:
        hidden: `[batch, sequence, width]`.
        head: The output layer.
        targets: The labels.
        summed: The gradients of a sum are computed along with it. Else the logits are made twice.
        group: The ranks that share the head's rows. Each gets its own share of `hidden`'s gradient.
        compiled: Fuse all that lies between the matrix products.
    """
    counted = hidden.flatten(end_dim=1).index_select(0, targets.places).to(head.weight.dtype)
    chunks = _Chunks(head, targets.tokens, group, compiled)
    if not torch.is_grad_enabled():
        found: Any = chunks.run(counted)[0]
        found = found.double().sum() if summed else found
    else:
        found = (_Sum if summed else _Each).apply(counted, head.weight, head.bias, chunks)
    if summed:
        return found
    return found.new_zeros(hidden.shape[:2]).put(targets.places, found)


class _Chunks(NamedTuple):
    head: Head
    tokens: Tensor
    group: Any
    compiled: bool

    def run(
        self, hidden: Tensor, needs: Sequence[bool] = (False,) * 3, factors: Tensor | None = None
    ) -> tuple[Tensor, list[Tensor | None]]:
        """Return the losses, and the needed gradients of their sum, each weighted by a factor."""
        weight, vocabulary, bias, scale, cap = self.head
        first = self.group.rank() * len(weight) if self.group else 0
        of_logits = _compiled() if self.compiled else _of_logits
        losses = hidden.new_empty(len(hidden), dtype=torch.float32)
        of_hidden = torch.empty_like(hidden) if needs[0] else None
        size = LOGIT_TOKENS[hidden.device.type]
        # In bf16, each chunk rounds the sum once more.
        summing = weight.dtype if len(hidden) <= _FEW_CHUNKS * size else torch.float32
        of_weight = torch.zeros_like(weight, dtype=summing) if needs[1] else None
        of_bias = losses.new_zeros(len(weight)) if needs[2] else None
        for start in range(0, len(hidden), size):
            part = slice(start, start + size)
            losses[part], slopes = of_logits(
                *(linear(hidden[part], weight, bias), self.tokens[part] - first),
                *(max(0, vocabulary - first), scale, cap, self.group, any(needs)),
                None if factors is None else factors[part],
            )
            if of_hidden is not None:
                torch.mm(slopes, weight, out=of_hidden[part])
            if of_weight is not None and slopes.dtype == of_weight.dtype:
                of_weight.addmm_(slopes.T, hidden[part])
            elif of_weight is not None:
                of_weight += slopes.T @ hidden[part]
            if of_bias is not None:
                of_bias += slopes.sum(dim=0, dtype=torch.float32)
            del slopes  # Before the next chunk's are made.
        return losses, [of_hidden, of_weight, of_bias]


def _of_logits(
    raw: Tensor,
    tokens: Tensor,
    known: int,
    scale: float,
    cap: float | None,
    group: Any,
    needs_slopes: bool,
    factors: Tensor | None,
) -> tuple[Tensor, Tensor]:
    """Return the losses and their gradient by the output layer's result, which is overwritten."""
    logits, width = raw if scale == 1 and not cap else raw.float() * scale, raw.shape[1]
    if cap:
        logits = torch.tanh(logits / cap) * cap
    steepness = scale * (1 - (logits / cap).square()) if cap else scale
    if known < width:
        logits[:, known:] = -torch.inf
    is_own = ((tokens >= 0) & (tokens < width))[:, None]
    columns = tokens.clamp(0, width - 1)[:, None]
    if group:
        largest = logits.amax(dim=1, keepdim=True).float()
        dist.all_reduce(largest, dist.ReduceOp.MAX, group)
        logits = logits - largest
        picked = torch.where(is_own, logits.gather(1, columns), 0)
        dist.all_reduce(sums := torch.stack([picked, logits.exp_().sum(1, True)]), group=group)
        losses, chances = sums[1].log() - sums[0], logits.div_(sums[1])
    else:
        logits = logits.log_softmax(dim=1, dtype=torch.float32)
        losses, chances = -logits.gather(1, tokens[:, None]), logits.exp_() if needs_slopes else raw
    if not needs_slopes:
        return losses.flatten(), raw
    slopes = chances.scatter_add_(1, columns, -is_own.float())
    if cap or scale != 1:
        slopes *= steepness
    if factors is not None:
        slopes *= factors[:, None]
    return losses.flatten(), slopes if raw.dtype == slopes.dtype else raw.copy_(slopes)


@cache
def _compiled() -> Any:
    return torch.compile(_of_logits)


class _Sum(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, hidden: Tensor, _weight: Tensor, _bias: Any, chunks: _Chunks) -> Tensor:
        losses, ctx.gradients = chunks.run(hidden, ctx.needs_input_grad[:3])
        return losses.double().sum()

    @staticmethod
    def backward(ctx: Any, factor: Tensor) -> Any:
        gradients, ctx.gradients = ctx.gradients, None
        factor = factor.float().view(1)  # Without an axis, CUDA would round it to bf16.
        return *(each if each is None else each.mul_(factor) for each in gradients), None


class _Each(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, hidden: Tensor, _weight: Tensor, _bias: Any, chunks: _Chunks) -> Tensor:
        ctx.save_for_backward(hidden)
        ctx.chunks = chunks
        return chunks.run(hidden)[0]

    @staticmethod
    def backward(ctx: Any, factors: Tensor) -> Any:
        return *ctx.chunks.run(*ctx.saved_tensors, ctx.needs_input_grad[:3], factors)[1], None
