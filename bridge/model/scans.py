"""The kernels of the recurrent layers in plain torch: in chunks, and with samples kept apart.

Tensors are `[batch, sequence, heads, ...]`, and `samples` numbers each token's sample.
"""

# torch is not fully typed.
# pyright: reportUnknownMemberType=false, reportUnknownVariableType=false
# pyright: reportUnknownArgumentType=false

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

CHUNK = 64


def causal_conv(x: Tensor, weight: Tensor, bias: Tensor | None, samples: Tensor) -> Tensor:
    """Convolve each channel of `[batch, sequence, channels]` with its past, and apply SiLU."""
    length, total = x.shape[1], x.float() * weight[:, -1] + (0 if bias is None else bias)
    for back in range(1, min(weight.shape[1], length)):
        within = (samples[:, back:] == samples[:, :-back])[..., None]
        earlier = x[:, :-back].float() * within * weight[:, -1 - back]
        total = total + functional.pad(earlier, (0, 0, back, 0))
    return functional.silu(total).type_as(x)


def _chunked(x: Tensor) -> Tensor:
    """Return `[chunks, batch, heads, CHUNK, width]` in fp32, padded with zeros."""
    padded = functional.pad(x.float(), (0, 0, 0, 0, 0, -x.shape[1] % CHUNK))
    return padded.unflatten(1, (-1, CHUNK)).permute(1, 0, 3, 2, 4)


def _joined(chunks: list[Tensor], like: Tensor) -> Tensor:
    return torch.cat(chunks, dim=2).transpose(1, 2)[:, : like.shape[1]].type_as(like)


class _Decay(NamedTuple):
    """What is left at each token of an earlier one in its chunk, and of the state before that."""

    of_tokens: Tensor
    of_state: Tensor

    @classmethod
    def of(cls, logarithms: Tensor, samples: Tensor) -> "_Decay":
        # Nothing is left of another sample. The exponential of this is exactly zero.
        starts = samples.diff(dim=1, prepend=samples[:, :1])[..., None] != 0
        steps = _chunked(logarithms.masked_fill(starts, -1e4)[..., None])
        # Summed for each pair on its own, since a difference of two running sums would cancel.
        between = steps.expand(*steps.shape[:-1], CHUNK).tril(-1).cumsum(dim=-2)
        return cls(between.exp().tril(), steps.cumsum(dim=-2).exp())


def _scan(
    query: Tensor, key: Tensor, value: Tensor, decay: _Decay, erased: Tensor | None
) -> list[Tensor]:
    """Attend linearly. `erased` reads from the state what is taken off each value."""
    within, outputs = (query @ key.mT) * decay.of_tokens, list[Tensor]()
    reading, writing = query * decay.of_state, key.mT * decay.of_tokens[..., -1:, :]
    state = value.new_zeros(*value.shape[1:3], key.shape[-1], value.shape[-1])
    # Unbound once, since each index would fill a whole tensor with zeros on the way back.
    erasing = [None] * len(value) if erased is None else erased.unbind()
    each = (t.unbind() for t in (within, reading, writing, value, decay.of_state[..., -1:, :]))
    for scores, reads, writes, new, kept, erases in zip(*each, erasing, strict=True):
        written = new if erases is None else new - erases @ state
        outputs.append(reads @ state + scores @ written)
        state = state * kept + writes @ written
    return outputs


def delta_rule(q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, samples: Tensor) -> Tensor:
    """Run the gated delta rule, where `g` is the logarithm of each token's decay."""
    query, key, value, rate = map(_chunked, (q, k, v, beta[..., None]))
    decay = _Decay.of(g, samples)
    # A token writes what the state lacks of its value, so it depends on the writes before it.
    solved = torch.linalg.solve_triangular(
        (rate * key @ key.mT * decay.of_tokens).tril(-1),
        rate * torch.cat([value, key * decay.of_state], dim=-1),
        upper=False,
        unitriangular=True,
    )
    value, erased = solved.split([v.shape[-1], k.shape[-1]], dim=-1)
    return _joined(_scan(query * q.shape[-1] ** -0.5, key, value, decay, erased), v)


def state_space(x: Tensor, dt: Tensor, a: Tensor, b: Tensor, c: Tensor, samples: Tensor) -> Tensor:
    """Run Mamba 2's scan, where `b` and `c` have one head for each group."""
    query, key = (_chunked(t).repeat_interleave(x.shape[2] // t.shape[2], dim=2) for t in (c, b))
    value, decay = _chunked(x * dt[..., None]), _Decay.of(dt * a, samples)
    return _joined(_scan(query, key, value, decay, None), x)
