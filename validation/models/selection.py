"""Compare the keys that the two sides' indexers pick, without taking a near-tie for a fault.

Where Megatron scores all the reference's keys within rounding of the worst that it picked itself,
it goes on with the reference's. Otherwise it keeps its own, and the query counts as a fault.
"""

# Megatron-Core is untyped.
# pyright: reportUnknownMemberType=false, reportUnknownVariableType=false

from collections import Counter
from collections.abc import Callable, Generator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor

from ...bridge.architecture import Architecture
from ...bridge.kinds.sparse import SparseAttention
from ...bridge.model.build import layers_of
from .trace import Expectation, Tap


@dataclass
class Selection:
    """Counts, over any number of passes, the queries for which Megatron picks other keys."""

    near_ties: int = 0
    faults: Counter[int] = field(default_factory=Counter[int])

    @contextmanager
    def following(self, chunk: Any, model: Architecture, expected: Expectation) -> Generator[None]:
        """Watch a model's indexers during one pass."""
        running: list[int] = []
        with ExitStack() as hooks:
            sparse = [
                (number, layer.self_attention.core_attention)
                for number, kind, layer in layers_of(chunk, model)
                if number in expected.trace.keys and isinstance(kind, SparseAttention)
            ]
            for number, attention in sparse:
                hooks.enter_context(
                    attention.register_forward_pre_hook(partial(_note, running, number))
                )
            if sparse:
                from megatron.core.transformer.experimental_attention_variant import dsa

                pick = partial(self._pick, dsa.fused_qk_topk_naive, expected, running)
                hooks.enter_context(patch.object(dsa, "fused_qk_topk_naive", pick))
            yield

    def _pick(
        self,
        pick: Callable[..., tuple[Tensor, Tensor]],
        expected: Expectation,
        running: list[int],
        *args: Any,
        **kwargs: Any,
    ) -> tuple[Tensor, Tensor]:
        layer, (scores, own) = running[-1], pick(*args, **kwargs)
        wanted = expected.trace.keys[layer].to(own)
        if wanted.shape != own.shape:
            self.faults[layer] += own[..., 0].numel()
            return scores, own
        # For an early query, both sides fill their choice up with keys that it never reads.
        theirs = scores.gather(-1, wanted.clamp(0, scores.shape[-1] - 1))
        wanted = wanted.masked_fill(theirs.isneginf() | (wanted < 0), -1)
        differs = (wanted.sort().values != own.sort().values).any(dim=-1)

        def worst(keys: Tensor) -> Tensor:
            return (
                scores.gather(-1, keys.clamp(min=0)).masked_fill(keys < 0, torch.inf).amin(dim=-1)
            )

        limit = expected.limit(Tap(layer, "self_attention")).to(scores.device)[:, None]
        size = scores.nan_to_num(neginf=0).abs().amax(dim=-1)
        as_many = (wanted >= 0).sum(dim=-1) == (own >= 0).sum(dim=-1)
        is_tie = differs & as_many & (worst(own) - worst(wanted) <= limit * size)
        self.near_ties += int(is_tie.sum())
        self.faults += Counter({layer: int((differs & ~is_tie).sum())})
        return scores, torch.where(is_tie[..., None], wanted, own)


def _note(running: list[int], number: int, *_: object) -> None:
    running.append(number)
