"""LoRA and DoRA on a model of transformers, through peft."""

# peft and transformers are loosely typed.
# pyright: reportUnknownMemberType=false, reportUnknownVariableType=false

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from ....bridge.boxes import whole
from ....profiles.settings import Profile
from ...faults import ModelFault, blaming
from ..adapters import (
    PREFIX,
    ROWS,
    TOKENS,
    choose,
    first_values,
    initial_a,
    peft_config,
    token_config,
)
from .causal import components_of, vision_of


def with_adapters(
    model: Any, profile: Profile, tokens: Sequence[int] = ()
) -> tuple[Any, dict[str, Any]]:
    """Freeze a model and adapt it, as the Megatron backend would. Also return peft's config."""
    import peft

    names = _chosen(model, profile)
    transposed = any(
        isinstance(model.get_submodule(name), Conv1D)
        for name in names.values()
        if not name.endswith(".base_layer")
    )
    entries = peft_config(names, profile, transposed=transposed, exact=bool(vision_of(model)))
    embedding, head = model.get_input_embeddings(), model.get_output_embeddings()
    tables = [embedding] if head.weight is embedding.weight else [embedding, head]
    entries |= token_config((name for name, m in model.named_modules() if m in tables), tokens)
    with blaming(ModelFault, "adding adapters with peft", "Name other linears in lora.targets."):
        adapted = peft.get_peft_model(model, peft.LoraConfig(**entries))
    for name in names.values():
        down = model.get_submodule(name).lora_A["default"].weight
        drawn = initial_a(name, down.shape[1], len(down), profile.train.seed)
        down.data.copy_(torch.from_numpy(drawn))
    if profile.lora.init:
        first = first_values(profile.lora.init)
        for key, tensor in by_peft_name(model.state_dict(), entries).items():
            first.read_into(key, whole(tensor.shape), tensor.numpy())
    return adapted, entries


def check_targets(model: Any, profile: Profile) -> None:
    """Refuse `lora.targets` that name no linear."""
    _chosen(model, profile)


def _chosen(model: Any, profile: Profile) -> dict[str, str]:
    head, kinds = model.get_output_embeddings(), (nn.Linear, Conv1D)
    names = [name for name, m in model.named_modules() if isinstance(m, kinds) and m is not head]
    components = components_of(model)
    names = [name for name in names if components.get(f"{name}.weight", "language") == "language"]
    if any("experts" in name for name, _ in model.named_parameters()):
        # peft takes the MLP's names for those of the fused experts, in every layer.
        names = [name for name in names if "attn" in name or "attention" in name]
    # A state-space mixer's kernel reads the weights of its other linears, past any adapter.
    mixers = {name for name, module in model.named_modules() if hasattr(module, "A_log")}
    names = [name for name in names if name.rpartition(".")[0] not in mixers or "in_proj" in name]
    shapes = {name: tuple(weight.shape) for name, weight in model.named_parameters()}
    experts = (
        n
        for n in shapes
        if ".experts." in n and len(shapes[n]) == 3 and components[n] == "language"
    )
    weights = (*(f"{name}.weight" for name in names), *experts)
    return choose({name: shapes[name] for name in weights if name in shapes}, profile)


def by_peft_name(state: Mapping[str, Tensor], config: Mapping[str, Any]) -> dict[str, Tensor]:
    """Pick the adapters out of a state dict, under the keys that an iteration gives them."""
    found: dict[str, Tensor] = {}
    for key, tensor in state.items():
        name = key.removeprefix("model.base_model.model.").removesuffix(".default.weight")
        if ".lora_" in name:
            found[PREFIX + name + ("" if "magnitude" in name else ".weight")] = tensor
        elif name.removesuffix(f".{ROWS}.default") in config.get(TOKENS, ()):
            found[PREFIX + name.removesuffix(".default")] = tensor
    return found
