"""Cut a global batch into what one rank passes to Megatron's model."""

# Megatron-Core is untyped.
# pyright: reportUnknownMemberType=false, reportUnknownVariableType=false
# pyright: reportUnknownArgumentType=false, reportPrivateUsage=false

from functools import partial
from typing import Any, NamedTuple

import torch
from megatron.core import parallel_state
from megatron.core.packed_seq_params import PackedSeqParams
from torch import Tensor

from ....bridge.model.attention import own_positions
from ....common.device import device, on_device
from ...data.batches import Batch
from ...data.images.loader import Loader
from ...objectives.head import Targets


class MicroBatch(NamedTuple):
    """The arguments of one forward pass, the fields of its loss, and its labels for each depth."""

    arguments: dict[str, Any]
    fields: dict[str, Any]
    targets: list[Targets]

    @property
    def labels(self) -> Tensor:
        """With those that are `IGNORED`."""
        return self.fields["labels"]


def own_rows(batch: Batch) -> Batch:
    """Return this replica's share of a global batch."""
    share = len(batch.inputs) // parallel_state.get_data_parallel_world_size()
    first = share * parallel_state.get_data_parallel_rank()
    return batch.part(slice(first, first + share))


def micro_batches(
    batch: Batch, size: int, *, end_to_end: bool, loader: Loader | None = None, depths: int = 0
) -> list[MicroBatch]:
    """Return this rank's micro-batches.

    Args:
        batch: The global batch.
        size: The sequences in each.
        end_to_end: Join them into one, with the samples' bounds, as Transformer Engine takes packs.
        loader: For a model that takes images.
        depths: For a model that predicts so many further tokens.
    """
    own, found = own_rows(batch), list[MicroBatch]()
    for first in range(0, len(own.inputs), size):
        part = own.part(slice(first, first + size))
        arrays = map(torch.from_numpy, (part.inputs, part.labels, part.positions))
        found.append((_joined if end_to_end else _stacked)(*arrays))
        if loader:
            found[-1].arguments["images"] = _images(part, loader, end_to_end=end_to_end)
        if depths:
            ahead = torch.from_numpy(part.ahead(depths))
            ahead = ahead.flatten(2)[:, :, None] if end_to_end else ahead[..., _own_places(ahead)]
            found[-1].arguments.update(on_device({"ahead": ahead}))
            found[-1].targets.extend(map(Targets.of, ahead[:, 1].numpy()))
    return found


def _images(part: Batch, loader: Loader, *, end_to_end: bool) -> Any:
    from ....bridge.model.images import Image, Images

    placed: list[Image] = []
    for row, start, stop, grid, stored in part.images:
        row, before = (0, row * part.inputs.shape[1]) if end_to_end else (row, 0)
        inputs = partial(loader.take, ((stored,),))
        placed.append(Image(row, before + start, before + stop, grid, inputs))
    shape = (1, -1) if end_to_end else part.inputs.shape
    tokens, positions = (torch.from_numpy(a).view(shape) for a in (part.inputs, part.positions))
    return Images(tokens, positions, placed)


def _own_places(sequences: Tensor) -> Tensor:
    return own_positions(
        sequences.shape[-1],
        parallel_state.get_context_parallel_world_size(),
        parallel_state.get_context_parallel_rank(),
    )


def _stacked(inputs: Tensor, labels: Tensor, positions: Tensor) -> MicroBatch:
    samples, places = (positions == 0).cumsum(dim=1), _own_places(inputs)
    # It stays on the host, where the layers read it without waiting for the device.
    mask = samples if samples.max() > 1 else None
    return _on_device(inputs[:, places], labels[:, places], positions[:, places], mask, None)


def _joined(inputs: Tensor, labels: Tensor, positions: Tensor) -> MicroBatch:
    length = inputs.shape[1]
    inputs, labels, positions = (tensor.reshape(1, -1) for tensor in (inputs, labels, positions))
    starts = (positions[0] == 0).nonzero().flatten()
    bounds = torch.cat([starts, torch.tensor([positions.numel()])]).to(device(), torch.int32)
    longest = int(positions.max()) + 1
    packed = PackedSeqParams(
        qkv_format="thd",
        cu_seqlens_q=bounds,
        cu_seqlens_kv=bounds,
        max_seqlen_q=longest,
        max_seqlen_kv=longest,
        # With this, the experts' balancing loss is each sequence's, as it is for a stack of them.
        tokens_per_sample=length,
    )
    return _on_device(inputs, labels, positions, None, packed)


def _on_device(
    inputs: Tensor, labels: Tensor, positions: Tensor, mask: Tensor | None, packed: Any
) -> MicroBatch:
    arguments = on_device({"input_ids": inputs, "position_ids": positions})
    arguments |= {"attention_mask": mask, "packed_seq_params": packed}
    return MicroBatch(arguments, on_device({"labels": labels}), [Targets.of(labels.numpy())])
