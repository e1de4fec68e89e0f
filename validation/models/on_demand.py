"""Let a Megatron model hold a layer's weights only while that layer runs."""

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor, nn

from ...common.device import device

#: Loads some of a model's slices from its checkpoint.
type Fill = Callable[[Sequence[Any]], None]


def load_on_demand(model: Any, slices: Sequence[Any], fill: Fill) -> None:
    """Arrange the loading of a model that was built in host memory."""
    resident = [m for name, m in model.decoder.named_children() if name.startswith("final_")]
    resident += [model.tower] if hasattr(model, "tower") else []
    ends = [model.embedding, model.output_layer]
    # A tied head uses the embedding's weight.
    tied = model.share_embeddings_and_output_weights
    for module in (*resident, *ends, *model.decoder.layers):
        weights = _Weights(module, slices, fill)
        if module in resident or (tied and module in ends):
            weights.load()
        else:
            module.register_forward_pre_hook(weights.load)
            module.register_forward_hook(weights.unload)


class _Weights:
    """One module's tensors. Its slices view their storages, which are emptied and regrown."""

    def __init__(self, module: nn.Module, slices: Sequence[Any], fill: Fill) -> None:
        self._fill = fill
        self._homes = [(parameter, parameter.data) for parameter in module.parameters()]
        self._sizes = [home.untyped_storage().nbytes() for _, home in self._homes]
        self._buffers = [(buffer, buffer.data) for buffer in module.buffers()]
        addresses = {_address(home) for _, home in (*self._homes, *self._buffers)}
        self._slices = [piece for piece in slices if _address(piece.data) in addresses]

    def load(self, *_hook: object) -> None:
        for (_, home), size in zip(self._homes, self._sizes, strict=True):
            if not home.untyped_storage().nbytes():
                home.untyped_storage().resize_(size)
        if self._slices:
            self._fill(self._slices)
        for tensor, home in (*self._homes, *self._buffers):
            tensor.data = home.to(device())

    def unload(self, *_: object) -> None:
        for parameter, home in self._homes:
            parameter.data = home
            home.untyped_storage().resize_(0)


def _address(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr()
