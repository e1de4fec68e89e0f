"""Try each contract on the FSDP2 backend, with tiny plugins that keep it and that break it."""

# torch.distributed is loosely typed.
# pyright: reportUnknownMemberType=false

import os
from collections.abc import Callable
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any, Self

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule

from ...profiles.loading import load_profile
from ...profiles.settings import Profile
from ...training.backends.fsdp2.optimizer import Optimizer
from ...training.backends.fsdp2.sharding import shard
from ...training.data.sampler import Sampler
from ...training.faults import ConfigFault, DataFault, Fault, ModelFault, described
from ...training.objectives.own_loss import fields_of
from ...training.plugins import Output, register_dataset, register_model
from ...training.plugins.building import build_model, build_samples
from ...training.plugins.contracts import check_fields, output_of
from ...training.plugins.registry import classes_of
from ..gates.contracts import Trial
from ..reading import line_of

_ID = "contract-trial"
_INPUTS = torch.tensor([[1.0, 2.0], [3.0, -4.0]])


@register_model(_ID)
class _Model(nn.Module):
    """Three blocks, of which the first and the last share a weight."""

    blocks = ("Linear",)

    def __init__(self, built_by: str) -> None:
        super().__init__()
        self.built_by = built_by
        self.first, self.middle, self.last = (nn.Linear(2, 2, bias=False) for _ in range(3))
        self.last.weight = self.first.weight

    @classmethod
    def from_pretrained(cls, _path: Path) -> Self:
        return cls("from_pretrained")

    @classmethod
    def _from_config(cls, _path: Path) -> Self:
        return cls("_from_config")

    def forward(self, inputs: Tensor) -> Output:
        return Output(self.last(self.middle(self.first(inputs))).square().mean())


@register_dataset(_ID)
class _Dataset:
    def __init__(self, _path: Path) -> None:
        self.rows = _INPUTS

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, index: int) -> Tensor:
        return self.rows[index]

    def collate_fn(self, samples: list[Tensor]) -> dict[str, Tensor]:
        return {"inputs": torch.stack(samples)}


class _Broken(Exception):
    """The backend does not behave as a contract says."""


def try_contracts() -> dict[str, Trial]:
    """Try every contract, by topic. This is for a process of its own, which becomes one rank."""
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    store = dist.HashStore()  # pyright: ignore[reportPrivateImportUsage]
    dist.init_process_group("gloo", store=store, rank=0, world_size=1)
    trials = (_loading, _loss, _sharding, _samples, _fields, _ids, _loop)
    found = {trial.__name__.removeprefix("_"): _tried(trial) for trial in trials}
    dist.destroy_process_group()
    return found


def _tried(trial: Callable[[], None]) -> Trial:
    line = line_of(Path(trial.__code__.co_filename), trial.__code__.co_firstlineno)
    try:
        trial()
    except _Broken as error:
        return Trial(line, str(error))
    except Exception as error:
        return Trial(line, f"its trial raised {described(error)}")
    return Trial(line, None)


def _loading() -> None:
    for init, method in (("pretrained", "from_pretrained"), ("random", "_from_config")):
        model: Any = build_model(_profile(f"train.init={init}"))
        _expect(model.built_by == method, f"train.init={init} does not call {method}")
        register = partial(register_model(f"without {method}"), _without(_Model, method))
        _expect_refusal(register, ModelFault, f"a model without {method}")


def _loss() -> None:
    loss = torch.tensor(2.0)
    _expect(output_of(SimpleNamespace(loss=loss)).loss.equal(loss), "the loss is not its .loss")
    _expect_refusal(partial(output_of, (loss,)), ModelFault, "an output without .loss")
    _expect_refusal(partial(output_of, Output(_INPUTS)), ModelFault, "a loss that is not a scalar")


def _sharding() -> None:
    model: Any = build_model(_profile())
    shard(model, _profile())
    units = [name for name, block in model.named_children() if isinstance(block, FSDPModule)]
    _expect(units == ["middle"], f"of three blocks, two of them tied, it shards {units}")
    _expect(model.first.weight is model.last.weight, "sharding unties a weight")


def _samples() -> None:
    samples = build_samples(_profile())
    _expect(len(samples) == len(_INPUTS), "a dataset's length is not the number of samples")
    _expect(samples.batch([1, 0], 0)["inputs"].equal(_INPUTS.flip(0)), "a batch has other items")
    for method in ("__len__", "__getitem__", "collate_fn"):
        register = partial(register_dataset(f"without {method}"), _without(_Dataset, method))
        _expect_refusal(register, DataFault, f"a dataset without {method}")


def _fields() -> None:
    model, samples = build_model(_profile()), build_samples(_profile())
    fields = fields_of(Sampler(samples, range(2), size=2, seed=0).at(1), slice(2))
    check_fields(model, fields)
    _expect(model(**fields).loss.isclose(model(_INPUTS).loss).item(), "forward gets other fields")
    _expect_refusal(partial(check_fields, model, {"other": _INPUTS}), DataFault, "a wrong field")


def _ids() -> None:
    _expect(classes_of(_profile()) == (_Model, _Dataset), "the ids give other classes")
    for wrong in ("model.model_id=unknown", "train.plugin=no_such_plugin"):
        _expect_refusal(partial(classes_of, _profile(wrong)), ConfigFault, wrong)
    _expect_refusal(partial(register_model(_ID), _Model), ConfigFault, "an id registered twice")


def _loop() -> None:
    rate, decay = 0.1, 0.5
    profile = _profile(f"train.lr={rate}", f"train.weight_decay={decay}", "train.clip_grad=0")
    plain, model = build_model(profile), build_model(profile)
    plain(_INPUTS).loss.backward()
    shard(model, profile)
    optimizer = Optimizer(model, profile)
    model(_INPUTS).loss.backward()
    optimizer.finish_gradients(1)
    optimizer.set_rate(rate, 1)
    optimizer.step()
    pairs: Any = zip(plain.parameters(), model.parameters(), strict=True)
    for before, after in pairs:
        # AdamW's first step decays a weight, and moves it by the rate against its gradient.
        expected = before * (1 - rate * decay) - rate * before.grad.sign()
        _expect(after.full_tensor().allclose(expected, atol=1e-5), "a step is not that of AdamW")


def _profile(*overrides: str) -> Profile:
    dataset = (f"data.dataset_param.dataset_type={_ID}", "data.dataset_param.dataset_path=.")
    model = (f"model.model_id={_ID}", "model.model_path=.")
    backend = ("train.backend=fsdp2", f"train.plugin={__name__}")
    return load_profile([], [*backend, *model, *dataset, *overrides])


def _without(plugin: type, method: str) -> type:
    return type("Lacking", (), {name: it for name, it in vars(plugin).items() if name != method})


def _expect(holds: object, otherwise: str) -> None:
    if not holds:
        raise _Broken(otherwise)


def _expect_refusal(call: Callable[[], object], fault: type[Fault], given: str) -> None:
    try:
        call()
    except fault:
        return
    raise _Broken(f"{given} is accepted")
