"""What the rest of the product asks of a kind of mixer or MLP."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

from ..boxes import Shape

if TYPE_CHECKING:
    from ..architecture import Architecture


class Parameter(NamedTuple):
    """A weight of a layer, under the name that the local layers give it at run time.

    Attributes:
        experts: How many experts have one each, if it is theirs.
        fp32: Whether it keeps its precision when the model is cast.
        adaptable: Whether an adapter on its linear would have an effect that peft can repeat.
    """

    name: str
    shape: Shape
    experts: int | None = None
    fp32: bool = False
    adaptable: bool = True


class Kind(ABC):
    """A mixer or an MLP. Only `adapt_spec` may import torch."""

    #: Its letter in the pattern of Megatron's `HybridModel`, and its slot in that model's spec.
    symbol: ClassVar[str]
    slot: ClassVar[str]
    #: Where a fault in it is said to be.
    module: ClassVar[str] = "self_attention"
    #: The starts of names that the local layers' checkpoints spell otherwise, in the whole layer.
    local_keys: ClassVar[dict[str, str]] = {}
    #: Likewise for Transformer Engine, which fuses a norm into the linear that follows it.
    engine_keys: ClassVar[dict[str, str]] = {}

    def keys(self, model: Architecture, *, engine: bool) -> dict[str, str]:
        """Return one of those two for a model."""
        return self.engine_keys if engine else self.local_keys

    def claims(self, model: Architecture, layer: int) -> bool:
        """Tell whether a layer is of this kind."""
        return True

    @abstractmethod
    def parameters(self, model: Architecture) -> Iterator[Parameter]:
        """Yield its weights. Its memory and most of its operations follow from them."""

    @abstractmethod
    def divided(self, model: Architecture) -> dict[str, int]:
        """Name and count what tensor parallelism must divide."""

    def divided_with_context(self, model: Architecture) -> dict[str, int]:
        """Name and count what tensor and context parallelism must divide together."""
        return {}

    @abstractmethod
    def adapt_spec(self, layer: Any, model: Architecture, number: int, *, engine: bool) -> None:
        """Put our own modules into Megatron-Core's submodules of a layer, where it needs them."""

    def needs_own_spec(self, model: Architecture) -> bool:
        """Tell whether Megatron-Core's stock local layers fail at it."""
        return False

    def attention_width(self, model: Architecture) -> float:
        """Count the multiplications for one query and one key, over all heads."""
        return 0

    def arguments(self, model: Architecture) -> dict[str, Any]:
        """Return its fields of `TransformerConfig`, if the model sets them."""
        return {}

    def normalize(self, model: Architecture, values: dict[str, Any]) -> set[str]:
        """Give its fields one spelling, for comparing models. Return those without an effect."""
        return set()


def linear(name: str, shape: Shape, *, bias: bool) -> Iterator[Parameter]:
    """Yield a linear's weights."""
    yield Parameter(f"{name}.weight", shape)
    if bias:
        yield Parameter(f"{name}.bias", shape[:1])


def norm(model: Architecture, name: str, size: int) -> Iterator[Parameter]:
    """Yield a norm's weights."""
    return linear(name, (size,), bias=model.normalization == "LayerNorm" and model.norm_bias)


def sections(name: str, rows: dict[str, int], *rest: int) -> Iterator[Parameter]:
    """Yield a weight that Megatron saves under one key for each section of its rows."""
    return (Parameter(f"{name}.{part}", (height, *rest)) for part, height in rows.items())
