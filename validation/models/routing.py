"""Compare the experts that the two sides choose, without taking a near-tie for a fault.

Where two experts score alike to within rounding, either choice is right, yet everything after it
differs. So Megatron's scores are pushed towards the reference's choice, by no more than rounding
could explain. If that settles it, it was a tie and the pass goes on in step. If not, it is a fault.
"""

from collections import Counter
from collections.abc import Callable, Generator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ...bridge.architecture import Architecture
from ...bridge.kinds.experts import Experts
from ...bridge.model.build import layers_of
from .selection import Selection
from .trace import Expectation, Tap

# The push doubles from this share of its limit, so it ends at about the size of the tie.
_DOUBLINGS = 8


@dataclass
class Routing:
    """Counts, over any number of passes, the tokens that Megatron routes otherwise."""

    near_ties: int = 0
    faults: Counter[int] = field(default_factory=Counter[int])
    selection: Selection = field(default_factory=Selection)

    @contextmanager
    def following(self, chunk: Any, model: Architecture, expected: Expectation) -> Generator[None]:
        """Watch a model's routers and indexers during one pass."""
        routers = {
            number: layer.mlp.router
            for number, kind, layer in layers_of(chunk, model)
            if number in expected.trace.routes and isinstance(kind, Experts)
        }
        for number, router in routers.items():
            router.routing = partial(self._route, router.routing, expected, number)
        try:
            with self.selection.following(chunk, model, expected):
                yield
        finally:
            for router in routers.values():
                del router.routing

    def _route(
        self,
        route: Callable[..., tuple[Tensor, Tensor]],
        expected: Expectation,
        layer: int,
        scores: Tensor,
        *args: Any,
        **kwargs: Any,
    ) -> tuple[Tensor, Tensor]:
        # Megatron orders tokens by position and then probe.
        wanted = expected.trace.routes[layer].transpose(0, 1).to(scores.device)
        result = route(scores, *args, **kwargs)
        if wanted.shape != scores.shape:
            self.faults[layer] += wanted[..., 0].numel()
            return result

        def differing(chosen: Tensor) -> Tensor:
            return (chosen.view_as(wanted) != wanted).any(dim=-1, keepdim=True)

        if not (at_first := differing(result[1])).any():
            return result
        limit = expected.limit(expected.before(Tap(layer, "mlp"))).to(scores.device)[:, None]
        # A sigmoid rounds scores near zero as coarsely as those near one.
        size = scores.detach().abs().amax(dim=-1, keepdim=True).clamp_min(1)
        most = limit * size * (wanted * 2 - 1)
        push, unsettled = torch.zeros_like(scores), at_first
        for doubling in range(-_DOUBLINGS, 1):
            push = torch.where(unsettled, most * 2.0**doubling, push)
            result = route(scores + push, *args, **kwargs)
            if not (unsettled := differing(result[1])).any():
                break
        self.near_ties += int((at_first & ~unsettled).sum())
        self.faults += Counter({layer: int(unsettled.sum())})
        return result
