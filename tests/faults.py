"""Planted faults. `python tests/faults.py` prints the table in docs/verification.md."""

import shutil
import sys
import tempfile
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

import pytest
import torch

from image_faults import IMAGE_FAULTS
from megaferry.bridge import AutoBridge
from megaferry.bridge.families import Choice, Computed, FuseQKV, Rename, Stack, Transposed
from megaferry.bridge.families.experts import groups
from megaferry.bridge.families.qwen3_next import delta_rules
from megaferry.bridge.families.registry import BUILT_IN
from tiny import FAMILIES, LONG_ROPE, YARN, add_tokenizer, edit_config, edit_tensors, save_tiny
from verifying import first_case, gate, verified

ATTENTION, MLP = "self_attention", "mlp"
LLAMA3 = {"rope_type": "llama3", "factor": 32.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
LLAMA3 |= {"original_max_position_embeddings": 8192}


@dataclass
class Fault:
    """A mistake, and what the evidence must say of it.

    It is planted in the `tensors` or the `config` that the checkpoint is made from, or in the
    `rules` of the family, which then makes it in both directions.
    """

    family: str
    place: tuple | None
    tensors: Callable | None = None
    config: dict | None = None
    rules: dict | None = None
    cause: str | None = None
    named: str | None = None
    model: dict = field(default_factory=dict)
    source: Callable | None = None

    def evidence(self, folder):
        source = add_tokenizer(save_tiny(folder / "source", self.family, **self.model))
        if self.source:
            edit_tensors(source, self.source)
        spoiled = shutil.copytree(source, folder / "spoiled")
        if self.tensors:
            edit_tensors(spoiled, self.tensors)
        if self.config:
            edit_config(spoiled, **self.config)
        with pytest.MonkeyPatch.context() as patch:
            if self.rules:
                patch.setitem(BUILT_IN, self.family, BUILT_IN[self.family].derive(**self.rules))
            return verified(source, AutoBridge.import_ckpt(spoiled, folder / "ckpt"))


def at(layer, name):
    return f"model.layers.{layer}.{name}"


def change(name, how):
    return lambda tensors: tensors.update({name: how(tensors[name])})


def swap(*pairs):
    def edit(tensors):
        for first, second in zip(pairs[::2], pairs[1::2], strict=True):
            tensors[first], tensors[second] = tensors[second], tensors[first]

    return edit


def concatenate_qkv(tensors):
    names = [at(1, f"self_attn.{part}_proj.weight") for part in "qkv"]
    groups = torch.cat([tensors[name] for name in names]).view(2, 4, 24, 64)
    for name, part in zip(names, groups.split([2, 1, 1], dim=1), strict=True):
        tensors[name] = part.reshape(-1, 64)


def interleave_rotary(tensors):
    for name in (at(2, "self_attn.q_proj.weight"), at(2, "self_attn.k_proj.weight")):
        tensors[name] = tensors[name].view(-1, 2, 12, 64).transpose(1, 2).reshape(-1, 64)


def nudge_one(tensor):
    tensor[5, 7] += 0.01
    return tensor


def expert(layer, number, name):
    return at(layer, f"block_sparse_moe.experts.{number}.{name}.weight")


def rope(**parameters):
    return {"rope_parameters": {"rope_type": "default", "rope_theta": 10000} | parameters}


def wrongly(name, settings):
    return {"fields": [Computed((name,), lambda _: settings)]}


SQUARE = {"head_dim": 16}
LONG = {"max_position_embeddings": 131072}
OUTPUT = (None, "output_layer")
FAULTS = {
    "gate and up swapped in one layer": Fault(
        "llama",
        (2, MLP),
        swap(at(2, "mlp.gate_proj.weight"), at(2, "mlp.up_proj.weight")),
        cause="halves swapped",
    ),
    "a square matrix transposed": Fault(
        "llama",
        (1, ATTENTION),
        change(at(1, "self_attn.o_proj.weight"), lambda t: t.T),
        cause="transposed",
        model=SQUARE,
    ),
    "k and v swapped": Fault(
        "llama",
        (3, ATTENTION),
        swap(at(3, "self_attn.k_proj.weight"), at(3, "self_attn.v_proj.weight")),
        cause="k and v",
    ),
    "q, k and v concatenated, not grouped": Fault(
        "llama", (1, ATTENTION), concatenate_qkv, cause="concatenated"
    ),
    "query heads interleaved": Fault(
        "llama",
        (0, ATTENTION),
        change(
            at(0, "self_attn.q_proj.weight"),
            lambda t: t.view(2, 2, 24, 64).transpose(0, 1).reshape(96, 64),
        ),
        cause="heads are interleaved",
    ),
    "rotary halves interleaved": Fault(
        "llama", (2, ATTENTION), interleave_rotary, cause="rotary halves"
    ),
    "two layers' weights exchanged": Fault(
        "llama",
        (1, MLP),
        swap(at(1, "mlp.down_proj.weight"), at(3, "mlp.down_proj.weight")),
        cause="of layer 3",
    ),
    "one element off by 0.01": Fault(
        "llama", (3, MLP), change(at(3, "mlp.down_proj.weight"), nudge_one)
    ),
    "one matrix rounded to bf16": Fault(
        "llama",
        (2, MLP),
        change(at(2, "mlp.down_proj.weight"), lambda t: t.bfloat16().float()),
        cause="rounded to bfloat16",
    ),
    "a NaN": Fault(
        "llama",
        (1, MLP),
        change(at(1, "mlp.up_proj.weight"), lambda t: t.index_fill(0, torch.tensor(3), torch.nan)),
    ),
    "the vocabulary shifted by one row": Fault(
        "llama", (None, "embedding"), change("model.embed_tokens.weight", lambda t: t.roll(1, 0))
    ),
    "the head replaced by the embedding": Fault(
        "llama",
        OUTPUT,
        lambda t: t.update({"lm_head.weight": t["model.embed_tokens.weight"].clone()}),
        cause="word_embeddings",
    ),
    "the final norm left at one": Fault(
        "llama", (None, "final_layernorm"), change("model.norm.weight", torch.ones_like)
    ),
    "a bias dropped": Fault(
        "qwen2", (2, ATTENTION), change(at(2, "self_attn.v_proj.bias"), torch.zeros_like)
    ),
    "one folded into Gemma's norm": Fault(
        "gemma2",
        (1, MLP),
        change(at(1, "pre_feedforward_layernorm.weight"), lambda t: t + 1),
        cause="one was added",
    ),
    "experts permuted": Fault(
        "mixtral",
        (2, MLP),
        swap(*(expert(2, e, w) for w in ("w1", "w2", "w3") for e in (1, 3))),
        cause="[0, 3, 2, 1]",
    ),
    "the router's rows reversed": Fault(
        "mixtral", (1, MLP), change(at(1, "block_sparse_moe.gate.weight"), lambda t: t.flip(0))
    ),
    "the router's bias dropped": Fault(
        "deepseek_v3",
        (2, MLP),
        change(at(2, "mlp.gate.e_score_correction_bias"), torch.zeros_like),
        cause="all zeros",
    ),
    "an expert that is never chosen, zeroed": Fault(
        "glm4_moe",
        (1, MLP),
        change(at(1, "mlp.experts.6.down_proj.weight"), torch.zeros_like),
        source=change(
            at(1, "mlp.gate.e_score_correction_bias"),
            lambda t: t.index_fill(0, torch.tensor(6), -9),
        ),
    ),
    "latent keys and their RoPE part exchanged": Fault(
        "deepseek_v3",
        (3, ATTENTION),
        change(at(3, "self_attn.kv_a_proj_with_mqa.weight"), lambda t: t.roll(8, 0)),
    ),
    "attention sinks dropped": Fault(
        "gpt_oss",
        (1, ATTENTION),
        change(at(1, "self_attn.sinks"), torch.zeros_like),
        cause="all zeros",
    ),
    "norm epsilon 1e-6 for 1e-5": Fault(
        "llama", (0, ATTENTION), config={"rms_norm_eps": 1e-6}, named="layernorm_epsilon"
    ),
    "RoPE base 100,000 for 10,000": Fault(
        "llama", (0, ATTENTION), config=rope(rope_theta=100000), named="rotary_base"
    ),
    "llama3 RoPE factor 8 for 32": Fault(
        "llama",
        (0, ATTENTION),
        config=rope(**LLAMA3 | {"factor": 8.0}),
        named="rope_scaling_factor",
        model=rope(**LLAMA3) | LONG,
    ),
    "YaRN dropped": Fault(
        "qwen2", (0, ATTENTION), config=rope(), named="position_embedding_type", model=rope(**YARN)
    ),
    "the window one too wide": Fault(
        "qwen2", (2, ATTENTION), config={"sliding_window": 9}, named="window_size"
    ),
    "exact GELU for its tanh form": Fault(
        "gpt2", (0, MLP), config={"activation_function": "gelu"}, named="activation_func"
    ),
    "top-k scores not normalized": Fault(
        "qwen3_moe", (0, MLP), config={"norm_topk_prob": False}, named="moe_router_pre_softmax"
    ),
    "three experts a token for two": Fault(
        "mixtral", (0, MLP), config={"num_experts_per_tok": 3}, named="moe_router_topk"
    ),
    "the routed experts' scale dropped": Fault(
        "deepseek_v3",
        (1, MLP),
        config={"routed_scaling_factor": 1.0},
        named="moe_router_topk_scaling_factor",
    ),
    "the final softcap dropped": Fault(
        "gemma2", OUTPUT, config={"final_logit_softcapping": None}, named="final_logit_softcapping"
    ),
    "gate and up swapped, both ways": Fault(
        "llama",
        (0, MLP),
        rules={"layer": {"mlp.linear_fc1.*": Stack("mlp.up_proj.*", "mlp.gate_proj.*")}},
    ),
    "k and v swapped, both ways": Fault(
        "mistral",
        (0, ATTENTION),
        rules={
            "layer": {
                "self_attention.linear_qkv.*": FuseQKV(*(f"self_attn.{x}_proj.*" for x in "qvk"))
            }
        },
    ),
    "a transpose too many, both ways": Fault(
        "llama",
        (0, ATTENTION),
        rules={"layer": {"self_attention.linear_proj.*": Transposed(Rename("self_attn.o_proj.*"))}},
        model=SQUARE,
    ),
    "q and k norms exchanged, both ways": Fault(
        "qwen3",
        (0, ATTENTION),
        rules={
            "layer": {
                f"self_attention.{a}_layernorm.*": Rename(f"self_attn.{b}_norm.*")
                for a, b in ("qk", "kq")
            }
        },
    ),
    "GPT-OSS's gate and up left interleaved, both ways": Fault(
        "gpt_oss",
        (0, MLP),
        rules={
            "layer": {
                "mlp.experts.linear_fc1.weight": Transposed(Rename("mlp.experts.gate_up_proj"))
            }
        },
    ),
    "the window off by one, both ways": Fault(
        "mistral", (0, ATTENTION), rules=wrongly("sliding_window", {"window_size": (8, 0)})
    ),
    "the norm epsilon ignored, both ways": Fault(
        "llama", (0, ATTENTION), rules=wrongly("rms_norm_eps", {"layernorm_epsilon": 1e-6})
    ),
    "the wrong GELU, both ways": Fault(
        "gemma3_text",
        (0, MLP),
        rules={
            "fields": [
                Choice("hidden_activation", {"gelu_pytorch_tanh": {"activation_func": "gelu"}})
            ]
        },
    ),
    "llama3 RoPE ignored, both ways": Fault(
        "llama",
        (0, ATTENTION),
        rules=wrongly("rope_parameters", {"position_embedding_type": "rope"}),
        model=rope(**LLAMA3) | LONG,
    ),
    "Granite's residual multiplier ignored, both ways": Fault(
        "granitemoe", (0, ATTENTION), rules=wrongly("residual_multiplier", {})
    ),
    "expert groups ignored, both ways": Fault(
        "deepseek_v3",
        (1, MLP),
        rules={"fields": [Computed(("n_group", "topk_group"), lambda _: {})]},
    ),
}
MIXER = "mixer"
LONG_PHI = rope(**LONG_ROPE) | {"original_max_position_embeddings": 32, "head_dim": 16}
INDEXER_KEYS = "self_attn.indexer.wk.weight"


def nemotron(layer, name):
    return f"backbone.layers.{layer}.mixer.{name}"


def rows_swapped(first, second, count):
    def edit(tensor):
        order = torch.arange(len(tensor))
        order[first : first + count], order[second : second + count] = (
            torch.arange(second, second + count),
            torch.arange(first, first + count),
        )
        return tensor[order]

    return edit


def constant(**settings):
    return {"constants": settings}


#: Those particular to recurrent layers, indexers, and other norms, positions and routers.
PARTICULAR = {
    "the delta net's norm not stored less one, both ways": Fault(
        "qwen3_5_text",
        (0, ATTENTION),
        rules={"layer": {"self_attention.out_norm.*": Rename("linear_attn.norm.*")}},
    ),
    "one added to the delta net's norm": Fault(
        "qwen3_5_text",
        (2, ATTENTION),
        change(at(2, "linear_attn.norm.weight"), lambda t: t + 1),
        source=change(at(2, "linear_attn.norm.weight"), lambda t: t.bfloat16().float()),
        cause="one was added",
    ),
    "beta and alpha exchanged": Fault(
        "qwen3_5_text",
        (2, ATTENTION),
        swap(at(2, "linear_attn.in_proj_a.weight"), at(2, "linear_attn.in_proj_b.weight")),
        cause="in_proj.weight.alpha",
    ),
    "A_log and dt_bias exchanged": Fault(
        "qwen3_5_moe_text",
        (0, ATTENTION),
        swap(at(0, "linear_attn.A_log"), at(0, "linear_attn.dt_bias")),
        cause="dt_bias",
    ),
    "the convolution's taps reversed": Fault(
        "qwen3_next",
        (2, ATTENTION),
        change(at(2, "linear_attn.conv1d.weight"), lambda t: t.flip(-1)),
    ),
    "Qwen3-Next's projections left interleaved, both ways": Fault(
        "qwen3_next",
        (0, ATTENTION),
        rules={
            "layer": delta_rules(
                "in_proj", {"in_proj_qkvz": "query key value z", "in_proj_ba": "beta alpha"}
            )
        },
    ),
    "queries and their gates not interleaved": Fault(
        "qwen3_5_text",
        (1, ATTENTION),
        change(
            at(1, "self_attn.q_proj.weight"),
            lambda t: t.view(2, 4, 24, 64).transpose(0, 1).reshape(-1, 64),
        ),
    ),
    "a hybrid's second MLP in the place of its first": Fault(
        "qwen3_5_text",
        (0, MLP),
        swap(at(0, "mlp.down_proj.weight"), at(1, "mlp.down_proj.weight")),
        cause="of layer 1",
    ),
    "Mamba's B and C exchanged": Fault(
        "nemotron_h",
        (0, MIXER),
        change(nemotron(0, "in_proj.weight"), rows_swapped(192, 204, 12)),
        cause="in_proj.weight.C",
    ),
    "Mamba's skip connection dropped": Fault(
        "nemotron_h", (0, MIXER), change(nemotron(0, "D"), torch.zeros_like), cause="all zeros"
    ),
    "A stored for its logarithm": Fault(
        "granitemoehybrid", (2, MIXER), change(at(2, "mamba.A_log"), torch.exp)
    ),
    "the convolution's bias dropped": Fault(
        "granitemoehybrid",
        (3, MIXER),
        change(at(3, "mamba.conv1d.bias"), torch.zeros_like),
        cause="all zeros",
    ),
    "one group of Mamba heads for two": Fault(
        "granitemoehybrid",
        (0, MIXER),
        config={"mamba_n_groups": 1, "mamba_d_state": 12},
        named="mamba_state_dim",
    ),
    "Mamba's fixed epsilon, both ways": Fault(
        "nemotron_h",
        (0, MIXER),
        rules=wrongly("layer_norm_epsilon", {"layernorm_epsilon": 1e-5}),
        model={"layer_norm_epsilon": 1e-6},
    ),
    "RoPE in a hybrid that has none, both ways": Fault(
        "nemotron_h", (1, ATTENTION), rules=constant(position_embedding_type="rope")
    ),
    "the latent experts' projection zeroed": Fault(
        "nemotron_h",
        (2, MLP),
        change(nemotron(2, "fc2_latent_proj.weight"), torch.zeros_like),
        cause="all zeros",
    ),
    "Falcon's multipliers on B and C exchanged": Fault(
        "falcon_h1",
        (0, ATTENTION),
        config={"ssm_multipliers": [0.7, 0.9, 1.4, 1.1, 0.5]},
        named="parallel_mamba",
    ),
    "Falcon's multiplier on the gate dropped": Fault(
        "falcon_h1", (0, MLP), config={"mlp_multipliers": [1.0, 0.5]}, named="mlp_multipliers"
    ),
    "the indexer's keys zeroed in part": Fault(
        "glm_moe_dsa",
        (1, ATTENTION),
        change(at(1, INDEXER_KEYS), lambda t: t.index_fill(0, torch.tensor(3), 0)),
    ),
    "the bias of the indexer's norm dropped": Fault(
        "deepseek_v32",
        (2, ATTENTION),
        change(at(2, "self_attn.indexer.k_norm.bias"), torch.zeros_like),
        cause="all zeros",
    ),
    "13 keys a query for 12": Fault(
        "glm_moe_dsa", (0, ATTENTION), config={"index_topk": 13}, named="dsa_indexer_topk"
    ),
    "the indexer's RoPE not interleaved, both ways": Fault(
        "glm_moe_dsa", (0, ATTENTION), rules=constant(dsa_indexer_rope_interleaved=False)
    ),
    "the layers without RoPE inverted": Fault(
        "smollm3",
        (0, ATTENTION),
        config={"no_rope_layers": [0, 1, 0, 0]},
        named="no_rope_freq",
    ),
    "LongRoPE's short factors past its switch": Fault(
        "phi3",
        (0, ATTENTION),
        config=rope(
            **LONG_ROPE | {"long_factor": LONG_ROPE["short_factor"]}, partial_rotary_factor=0.5
        ),
        named="long_rope",
        model=LONG_PHI,
    ),
    "LongRoPE's long factors before its switch": Fault(
        "phi3",
        (0, ATTENTION),
        config=rope(
            **LONG_ROPE | {"short_factor": LONG_ROPE["long_factor"]}, partial_rotary_factor=0.5
        ),
        named="long_rope",
        model=LONG_PHI,
    ),
    "RoPE on halves for neighbours, both ways": Fault(
        "ernie4_5", (0, ATTENTION), rules=constant(rotary_interleaved=False)
    ),
    "the queries' growth dropped": Fault(
        "ministral3",
        (0, ATTENTION),
        config=rope(**FAMILIES["ministral3"]["rope_parameters"] | {"llama_4_scaling_beta": 0.0}),
        named="query_growth",
    ),
    "a parallel block run in sequence": Fault(
        "gpt_neox", (0, MLP), config={"use_parallel_residual": False}, named="parallel_block"
    ),
    "the logits' scale dropped": Fault(
        "cohere2", OUTPUT, config={"logit_scale": 1.0}, named="logits_divisor"
    ),
    "the two norms after attention and the MLP exchanged": Fault(
        "olmo2",
        (1, ATTENTION),
        swap(*(at(1, f"post_{part}_layernorm.weight") for part in ("attention", "feedforward"))),
        cause="linear_fc2.post_layernorm",
    ),
    "the first head's q norm for all": Fault(
        "minimax_m2",
        (2, ATTENTION),
        change(at(2, "self_attn.q_norm.weight"), lambda t: t[:24].repeat(4)),
    ),
    "a sigmoid for the softmax of a router with a bias, both ways": Fault(
        "ernie4_5_moe", (1, MLP), rules=constant(router_softmax=False)
    ),
    "groups ranked as Megatron would, both ways": Fault(
        "deepseek_v2",
        (1, MLP),
        rules={"fields": [groups(best=2)]},
    ),
    "chunks of 11 tokens for 10": Fault(
        "llama4_text",
        (0, ATTENTION),
        config={"attention_chunk_size": 11},
        named="attention_chunk_size",
    ),
    "an expert's output weighed for its input, both ways": Fault(
        "llama4_text", (1, MLP), rules=constant(moe_apply_probs_on_input=False)
    ),
    "a layer's scalar left at one": Fault(
        "gemma4_text", (2, MLP), change(at(2, "layer_scalar"), torch.ones_like)
    ),
    "the values' norm dropped, both ways": Fault(
        "gemma4_text", (0, ATTENTION), rules=constant(weightless_value_norm=False)
    ),
    "the values' scale dropped": Fault(
        "mimo_v2_flash",
        (0, ATTENTION),
        config={"attention_value_scale": None},
        named="value_multiplier",
    ),
}
FAULTS |= PARTICULAR | IMAGE_FAULTS


def table_row(name, fault):
    with tempfile.TemporaryDirectory() as folder:
        evidence = fault.evidence(Path(folder))
    where, cosine = (
        first_case(evidence, "logits").location,
        gate(evidence, "logits").metrics["last_token_cosine"],
    )
    place = where.module if where.layer is None else f"layer {where.layer}, {where.module}"
    failed = ", ".join(gate.name for gate in evidence.gates if gate.status == "failed")
    verdict = "**passes**" if cosine >= 0.99 else "fails"
    return f"| {name} | {fault.family} | {failed} | {place} | {cosine:.4f} {verdict} |\n"


if __name__ == "__main__":
    sys.stdout.writelines(table_row(*item) for item in FAULTS.items())
