"""`AutoBridge` on sharded models: load in place, stream back, and save with Megatron-Core."""

import json
import sys
from pathlib import Path

import torch
import torch.distributed as dist
from megatron.core import dist_checkpointing, parallel_state
from megatron.core.dist_checkpointing.mapping import ShardedTensor

from megaferry.bridge import AutoBridge
from megaferry.bridge.formats.chunks import ChunkStore
from megaferry.bridge.model.build import start_parallel_state
from megaferry.bridge.model.loading import sharded_metadata
from megaferry.training.launch.process import as_rank


def run(case, rank):
    parallel_state.destroy_model_parallel()
    start_parallel_state(**case["layout"])
    folder, elements, read_into = Path(case["folder"]), [], ChunkStore.read_into

    def counting(store, key, box, out):
        elements.append(out.size)
        read_into(store, key, box, out)

    bridge = AutoBridge.from_hf_pretrained(folder / "source")
    ChunkStore.read_into = counting
    chunks = bridge.to_megatron_model()
    ChunkStore.read_into = read_into
    held = sum(t.numel() for c in chunks for t in c.state_dict().values() if torch.is_tensor(t))
    result = {
        "read": sum(elements),
        "held": held,
        "streamed": dict(bridge.export_hf_weights(chunks)),
    }
    torch.save(result, folder / f"{rank}.pt")
    bridge.save_hf_pretrained(folder / "live", model=chunks)

    metadata = sharded_metadata(**case["metadata"])
    state = {f"model{i}": c.sharded_state_dict(metadata=metadata) for i, c in enumerate(chunks)}
    key = "optimizer.state.exp_avg.decoder.final_layernorm.weight"
    state["optimizer"] = ShardedTensor.from_rank_offsets(key, torch.ones(64), replica_id=rank)
    (folder / "saved").mkdir(exist_ok=True)
    dist.barrier()
    dist_checkpointing.save(state, str(folder / "saved"))


if __name__ == "__main__":
    workspace = Path(sys.argv[1])
    with as_rank(workspace) as own_rank:
        for each in json.loads((workspace / "cases.json").read_text()):
            run(each, own_rank)
