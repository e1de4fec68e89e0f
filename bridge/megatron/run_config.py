"""`run_config.yaml`: the model's settings as Megatron-Bridge and Megatron-LM store them."""

from dataclasses import fields
from pathlib import Path
from typing import Any, cast

import yaml

from ...common import limits
from ...profiles.reading import FAST_LOADER, parse_yaml
from ..architecture import Architecture
from ..formats.files import DamagedError, read_header_file
from .arguments import LAYER_SPEC, STACK_SPEC

FILE = "run_config.yaml"
_BRIDGE = "megatron.bridge.models"
_PRECISION_FLAGS = {"bfloat16": "bf16", "float16": "fp16"}
# Classes that build a stock model from these settings and nothing else.
_PLAIN_MODELS = (
    "BridgeGPTModelConfig",
    "BridgeGPTMLAModelConfig",
    "GPTModelConfig",
    "GPTModelProvider",
    "HybridModelConfig",
    "HybridModelProvider",
    "MambaModelProvider",
    "MLAModelProvider",
)
_SPEC_FIELDS = ("transformer_layer_spec", "hybrid_stack_spec", "mamba_stack_spec")
_PLAIN_SPECS = (
    ".default_layer_spec",
    ".local_layer_spec",
    ".transformer_engine_layer_spec",
    ".get_gpt_decoder_block_spec",
    ".get_transformer_block_with_experimental_attention_variant_spec",
    ".get_default_hybrid_stack_spec",
    ".get_default_mamba_stack_spec",
)


def write(model: Architecture, dtype: str) -> bytes:
    """Return the file with which Megatron-Bridge loads a checkpoint."""
    latent = "MLA" if model.multi_latent_attention else ""
    arguments = model.model_arguments()
    arguments["seq_length"] = arguments.pop("max_sequence_length")
    transformer = {
        "_target_": f"{_BRIDGE}.transformer_config.{latent}TransformerConfig",
        **model.config_arguments(),
        **model.yarn_attributes(),
        "params_dtype": {"_target_": f"torch.{dtype}", "_call_": False},
        **({_PRECISION_FLAGS[dtype]: True} if dtype in _PRECISION_FLAGS else {}),
    }
    described = {
        "_builder_": f"{_BRIDGE}.gpt.gpt_builder.GPTModelBuilder",
        "_target_": f"{_BRIDGE}.gpt.model_config.BridgeGPT{latent}ModelConfig",
        **arguments,
        "transformer": transformer,
    }
    if model.hybrid_layer_pattern:
        described["_builder_"] = f"{_BRIDGE}.hybrid.HybridModelBuilder"
        described["_target_"] = f"{_BRIDGE}.hybrid.HybridModelConfig"
        # Without `_args_`, the loader would take the function for a dataclass.
        described["hybrid_stack_spec"] = {
            "_target_": STACK_SPEC,
            "_args_": [],
            **model.own_layers(),
        }
    elif model.needs_own_layers:
        spec = {"_target_": LAYER_SPEC, "_partial_": True, **model.own_layers()}
        described["transformer_layer_spec"] = spec
    # Without these, both loaders would look for an optimizer and random state.
    saved = {"save_optim": False, "save_rng": False, "fully_parallel_save": False}
    return yaml.safe_dump({"model": described, "checkpoint": saved}, sort_keys=False).encode()


def read(path: Path) -> tuple[dict[str, Any], str | None]:
    """Return a file's settings under Megatron's names, and any class or spec that they omit."""
    try:
        content = parse_yaml(read_header_file(path, limits.YAML_BYTES), path, FAST_LOADER)
        described, tokenizer = dict(content["model"]), dict(content.get("tokenizer") or {})
        stated: dict[str, Any] = described | dict(described.get("transformer") or {})
    except (yaml.YAMLError, KeyError, TypeError, ValueError) as error:
        raise DamagedError(f"{path} does not describe a model: {error}") from error

    given = next(filter(None, (described.get(name) for name in _SPEC_FIELDS)), None)
    custom, spec = None, _target(given)
    if not str(described.get("_target_")).endswith(_PLAIN_MODELS):
        custom = str(described.get("_target_"))
    elif isinstance(given, dict) and (
        spec == STACK_SPEC or (spec == LAYER_SPEC and "_partial_" in given)
    ):
        stated |= cast("dict[str, Any]", given)
    elif spec and not spec.endswith(_PLAIN_SPECS):
        custom = spec
    # Megatron-LM writes the padded size here.
    if stated.get("vocab_size") == tokenizer.get("padded_vocab_size"):
        stated["vocab_size"] = tokenizer.get("vocab_size")
    if "seq_length" in stated:
        stated["max_sequence_length"] = stated["seq_length"]
    if activation := _target(stated.get("activation_func")):
        stated["activation_func"] = activation.rpartition(".")[2]
    # Megatron-Bridge writes null for the attributes that a model does not use.
    optional = {field.name for field in fields(Architecture) if field.default is None}
    keep = optional | {"q_lora_rank"}
    return {
        name: value for name, value in stated.items() if value is not None or name in keep
    }, custom


def _target(value: Any) -> str | None:
    named = cast("dict[str, Any]", value).get("_target_") if isinstance(value, dict) else value
    return None if named is None else str(named)
