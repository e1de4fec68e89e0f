"""A row for each sample of a pack, for the models that would not keep them apart."""

# torch is loosely typed here.
# pyright: reportUnknownMemberType=false, reportUnknownVariableType=false
# pyright: reportUnknownArgumentType=false

import numpy as np
import torch
from torch import Tensor

from ....bridge.tensors import Array


class Rows:
    """Moves between `[batch, sequence, ...]` and padded rows, unless the packs stay `packed`."""

    def __init__(self, samples: Array, device: torch.device, *, packed: bool) -> None:
        self.packed, self._of_packs = packed, samples.shape
        if packed:
            return
        starts = np.flatnonzero(np.diff(samples, axis=1, prepend=-1))
        lengths = np.diff(starts, append=samples.size)
        is_real: Array = np.arange(lengths.max()) < lengths[:, None]
        self._of_rows = is_real.shape
        self._places = torch.from_numpy(np.flatnonzero(is_real)).to(device, non_blocking=True)

    def spread(self, tokens: Tensor) -> Tensor:
        """Return the rows, filled up with zeros."""
        return tokens if self.packed else tokens.new_zeros(self._of_rows).put(self._places, tokens)

    def packs(self, rows: Tensor) -> Tensor:
        """Return the packs."""
        if self.packed:
            return rows
        return rows.flatten(end_dim=1).index_select(0, self._places).unflatten(0, self._of_packs)
