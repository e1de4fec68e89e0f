"""What a model and a dataset must offer, and how a model's loss is read."""

import inspect
from collections.abc import Mapping
from typing import Any, NamedTuple

from torch import Tensor, nn

from ..faults import DataFault, ModelFault

MODEL_METHODS = ("from_pretrained", "_from_config", "forward")
DATASET_METHODS = ("__len__", "__getitem__", "collate_fn")


class Output(NamedTuple):
    """A model's result for one micro-batch. Any other object with a `.loss` serves too.

    Attributes:
        loss: A scalar.
        items: How many things it is the mean of, such as labels that are not padding. This is what
            makes the loss of a step the same at any layout. The default is the samples.
        summed: Whether it is a sum instead.
        balancing: The experts' weighted balancing loss. It is minimized too, but logged apart.
    """

    loss: Tensor
    items: Tensor | int | None = None
    summed: bool = False
    balancing: Tensor | None = None


class Wrapper(nn.Module):
    """A plugin around a model that was written without megaferry in mind.

    Attributes:
        model: That model. Its weights are exported under its own names.
        blocks: The names of the classes that are sharded one by one. The rest is one more unit.
    """

    blocks: tuple[str, ...] = ()

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model


def unwrapped(model: nn.Module) -> nn.Module:
    """Return the model within a plugin."""
    return model.model if isinstance(model, Wrapper) else model


def check_fields(model: nn.Module, batch: Mapping[str, Any]) -> None:
    """Refuse a batch whose fields are not the arguments of the model's `forward`."""
    signature = inspect.signature(model.forward)
    try:
        signature.bind(**batch)
    except TypeError as error:
        raise DataFault(
            f"a batch has the fields {', '.join(map(str, batch))}, which do not fit the model's "
            f"forward({', '.join(signature.parameters)}): {error}",
            "Have the dataset's collate_fn return one field for each argument.",
        ) from error


def output_of(result: Any) -> Output:
    """Take the loss out of what a model has returned."""
    loss = getattr(result, "loss", None)
    if not isinstance(loss, Tensor) or loss.numel() != 1:
        found = f"has the shape {tuple(loss.shape)}" if isinstance(loss, Tensor) else f"is {loss!r}"
        raise ModelFault(
            f"the model returned a {type(result).__name__} whose .loss {found:.80}",
            "Have forward return Output(loss=...) with one scalar, in training and in eval mode.",
        )
    return (result if isinstance(result, Output) else Output(loss))._replace(loss=loss.reshape(()))
