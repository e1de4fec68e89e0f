"""The models and datasets that plugins have registered, by id."""

import importlib
import sys
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ...profiles.settings import Profile
from ..faults import ConfigFault, DataFault, Fault, ModelFault, blaming
from .contracts import DATASET_METHODS, MODEL_METHODS
from .importing import import_file


@dataclass(frozen=True)
class _Registry:
    kind: str
    setting: str
    methods: tuple[str, ...]
    broken: type[Fault]
    unknown: type[Fault]
    classes: dict[str, Any] = field(default_factory=dict[str, Any])

    def add[C: type](self, name: str, plugin: C) -> C:
        if name in self.classes:
            places = " and by ".join(map(_place, (self.classes[name], plugin)))
            raise ConfigFault(
                f"the {self.kind} id {name!r} is registered twice, by {places}",
                "Give one of them another id, or take it out of train.plugin.",
            )
        if missing := [method for method in self.methods if not hasattr(plugin, method)]:
            raise self.broken(
                f"the {self.kind} {_place(plugin)} has no {' and no '.join(missing)}",
                f"Add it. A {self.kind} offers {', '.join(self.methods)}.",
            )
        self.classes[name] = plugin
        return plugin

    def find(self, name: str | None) -> Any:
        if not self.classes:
            raise ConfigFault(
                f"{self.setting} is {name!r}, and nothing in train.plugin registers a {self.kind}",
                f"Add the file that registers the {self.kind} to train.plugin.",
            )
        if name not in self.classes:
            raise self.unknown(
                f"{self.setting} is {name!r}, and train.plugin registers {', '.join(self.classes)}",
                f"Set {self.setting} to one of those, or add its file to train.plugin.",
            )
        return self.classes[name]


_MODELS = _Registry("model", "model.model_id", MODEL_METHODS, ModelFault, ConfigFault)
_DATASETS = _Registry(
    "dataset", "data.dataset_param.dataset_type", DATASET_METHODS, DataFault, DataFault
)


def register_model[C: type](model_id: str) -> Callable[[C], C]:
    """Register a class of model under the id that `model.model_id` names."""
    return lambda plugin: _MODELS.add(model_id, plugin)


def register_dataset[C: type](dataset_type: str) -> Callable[[C], C]:
    """Register a class of dataset under the id that `data.dataset_param.dataset_type` names."""
    return lambda plugin: _DATASETS.add(dataset_type, plugin)


def has_plugins() -> bool:
    """Tell whether any model or dataset is registered."""
    return bool(_MODELS.classes or _DATASETS.classes)


def load_plugin(name: str, fault: type[Fault] = ConfigFault) -> None:
    """Import an entry of `train.plugin`: a file, or an installed module."""
    if name.endswith(".py") and not Path(name).is_file():
        raise ConfigFault(f"train.plugin names {name}, which is not a file", "Correct the path.")
    with blaming(fault, f"importing the plugin {name}", "Fix it, or correct train.plugin."):
        import_file(Path(name)) if name.endswith(".py") else importlib.import_module(name)


def classes_of(profile: Profile) -> tuple[Any, Any]:
    """Import a profile's plugins, and return the classes of its model and its dataset."""
    for name in profile.train.plugin:
        load_plugin(name)
    dataset_type = profile.data.dataset_param.dataset_type
    return _MODELS.find(profile.model.model_id), _DATASETS.find(dataset_type)


def _place(plugin: type) -> str:
    file = getattr(sys.modules.get(plugin.__module__), "__file__", plugin.__module__)
    return f"{file}:{plugin.__name__}"
