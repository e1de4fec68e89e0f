"""The optimizer's state, as tensors that any layout can load, and weights to start from."""

# Megatron-Core is untyped.
# pyright: reportUnknownMemberType=false, reportUnknownVariableType=false
# pyright: reportUnknownArgumentType=false, reportPrivateUsage=false

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import torch
import torch.distributed as dist
from megatron.core import parallel_state
from megatron.core.optimizer.distrib_optimizer import DistributedOptimizer

from ....bridge.formats.chunks import ChunkStore
from ....bridge.formats.torch_dist import check_tiled
from ....bridge.megatron.checkpoint import Checkpoint
from ....bridge.megatron.restacking import restack
from ....bridge.plan import Plan
from ....bridge.tensors import TensorStore
from .prediction import PREDICTION
from .shards import Shard, fill

#: What comes before a weight's key in the keys of its master weight and of its moments.
_PREFIXES = {
    name: f"optimizer.state.{name}."
    for name in ("param", "exp_avg", "exp_avg_sq", "momentum_buffer")
}


def saved_state(checkpoint: Checkpoint, plan: Plan) -> TensorStore:
    """Return an iteration's tensors without padding, under the keys of the local layers."""
    stored = checkpoint.stored
    for key, tensor in stored.items():
        check_tiled(key, tensor, checkpoint.folder)
    tensors = dict(stored := {key.removeprefix(PREDICTION): stored[key] for key in stored})
    for prefix in ("", *_PREFIXES.values()):
        own = {key.removeprefix(prefix): stored[key] for key in stored if key.startswith(prefix)}
        tensors |= {prefix + key: tensor for key, tensor in restack(own, plan).tensors.items()}
    return ChunkStore(tensors)


@torch.no_grad()
def start_added_tokens(chunk: Any, added: Sequence[int], known: int) -> None:
    """Give new tokens the mean of the known ones' embeddings, which barely moves any logit."""
    tables = [chunk.embedding.word_embeddings.weight] if hasattr(chunk, "embedding") else []
    if chunk.post_process and chunk.output_layer.weight is not None:
        tables.append(chunk.output_layer.weight)
    for table in tables:
        first = parallel_state.get_tensor_model_parallel_rank() * len(table)
        tokens = torch.arange(first, first + len(table), device=table.device)
        total = table[tokens < known].sum(dim=0, dtype=torch.float64)
        dist.all_reduce(total, group=chunk.tp_group)
        table[torch.isin(tokens, tokens.new_tensor(added))] = (total / known).to(table.dtype)


class OptimizerState:
    """Saves and loads tensors alone. The rest follows from the settings, and nothing is unpickled.

    Megatron's own formats either gather the distributed optimizer on every rank, or load only at
    the same tensor and pipeline layout. So each rank describes its own ranges of the parameters.

    Args:
        optimizer: Megatron's, whether distributed or not.
    """

    def __init__(self, optimizer: Any) -> None:
        chained = getattr(optimizer, "chained_optimizers", [optimizer])
        self._parts = [part for part in chained if not part.is_stub_optimizer]
        self._has_muon = any(part.config.optimizer == "muon" for part in chained)

    def shards(self, weights: Sequence[Shard]) -> Iterator[Shard]:
        """Yield this rank's state. In fp32, the master weights are the model's, and left out."""
        for part in self._parts:
            for weight, master in _masters(part, weights):
                state = part.optimizer.state[master.data] | {"param": master.data}
                for name, prefix in _PREFIXES.items():
                    is_own = name != "param" or weight.data.dtype != master.data.dtype
                    if name in state and is_own:
                        yield replace(master, key=prefix + weight.key, data=state[name])

    def blanks(self, frozen: Sequence[Shard]) -> Iterator[Shard]:
        """Yield a state of zeros for frozen weights, which share a key with some that learn."""
        zeros = torch.zeros(max((weight.data.numel() for weight in frozen), default=0))
        for weight in frozen:
            names = ["exp_avg", "exp_avg_sq"]
            if self._has_muon and weight.data.dim() == 2:
                names = ["momentum_buffer"]
            for name in names + ["param"] * (weight.data.dtype != zeros.dtype):
                blank = zeros[: weight.data.numel()]
                yield replace(weight, key=_PREFIXES[name] + weight.key, data=blank)

    def load(self, weights: Sequence[Shard], saved: TensorStore, steps: int) -> None:
        """Load the state of these weights after this many steps."""
        self._count(steps)
        fill(list(self.shards(weights)), saved)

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


def _masters(part: Any, weights: Sequence[Shard]) -> Iterator[tuple[Shard, Shard]]:
    """Yield the weights that an optimizer trains on this rank, each with what Adam updates."""
    for weight in weights:
        parameter: Any = weight.data
        if not isinstance(part, DistributedOptimizer):
            if (master := getattr(parameter, "main_param", parameter)) in part.optimizer.state:
                yield weight, replace(weight, data=master)
        elif parameter in part.model_param_gbuf_map:
            master = part._get_main_param_and_optimizer_states(parameter)["param"]
            start = part._get_model_param_range_map(parameter)["param"].start
            yield weight, replace(weight, data=master, start=start, replicas=None)
