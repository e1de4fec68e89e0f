"""The keys that Transformer Engine's layers ask for, and the tensors behind them."""

import pytest

from megaferry.bridge import AutoBridge
from megaferry.bridge.formats.chunks import ChunkStore
from megaferry.bridge.megatron.checkpoint import open_checkpoint
from megaferry.bridge.tensors import same_bits
from tiny import save_tiny


@pytest.mark.parametrize(
    ("family", "local", "engine"),
    [
        ("mixtral", "mlp.linear_fc1.layer_norm_weight", "pre_mlp_layernorm.weight"),
        ("glm4_moe", "1.mlp.linear_fc1.layer_norm_weight", "1.pre_mlp_layernorm.weight"),
        ("deepseek_v3", "0.pre_mlp_layernorm.weight", "0.mlp.linear_fc1.layer_norm_weight"),
        (
            "deepseek_v3",
            "2.self_attention.kv_layernorm.weight",
            "2.self_attention.linear_kv_up_proj.layer_norm_weight",
        ),
    ],
)
def test_norm_is_stored_under_both_its_names(family, local, engine, tmp_path):
    checkpoint = AutoBridge.import_ckpt(save_tiny(tmp_path / "source", family), tmp_path / "ckpt")
    store = ChunkStore(open_checkpoint(checkpoint).stored)
    assert same_bits(store, f"decoder.layers.{local}", f"decoder.layers.{engine}")


def test_standalone_norms_and_experts_have_extra_state(tmp_path):
    source = save_tiny(tmp_path / "source", "qwen3_moe")
    assert set(open_checkpoint(AutoBridge.import_ckpt(source, tmp_path / "ckpt")).items) >= {
        "decoder.final_layernorm._extra_state/shard_0_1",
        "decoder.layers.pre_mlp_layernorm._extra_state/shard_3_4",
        "decoder.layers.self_attention.q_layernorm._extra_state/shard_0_4",
        "decoder.layers.mlp.experts.experts.linear_fc2._extra_state/shard_2.3_4.4",
    }
