"""Shard a model with `fully_shard`, block by block, over a mesh that may have replicas."""

# torch.distributed is loosely typed.
# pyright: reportUnknownMemberType=false, reportUnknownVariableType=false

from collections import Counter
from collections.abc import Iterable
from typing import Any, cast

import torch
import torch.distributed as dist
from torch import nn
from torch.autograd.graph import register_multi_grad_hook
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FSDPModule, MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor
from torch.utils._pytree import tree_leaves

from ....common.device import device
from ....profiles.settings import Profile
from ...faults import ModelFault
from ...objectives.base import TokenLosses
from ...plugins.contracts import output_of, unwrapped
from .own_rows import OwnRows


def shard(model: nn.Module, profile: Profile, own: OwnRows | None = None) -> None:
    """Shard a model in place. From then on it returns a tuple, such as an `Output`."""
    _check_same_on_all_ranks(model)
    if own:
        own.hollow_out()
    replicas, ranks = profile.fsdp.replicas, dist.get_world_size()
    sizes = {"replicate": replicas} if replicas > 1 else {}
    sizes["shard"] = ranks // replicas
    mesh = init_device_mesh(device().type, tuple(sizes.values()), mesh_dim_names=tuple(sizes))
    half = torch.bfloat16 if profile.train.precision == "bf16" else None
    # A scalar has no axis to cut. Each rank keeps it, and the optimizer averages its gradient.
    scalars = {parameter for parameter in model.parameters() if not parameter.dim()}
    options: dict[str, Any] = {
        "mesh": mesh,
        "mp_policy": MixedPrecisionPolicy(param_dtype=half, reduce_dtype=torch.float32),
        "ignored_params": scalars,
    }
    for scalar in scalars:
        scalar.data = scalar.data.to(device())

    def make_unit(module: nn.Module, **more: Any) -> None:
        # Ranks that use different parameters would otherwise add up unrelated gradients.
        reduces_unused = hasattr(FSDPModule, "set_reduce_scatter_unused_params")
        if ranks > 1 and not reduces_unused:  # torch 2.11 lacks it.
            module.register_forward_hook(_give_gradients_to_all)
        unit: Any = fully_shard(module, **options, **more)
        if reduces_unused:
            unit.set_reduce_scatter_unused_params(True, recurse=False)

    # Inner blocks first, or the outer ones would take their parameters.
    for name, block in reversed((blocks := blocks_of(model)).items()):
        if profile.train.compile:
            block.forward = torch.compile(block.forward)
        if profile.parallel.recompute == "full":
            model.set_submodule(name, block := checkpoint_wrapper(block))
        make_unit(block, reshard_after_forward=profile.fsdp.reshard_after_forward)
    # Before FSDP2's own hook, which finds tensors in a tuple but not in just any object.
    model.register_forward_hook(_as_tuple)
    make_unit(model)
    if profile.train.compile and not blocks:
        inner = unwrapped(model)
        inner.forward = torch.compile(inner.forward)
    if own:
        own.fill(model, new_magnitudes=not profile.lora.init)


def _as_tuple(_model: nn.Module, _arguments: object, result: object) -> object:
    return result if isinstance(result, TokenLosses) else output_of(result)


def _give_gradients_to_all(unit: nn.Module, _arguments: object, result: object) -> None:
    """Have a unit's gathered parameters begin its backward pass with gradients of zero."""
    gathered = [p for p in unit.parameters() if p.requires_grad and not isinstance(p, DTensor)]

    def fill(_: object) -> None:
        for parameter in gathered:
            if parameter.grad is None:
                parameter.grad = torch.zeros_like(parameter)

    outputs = [leaf for leaf in tree_leaves(result) if isinstance(leaf, torch.Tensor)]
    register_multi_grad_hook(outputs, fill, mode="any")


def blocks_of(model: nn.Module) -> dict[str, nn.Module]:
    """Find the modules of the classes in a model's `blocks`.

    One that shares a parameter with a module outside it is left out: tied weights must lie in one
    unit, or they would be trained as two.
    """
    wanted: object = getattr(model, "blocks", ())
    if not isinstance(wanted, tuple):  # A model may have layers of that name.
        return {}
    uses = _uses(model)
    modules = cast("Iterable[tuple[str, nn.Module]]", model.named_modules())
    return {
        name: module
        for name, module in modules
        if name
        and type(module).__name__ in wanted
        and all(uses[parameter] == count for parameter, count in _uses(module).items())
    }


def _uses(module: nn.Module) -> Counter[int]:
    return Counter(id(p) for _, p in module.named_parameters(remove_duplicate=False))


def _check_same_on_all_ranks(model: nn.Module) -> None:
    own: list[object] = [each.detach().flatten()[:4].tolist() for each in model.parameters()]
    everyone: list[str] = [""] * dist.get_world_size()
    dist.all_gather_object(everyone, repr(own))
    if len(set(everyone)) > 1:
        raise ModelFault(
            "the ranks built different weights from the same seed",
            "Have the model draw from the global generator of torch, numpy or Python.",
        )
