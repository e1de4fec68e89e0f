"""Megatron-Core's Transformer Engine spec asks for keys that we write.

The spec can be made without a GPU, though no layer of it can, so its tree gives the keys.
"""

from dataclasses import fields
from functools import partial

import pytest
import torch
from megatron.core.extensions import transformer_engine_spec_provider as provider
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_decoder_layer_specs
from megatron.core.transformer.spec_utils import ModuleSpec

from megaferry.bridge import AutoBridge
from megaferry.bridge.families.registry import BUILT_IN
from megaferry.bridge.megatron.checkpoint import open_checkpoint
from megaferry.bridge.model.build import single_rank, transformer_config
from stock import architecture_of
from tiny import save_tiny


def weights_in(spec, path):
    if isinstance(spec, ModuleSpec | partial):
        parts = spec.submodules if isinstance(spec, ModuleSpec) else spec.keywords.get("submodules")
        for field in fields(parts) if parts else ():
            # Megatron saves the experts under their module's name twice.
            name = "experts.experts" if field.name == "experts" else field.name
            yield from weights_in(getattr(parts, field.name), f"{path}{name}.")
        return
    # Without Transformer Engine its linears are nameless placeholders, each an object of its own.
    kind = next((name for name, known in vars(provider).items() if spec and known is spec), "")
    if "LayerNormColumn" in kind:
        yield f"{path}layer_norm_weight"
    if "Linear" in kind or "Norm" in kind:
        yield f"{path}weight"


def is_built(key, model):
    """The spec also names modules that a layer builds only if its config asks for them."""
    if "shared_experts" in key:
        return bool(model.moe_shared_expert_intermediate_size)
    if "linear_q_" in key:
        return ("linear_q_proj" in key) != bool(model.q_lora_rank)
    return True


#: The stock spec has norms that these lack, or is not what Megatron builds them from.
#: `tests/training/test_every_family.py` loads them into Transformer Engine's layers.
OTHER_SPECS = {
    *("olmo2", "olmo3", "exaone4", "cohere2", "gemma4_text", "deepseek_v32", "glm_moe_dsa"),
    *("qwen3_next", "qwen3_5_text", "qwen3_5_moe_text"),
    *("nemotron_h", "granitemoehybrid", "falcon_h1"),
}


@pytest.mark.parametrize("family", [name for name in BUILT_IN if name not in OTHER_SPECS])
def test_every_weight_of_the_spec_is_in_the_checkpoint(family, tmp_path, monkeypatch):
    # The one thing that the spec asks of Transformer Engine itself is its version.
    monkeypatch.setattr(provider, "is_te_min_version", lambda _: True)
    checkpoint = AutoBridge.import_ckpt(save_tiny(tmp_path / "source", family), tmp_path / "ckpt")
    model, opened = architecture_of(checkpoint), open_checkpoint(checkpoint)
    with single_rank():
        specs = get_gpt_decoder_layer_specs(transformer_config(model, torch.float32), True)
    stacked = model.moe_layer_freq == 1
    asked = {
        key
        for number, spec in enumerate(specs)
        for key in weights_in(spec, "decoder.layers." if stacked else f"decoder.layers.{number}.")
        if is_built(key, model)
    }
    for name in ("linear_proj.weight", "linear_fc2.weight", "layer_norm_weight"):
        assert any(key.endswith(name) for key in asked)
    assert asked - opened.stored.keys() == set()
    with_extra_state = {item.partition("._extra_state")[0] for item in opened.items}
    assert {key.rpartition(".")[0] for key in asked} - with_extra_state == set()
