"""Load a checkpoint's weights into a model with Megatron-Core's own loader."""

# Megatron-Core is untyped.
# pyright: reportUnknownMemberType=false, reportUnknownVariableType=false
# pyright: reportUnknownArgumentType=false, reportPrivateUsage=false

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import torch
from megatron.core import parallel_state
from megatron.core.dist_checkpointing.dict_utils import nested_values
from megatron.core.dist_checkpointing.mapping import ShardedTensor, apply_factories
from megatron.core.dist_checkpointing.strategies.torch import TorchDistLoadShardedStrategy
from megatron.core.utils import unwrap_model
from torch import nn
from torch.distributed.checkpoint.api import CheckpointException

from ...common.errors import InputError
from ..megatron.checkpoint import Checkpoint
from ..megatron.weights import stored_key, within_layer
from ..plan import Plan
from .build import keep_router_bias_wide


def sharded_metadata(**layout: bool) -> dict[str, Any]:
    """Return what `sharded_state_dict` needs to be told."""
    group = parallel_state.get_data_parallel_group(with_context_parallel=True)
    return {"dp_cp_group": group, **layout}


def sharded_tensors(chunks: Sequence[nn.Module], **layout: bool) -> list[Any]:
    """List this rank's slices as Megatron describes them. They are views of the parameters."""
    found: list[Any] = []
    for chunk in chunks:
        keep_router_bias_wide(chunk)
        model: Any = unwrap_model(chunk)
        state = model.sharded_state_dict(metadata=sharded_metadata(**layout))
        apply_factories(state)
        found += [value for value in nested_values(state) if isinstance(value, ShardedTensor)]
    return found


class Loader:
    """Fills a model from a `torch_dist` checkpoint, all at once or a few slices at a time.

    Only tensors are asked for. Megatron would hand the pickled items beside them to the real
    unpickler, and no model of ours has state in them.
    """

    def __init__(self, checkpoint: Checkpoint, plan: Plan) -> None:
        self._checkpoint, self._plan = checkpoint, plan
        self._found = checkpoint.find(plan)
        self._strategy: Any = TorchDistLoadShardedStrategy(cache_metadata=False)

    def slices(self, chunks: Sequence[nn.Module]) -> list[Any]:
        """List this rank's slices, under the keys that this checkpoint has them under."""
        found = self._found
        layout = {"non_homogeneous_layers": True} if found.unstacked else {}
        slices = sharded_tensors(chunks, singleton_local_shards=found.singleton, **layout)
        present = found.renumbered or self._checkpoint.stored
        renamed: dict[str, dict[str, None]] = defaultdict(dict)
        for key in (*self._plan.megatron, *self._plan.aliases):
            for spelling in found.spellings.get(self._plan.first_key(key), ()):
                renamed[within_layer(key)][within_layer(spelling)] = None
        for piece in slices:
            leaf = within_layer(piece.key)
            others = (piece.key.removesuffix(leaf) + other for other in renamed[leaf])
            key = str(next((key for key in (piece.key, *others) if key in present), piece.key))
            piece.key = stored_key(found.renumbered.get(key, key), self._checkpoint.prefix)
        return slices

    @torch.no_grad()
    def fill(self, slices: Sequence[Any]) -> None:
        """Load these slices, in place."""
        try:
            loaded = self._strategy.load(dict(enumerate(slices)), self._checkpoint.folder)
        except CheckpointException as error:  # It is no `Exception`.
            cause = next(iter(error.failures.values()))[0]
            raise InputError(
                f"Megatron-Core cannot load {self._checkpoint.folder}: {cause}",
                "Run `megaferry verify` on it.",
            ) from error
        for index, piece in enumerate(slices):
            piece.data.copy_(loaded[index].view_as(piece.data))
