"""Megatron-LM's arguments: the flags for a model, and the settings in a checkpoint's `args`."""

import json
import shlex
from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Any

from ..architecture import Architecture

#: In each iteration's folder.
FLAGS_FILE = "megatron_args.sh"
#: Hands `--spec` the settings that no flag can.
LAYERS_VARIABLE = "MEGAFERRY_LAYERS"
LAYER_SPEC = "megaferry.bridge.model.spec.layer_spec"
#: The same for a `HybridModel`: a function of the settings, and what it returns without any.
STACK_SPEC, STACK = (
    "megaferry.bridge.model.hybrid.stack_spec",
    "megaferry.bridge.model.hybrid.STACK",
)

# Settings whose argument has another name, and the flags that differ from their argument's name.
_ARGUMENTS = {
    "max_sequence_length": "max_position_embeddings",
    "num_moe_experts": "num_experts",
    "rope_scaling": "use_rope_scaling",
    "seq_len_interpolation_factor": "rotary_seq_len_interpolation_factor",
    "yarn_rotary_scaling_factor": "rotary_scaling_factor",
    "yarn_mscale": "mscale",
    "yarn_mscale_all_dim": "mscale_all_dim",
}
_FLAGS = {
    "layernorm_epsilon": "--norm-epsilon",
    "layernorm_zero_centered_gamma": "--apply-layernorm-1p",
    "dsa_indexer_rotate_activation": "--no-dsa-indexer-rotate-activation",
    "dsa_indexer_weights_proj_use_quantization": "--no-dsa-indexer-weights-proj-use-quantization",
    "add_bias_linear": "--disable-bias-linear",
    "yarn_correction_range_round_to_int": "--no-yarn-correction-range-round-to-int",
}
# Each activation and whether it is gated, with the argument that selects the pair.
_ACTIVATIONS = {
    ("gelu", False): None,
    ("silu", True): "swiglu",
    ("quick_gelu", True): "quick_geglu",
    ("squared_relu", False): "squared_relu",
}
_WITHOUT_FLAG = ("softmax_scale", "beta_fast", "beta_slow")
_STOCK_SPECS = ("", "local", "megatron.core.models.hybrid.hybrid_layer_specs.hybrid_stack_spec")
#: What our layer spec may have set, so that a checkpoint's arguments cannot be believed on it.
SET_BY_SPEC = (
    *_WITHOUT_FLAG,
    "activation_func",
    "gated_linear_unit",
    "rotary_base",
    "seq_len_interpolation_factor",
)
# Always said, because Megatron-LM's default is another than Megatron-Core's, or none.
_ALWAYS = (
    "position_embedding_type",
    "rope_type",
    "q_lora_rank",
    "kv_lora_rank",
    "rotary_scaling_factor",
    "mscale_all_dim",
    "layernorm_epsilon",
    "rotary_base",
)


@dataclass(frozen=True)
class Launch:
    """How to build a model in Megatron-LM.

    Attributes:
        flags: The model's flags.
        environment: Variables that the flags need.
        layer_spec: The importable layer spec, where flags alone would compute something else.
    """

    flags: list[str]
    environment: dict[str, str]
    layer_spec: str | None

    def __str__(self) -> str:
        variables = [f"{name}={shlex.quote(value)}" for name, value in self.environment.items()]
        script = "pretrain_hybrid.py" if self.layer_spec == STACK else "pretrain_gpt.py"
        return " ".join([*variables, "torchrun ...", script, shlex.join(self.flags)])

    def script(self) -> bytes:
        """Return the content of `FLAGS_FILE`."""
        lines = [
            '# Source this in bash, and give Megatron-LM "${MODEL_ARGS[@]}". Format 1.',
            *(f"export {name}={shlex.quote(value)}" for name, value in self.environment.items()),
            f"MODEL_ARGS=({shlex.join(self.flags)})",
        ]
        return "".join(f"{line}\n" for line in lines).encode()


def launch_of(model: Architecture) -> Launch:
    """Return Megatron-LM's flags for a model, with a layer spec for whatever they cannot say."""
    settings, rest = model.megatron_arguments(), model.own_layers()
    settings.pop("is_hybrid_model", None)  # Megatron-LM infers it from the pattern.
    flags: list[str] = []
    activation = (settings.pop("activation_func"), settings.pop("gated_linear_unit"))
    if activation not in _ACTIVATIONS:
        rest |= {"activation_func": activation[0], "gated_linear_unit": activation[1]}
    elif selector := _ACTIVATIONS[activation]:
        flags.append(_flag(selector))
    if not settings.pop("share_embeddings_and_output_weights"):
        flags.append("--untie-embeddings-and-output-weights")
    if model.num_query_groups != model.num_attention_heads:
        flags.append("--group-query-attention")
    # Megatron-LM takes the base and the linear factor as whole numbers only.
    for name in ("rotary_base", "seq_len_interpolation_factor"):
        if (value := settings[name]) is not None:
            if value == int(value):
                settings[name] = int(value)
            else:
                rest[name] = settings.pop(name)

    defaults = {field.name: field.default for field in fields(Architecture)}
    for name, value in settings.items():
        if value == defaults.get(name) and name not in _ALWAYS:
            continue
        flag = _FLAGS.get(name) or _flag(_ARGUMENTS.get(name, name))
        if name in _WITHOUT_FLAG:
            rest[name] = value
        elif isinstance(value, bool):
            flags.append(flag)
        elif name == "hybrid_layer_pattern":  # It may start with a dash.
            flags.append(f"{flag}={value}")
        elif value is not None:
            flags += [flag, _spelled(value)]

    if not rest and not model.needs_own_layers:
        return Launch(flags, {}, None)
    variables = {LAYERS_VARIABLE: json.dumps(rest, separators=(",", ":"))}
    spec = STACK if model.hybrid_layer_pattern else LAYER_SPEC
    return Launch([*flags, "--spec", *spec.rsplit(".", 1)], variables, spec)


def _flag(argument: str) -> str:
    return f"--{argument.replace('_', '-')}"


def _spelled(value: Any) -> str:
    return str(value).replace(" ", "").strip("()")


def settings_in(args: Mapping[str, Any]) -> tuple[dict[str, Any], str | None]:
    """Return the settings in a checkpoint's `args`, and the custom layer spec if there is one."""
    stated = {name: value for name, value in args.items() if value is not None}
    for field in fields(Architecture):
        argument = _ARGUMENTS.get(field.name, field.name)
        if argument in stated:
            stated[field.name] = stated[argument]
        elif (argument in args and field.default is None) or field.name == "q_lora_rank":
            stated[field.name] = None
    for old, name in (
        ("norm_epsilon", "layernorm_epsilon"),
        ("apply_layernorm_1p", "layernorm_zero_centered_gamma"),
    ):
        if old in stated:
            stated[name] = stated[old]
    if "untie_embeddings_and_output_weights" in args:
        tied = not args["untie_embeddings_and_output_weights"]
        stated["share_embeddings_and_output_weights"] = tied
    if args.get("group_query_attention") is False and "num_attention_heads" in stated:
        stated["num_query_groups"] = stated["num_attention_heads"]
    if args.get("use_rotary_position_embeddings"):
        stated["position_embedding_type"] = "rope"
    if "swiglu" in args:
        chosen = (
            pair for pair, selector in _ACTIVATIONS.items() if selector and args.get(selector)
        )
        stated["activation_func"], stated["gated_linear_unit"] = next(chosen, ("gelu", False))

    spec = ".".join(map(str, args.get("spec") or ()))
    return stated, None if spec in _STOCK_SPECS else spec
