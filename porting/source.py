"""The source's own code, run by the expressions that the probe finds, without any plugin."""

import re
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import nn

from ..training import plugins
from ..training.data.sampler import Samples
from ..training.data.seeding import seed_all
from ..training.faults import DataFault, Fault, ModelFault, blaming
from ..training.plugins.building import joined, trainable
from .spec.schema import Named

_MODEL = "Fix the source or its weights. hints.model.args gives its loader more arguments."
_DATA = "Fix the source or its data. hints.dataset.args gives the dataset more arguments."


class SourceCode:
    """A repository's files, imported, and the names under which expressions find them.

    Attributes:
        modules: Each such name's file.
    """

    def __init__(self, root: Path, modules: Mapping[str, str] | None = None) -> None:
        self.root, self.modules = root, dict[str, str]()
        self._names: dict[str, Any] = {name: getattr(plugins, name) for name in plugins.__all__}
        self._names["torch"] = torch
        for file in (modules or {}).values():
            self.module(file, ModelFault)

    def module(self, file: str, fault: type[Fault]) -> str:
        """Import a file, and return its name."""
        name = re.sub(r"\W|^(?=\d)", "_", file)
        with blaming(fault, f"importing {file}", "Fix the source, so that this file imports."):
            self._names[name] = plugins.import_source(self.root, file)
        self.modules[name] = file
        return name

    def named(self, entry: str, fault: type[Fault]) -> tuple[str, Any]:
        """Import an entry point. Return the expression for it, and what it is."""
        file, name = Named.of(entry)
        code = f"{self.module(file, fault)}.{name}"
        with blaming(fault, f"looking up {entry}", "Correct the entry in the spec."):
            return code, self.run(code)

    def run(self, code: str, /, **values: Any) -> Any:
        """Evaluate an expression that the probe has composed. The plugins get the same ones."""
        return eval(code, self._names | values)

    def model(self, code: str, path: Path, extra: Mapping[str, Any], seed: int) -> nn.Module:
        """Load the model."""
        seed_all(seed)
        with blaming(ModelFault, f"loading the model from {path}", _MODEL):
            model = self.run(code, path=path, extra=dict(extra))
        return trainable(model, code)

    def dataset(
        self, code: str, path: Path, image_root: Path | None, extra: Mapping[str, Any], seed: int
    ) -> Any:
        """Build the dataset of one path."""
        seed_all(seed)
        with blaming(DataFault, f"building the dataset from {path}", _DATA):
            return self.run(code, path=path, image_root=image_root, extra=dict(extra))

    def samples(self, datasets: Sequence[Any], collate: str) -> Samples:
        """Join datasets, with the expression that collates their samples."""
        return joined(datasets, partial(self._collate, collate, datasets[0]))

    def fields(self, codes: Mapping[str, str], batch: Any) -> dict[str, Any]:
        """Take the model's inputs from a batch."""
        with blaming(DataFault, "taking the fields of a batch", "Give every sample all fields."):
            return {name: self.run(code, batch=batch) for name, code in codes.items()}

    def _collate(self, code: str, dataset: Any, samples: list[Any]) -> Any:
        return self.run(code, samples=samples, dataset=dataset)
