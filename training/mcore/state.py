"""The optimizer's state, as tensors that any layout can load, and weights to start from."""

# Megatron-Core is untyped.
# pyright: reportUnknownMemberType=false, reportUnknownVariableType=false
# pyright: reportUnknownArgumentType=false, reportPrivateUsage=false

from collections.abc import Sequence
from dataclasses import replace
from operator import attrgetter
from typing import Any

import torch
import torch.distributed as dist
from megatron.core import parallel_state
from megatron.core.dist_checkpointing.dict_utils import dict_list_map_outplace, nested_values
from megatron.core.dist_checkpointing.mapping import ShardedTensor, apply_factories
from megatron.core.optimizer.distrib_optimizer import DistributedOptimizer

from ...bridge.checkpoint import Checkpoint
from ...bridge.model.live import fill_from_store
from ...bridge.model.loading import Loader, sharded_metadata, sharded_tensors
from ...bridge.plan import Plan

# The distributed optimizer and the plain one name the master weights differently.
_MASTER, _PLAIN_MASTER = "optimizer.state.param.", "optimizer.state.fp32_param."


def load_weights(chunks: Sequence[Any], checkpoint: Checkpoint, plan: Plan) -> None:
    """Fill this rank's chunks. Rows beyond the checkpoint's vocabulary become zero."""
    if checkpoint.is_legacy:
        fill_from_store(sharded_tensors(chunks), plan, checkpoint.weights(plan))
    else:
        loader = Loader(checkpoint, plan)
        loader.fill(loader.slices(chunks))


@torch.no_grad()
def start_added_tokens(chunk: Any, added: Sequence[int], known: int) -> None:
    """Give new tokens the mean of the known ones' embeddings, which barely moves any logit."""
    tables = [chunk.embedding.word_embeddings.weight] if chunk.pre_process else []
    if chunk.post_process and chunk.output_layer.weight is not None:
        tables.append(chunk.output_layer.weight)
    for table in tables:
        first = parallel_state.get_tensor_model_parallel_rank() * len(table)
        tokens = torch.arange(first, first + len(table), device=table.device)
        total = table[tokens < known].sum(dim=0, dtype=torch.float64)
        dist.all_reduce(total, group=chunk.tp_group)
        table[torch.isin(tokens, tokens.new_tensor(added))] = (total / known).to(table.dtype)


def model_state(chunks: Sequence[Any]) -> dict[str, Any]:
    """Describe this rank's weights, as Megatron-LM's checkpoints hold them."""
    metadata = sharded_metadata()
    return {
        f"model{i}": chunk.sharded_state_dict(metadata=metadata) for i, chunk in enumerate(chunks)
    }


class OptimizerState:
    """Saves and loads tensors alone. The rest follows from the settings, and nothing is unpickled.

    Args:
        optimizer: Megatron's, whether distributed or not.
        chunks: The model that it trains.
        has_master: Whether its weights are wider than the model's.
    """

    def __init__(self, optimizer: Any, chunks: Sequence[Any], *, has_master: bool) -> None:
        chained = getattr(optimizer, "chained_optimizers", [optimizer])
        self._parts = [part for part in chained if not part.is_stub_optimizer]
        self._chunks, self._has_master = chunks, has_master

    def to_save(self) -> list[Any]:
        """List this rank's slices. In fp32, the master weights are the model's, and left out."""
        described = (self._describe(part, loading=False) for part in self._parts)
        slices = [piece for state in described for piece in self._slices(state)]
        return [piece for piece in slices if piece.key.startswith("optimizer.state.")]

    def load(self, loader: Loader, steps: int) -> None:
        """Load the state after this many steps."""
        self._count(steps)
        described = [self._describe(part, loading=True) for part in self._parts]
        loader.fill([piece for state in described for piece in self._slices(state)])
        for part, state in zip(self._parts, described, strict=True):
            if isinstance(part, DistributedOptimizer):
                filled: Any = dict_list_map_outplace(attrgetter("data"), state["param_state"])
                part.load_parameter_state_from_fully_reshardable(filled)
        # Again, because the distributed optimizer has made all its counters one tensor.
        self._count(steps)

    def _count(self, steps: int) -> None:
        for part in self._parts:
            adam = part.optimizer
            part.init_state_fn(adam, part.config)
            for group in adam.param_groups:
                # torch counts for each parameter, and Transformer Engine for each group.
                if not isinstance(adam, torch.optim.AdamW):
                    group["step"] = steps
                    continue
                for parameter in group["params"]:
                    adam.state[parameter]["step"] = parameter.new_tensor(steps)

    def _describe(self, part: Any, *, loading: bool) -> Any:
        metadata = sharded_metadata() | {
            "distrib_optim_sharding_type": "fully_reshardable",
            "checkpoint_version": 3.0,
        }
        return part.sharded_state_dict(model_state(self._chunks), loading, metadata=metadata)

    def _slices(self, state: Any) -> list[Any]:
        """Return views of a description's tensors, under keys that no layout changes."""
        views: Any = [value for value in nested_values(state) if hasattr(value, "replica_id")]
        apply_factories(views)
        master = _MASTER if self._has_master else ""
        return [
            replace(piece, key=piece.key.replace(_PLAIN_MASTER, _MASTER).replace(_MASTER, master))
            for piece in nested_values(views)
            if isinstance(piece, ShardedTensor)
        ]
