"""Where the samples of a pack begin, for the layers that must know."""

from typing import Any

import torch
from torch import Tensor, nn


def samples_of(mask: Tensor | None, packed: Any = None) -> Tensor | None:
    """Return `[batch, whole sequence]` numbers that tell the samples apart, if there are several.

    Args:
        mask: Those very numbers, alone or as the first along a third axis. Or Megatron-LM's mask
            of the keys that each query must not see.
        packed: Megatron's `PackedSeqParams`.
    """
    if packed is not None:
        padded = packed.cu_seqlens_q_padded
        lengths = (packed.cu_seqlens_q if padded is None else padded).diff()
        return torch.repeat_interleave(lengths)[None]
    if mask is None or mask.dtype != torch.bool:
        return mask if mask is None or mask.dim() == 2 else mask[..., 0]
    if mask.shape[-2] != mask.shape[-1]:
        raise NotImplementedError("a mask cannot be cut over context-parallel ranks here")
    return mask[:, 0].int().argmin(dim=-1)


def starts_of(samples: Tensor) -> Tensor:
    """Mark each sample's first token."""
    return samples.diff(dim=1, prepend=samples[:, :1] - 1) != 0


def bounds_of(samples: Tensor) -> Tensor:
    """Return where each sample begins and the last ends, with the rows laid end to end."""
    starts = starts_of(samples).flatten().nonzero().flatten()
    return torch.cat([starts, starts.new_tensor([samples.numel()])])


def positions_of(samples: Tensor) -> Tensor:
    """Count each token's place within its sample."""
    places = torch.arange(samples.shape[1], device=samples.device)
    return places - (places * starts_of(samples)).cummax(dim=1).values


class Positions(nn.Module):
    """`positions_of` as a module, so that verification can hook other positions in."""

    def forward(self, samples: Tensor) -> Tensor:
        """Count them."""
        return positions_of(samples)
