"""Load checkpoints strictly into Transformer Engine's layers. Keep the logits, or the refusal."""

import json
import sys
from pathlib import Path

import torch
from megatron.core.dist_checkpointing.core import CheckpointingException
from transformer_engine.pytorch import LayerNormLinear

from megaferry.bridge.model.build import single_rank
from megaferry.training.launch.process import as_rank
from stock import loaded_model, logits_of


def outcome(checkpoint):
    try:
        model = loaded_model(
            checkpoint, transformer_impl="transformer_engine", moe_grouped_gemm=True
        )
    except CheckpointingException as error:
        return str(error)
    assert any(isinstance(module, LayerNormLinear) for module in model.modules())
    return logits_of(model)


if __name__ == "__main__":
    workspace = Path(sys.argv[1])
    with as_rank(workspace), single_rank():
        cases = json.loads((workspace / "cases.json").read_text())
        torch.save({name: outcome(path) for name, path in cases.items()}, workspace / "loaded.pt")
