"""The adapter's part of the `export` gate: peft merges it into the weights that `hf/` holds."""

# peft and transformers are not fully typed.
# pyright: reportUnknownMemberType=false, reportUnknownVariableType=false
# pyright: reportUnknownArgumentType=false

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import peft
import torch
from safetensors import safe_open
from torch import Tensor, nn

from ...bridge.convert.exporting import find_target
from ...bridge.megatron.checkpoint import Checkpoint
from ...bridge.model.live import to_torch
from ...bridge.plan import View
from ...bridge.tensors import read
from ...training.backends.adapters import WEIGHTS
from ..evidence import FailedCase, Findings, Location, within
from ..models.pretrained import auto_class, config_of, runs_own_code
from ..subject import Subject

# In roundings of a weight's type: one of the base, one of the sum, and DoRA's scaling of both.
# In fp32, the order in which a product's terms are summed counts for more.
_ROUNDINGS = {torch.float32: 64, torch.bfloat16: 2, torch.float16: 16}


def with_adapter(exported: Findings, subject: Subject, adapter: Path, base: Checkpoint) -> Findings:
    """Extend the `export` gate, which has held the merged model against the trained checkpoint.

    Args:
        exported: That gate.
        subject: The merged model and the trained checkpoint.
        adapter: The exported adapter.
        base: The checkpoint that it adapts.
    """
    errors = dict(_errors(subject, adapter, base))
    cases = [
        FailedCase(
            gate="export",
            owner="model",
            location=Location(tensor=name),
            symptom=f"peft's merge of the adapter differs from the exported {name}, "
            f"by {error:.3g} times what rounding explains",
            fix_actions=[f"Remove {adapter} and run the command again."],
            recheck_command=subject.recheck_command,
        )
        for name, error in errors.items()
        if not within(error, 1)
    ][:1]
    (gate,) = exported.gates
    worst = float(torch.tensor(list(errors.values())).max())
    extended = {
        "status": "failed" if cases else gate.status,
        "metrics": gate.metrics | {"adapter_error": worst},
        "limits": gate.limits | {"adapter_error": 1},
    }
    return exported.model_copy(
        update={
            "gates": [gate.model_copy(update=extended)],
            "failed_cases": exported.failed_cases + cases,
        }
    )


def _errors(subject: Subject, adapter: Path, base: Checkpoint) -> Iterator[tuple[str, float]]:
    """Merge one linear at a time, so that no model is held. Yield each error over its limit."""
    source = subject.source
    # An adapter names modules, and some files name or fuse their weights otherwise.
    plan, exported = source.config.plan(loaded=True), source.plan.as_megatron(source.store)
    merged = View(exported, plan.to_hf, plan.as_hf(exported.tensors))
    # It has fewer rows, if tokens were added.
    before = find_target(base, None, subject.profile.convert).config.plan(loaded=True)
    weights = base.weights(before)
    original = View(weights, before.to_hf, before.as_hf(weights.tensors))
    config, trusted = config_of(subject, source.location.folder), runs_own_code(subject)
    with torch.device("meta"):
        hollow = auto_class(subject, config).from_config(
            config, dtype=torch.float32, trust_remote_code=trusted
        )
    for module in hollow.modules():
        # peft puts an adapter on its linear's device. These are on the CPU, and take no memory.
        for name, parameter in list(module.named_parameters(recurse=False)):
            setattr(module, name, nn.Parameter(torch.zeros(()).expand(parameter.shape), False))
    model: Any = peft.PeftModel.from_pretrained(
        hollow, adapter, low_cpu_mem_usage=True, torch_device="cpu"
    )
    with safe_open(adapter / WEIGHTS, "pt") as file:
        strays = {*file.keys()} ^ {
            *peft.get_peft_model_state_dict(model, save_embedding_layers=False)
        }
    yield from ((name, torch.inf) for name in sorted(strays))
    if strays:
        return

    layers = {
        f"{name.removesuffix('.base_layer')}.{getattr(module, 'parameter_name', 'weight')}": module
        for name, module in model.base_model.model.named_modules()
        if isinstance(module, peft.tuners.lora.LoraLayer)
    }
    layers |= {
        f"{name}.weight": module.token_adapter
        for name, module in model.base_model.model.named_modules()
        if isinstance(module, peft.utils.other.TrainableTokensWrapper)
    }
    for name in plan.hf:
        found = to_torch(read(merged, name))
        expected = to_torch(read(original, name)).float()
        if layer := layers.get(name):
            added = expected.new_zeros(len(found) - len(expected), *expected.shape[1:])
            expected = _merged(layer, torch.cat([expected, added]))
        # bf16 training rounds, even where the export is then widened.
        trained = getattr(torch, subject.profile.train.dtype)
        rounding = max(torch.finfo(kind).eps * _ROUNDINGS[kind] for kind in (trained, found.dtype))
        scale = (expected.abs() + expected.abs().mean()).clamp(min=torch.finfo(torch.float32).tiny)
        yield name, float(((found.float() - expected).abs() / scale).max()) / rounding


@torch.no_grad()
def _merged(layer: Any, weight: Tensor) -> Tensor:
    if hasattr(layer, "parameter_name"):  # All experts of a layer.
        return weight + layer.get_delta_weight("default")
    linear = layer.float().get_base_layer()
    hollow, linear.weight = linear.weight, nn.Parameter(weight, requires_grad=False)
    layer.merge()
    merged, linear.weight = linear.weight.data, hollow
    return merged
