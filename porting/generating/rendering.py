"""The text of the plugins and of the profile, and the adaptations that the model's can take."""

import json
import os
import re
from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal

import yaml
from jinja2 import Environment, FileSystemLoader, StrictUndefined, Template

from ...validation.evidence import FailedCase
from ...validation.port_record import Known, Probe, Recording
from ..spec.schema import Spec
from .target import TargetRepo

type Fresh = Literal["constructor", "skipping_weights", "redrawn"]

_FRESH: dict[Fresh, str] = {
    "constructor": "its constructor",
    "skipping_weights": "its loader with load_state_dict turned off",
    "redrawn": "its loader, then reset_parameters",
}
_HELPERS = ("read_config", "redrawn", "skipping_weights", "with_weights")
_SAMPLES_PER_RANK = 2


@dataclass(frozen=True)
class Adaptation:
    """The choices for a model that only the gates can settle.

    Attributes:
        fresh: How it is built without its weights.
        blocks: The classes that are sharded one by one.
    """

    fresh: Fresh
    blocks: tuple[str, ...]

    def __str__(self) -> str:
        shards = (
            f"each {' and '.join(self.blocks)} is a shard" if self.blocks else "it is one shard"
        )
        return f"{shards}; fresh weights come from {_FRESH[self.fresh]}"


def adaptations(spec: Spec, probe: Known) -> list[Adaptation]:
    """List a model's adaptations, the best first."""
    if isinstance(probe, Recording):
        given = spec.hints.model.blocks
        shardings = [tuple(probe.blocks), ()] if given is None else [given]
        return [Adaptation("redrawn", blocks) for blocks in dict.fromkeys(shardings)]
    ways: list[Fresh] = [w for w in _FRESH if w != "constructor" or probe.model.from_config]
    shardings = [tuple(probe.model.blocks), *([()] if spec.hints.model.blocks is None else [])]
    return [Adaptation(way, blocks) for way in ways for blocks in dict.fromkeys(shardings)]


def after(failure: FailedCase, tried: Adaptation, known: list[Adaptation]) -> Adaptation | None:
    """Return the next adaptation that could fix a failure, if there is one."""
    later = known[known.index(tried) + 1 :] if failure.owner == "model" else []
    if failure.location.field == "_from_config":
        return next((other for other in later if other.blocks == tried.blocks), None)
    whole = replace(tried, blocks=())
    return whole if failure.gate == "parity" and whole in later else None


def model_plugin(spec: Spec, probe: Known, adaptation: Adaptation) -> str:
    """Write the model's plugin."""
    if isinstance(probe, Recording):
        return _recorded("model", spec, probe, blocks=repr(adaptation.blocks).replace("'", '"'))
    model, data = probe.model, probe.data
    fresh = model.from_config if adaptation.fresh == "constructor" else f"{adaptation.fresh}("
    code = f"{model.load} {model.loss} {fresh}"
    helpers = [name for name in _HELPERS if re.search(rf"(?<![\w.]){name}\(", code)]
    return _render(
        "model",
        spec,
        probe,
        code,
        ["Output", "Wrapper", "register_model", *helpers],
        entry=spec.source_entrypoints.model,
        fresh=adaptation.fresh,
        blocks=repr(adaptation.blocks).replace("'", '"'),
        arguments=", ".join(f"{name}={name}" for name in data.fields if name not in data.for_loss),
    )


def data_plugin(spec: Spec, probe: Known) -> str:
    """Write the dataset's plugin."""
    if isinstance(probe, Recording):
        return _recorded("data", spec, probe)
    code, entry = f"{probe.data.build} {probe.data.collate}", spec.source_entrypoints.dataset
    return _render("data", spec, probe, code, ["register_dataset"], entry=entry)


def profile(spec: Spec, learning_rate: float | None, recording: Recording | None = None) -> str:
    """Write the profile that trains the plugins."""
    name, assets, files = spec.model_identity.name, spec.runtime_assets, TargetRepo(spec).files
    paths, ranks = [*map(str, assets.dataset_path)], spec.acceptance.world_size
    extras = spec.sealed_arguments()
    dataset = {
        "dataset_type": name,
        "dataset_path": paths if len(paths) > 1 else paths[0],
        **({"image_root": str(assets.image_root)} if assets.image_root else {}),
        "extra": extras["data.dataset_param.extra"],
    }
    batches = {"global_batch": _SAMPLES_PER_RANK * ranks}
    if recording:
        shares = recording.shares(ranks) * recording.accumulation
        batches = {"global_batch": shares, "micro_batch": 1, "clip_grad": recording.clip}
    settings = {
        "model": {
            "model_id": name,
            "model_path": str(assets.model_path),
            "extra": extras["model.extra"],
        },
        "data": {"dataset_param": dataset},
        "train": {
            "backend": "fsdp2",
            "plugin": [str(files["model"]), str(files["data"])],
            "steps": spec.acceptance.steps,
            **batches,
            **({"lr": learning_rate} if learning_rate else {}),
        },
        "parallel": {"dp": ranks},
    }
    return yaml.safe_dump(settings, sort_keys=False, allow_unicode=True, width=1000)


def _render(
    owner: Literal["model", "data"],
    spec: Spec,
    probe: Probe,
    code: str,
    imported: Iterable[str],
    **values: Any,
) -> str:
    used = {n: file for n, file in probe.modules.items() if re.search(rf"\b{n}\.", code)}
    return _template(owner, owner, spec).render(
        values | {"entry": _literal(values["entry"].replace("\\", "/"))[1:-1]},
        modules={name: _literal(file) for name, file in used.items()},
        imported=sorted([*imported, "import_source"]),
        code=code,
        model=probe.model,
        data=probe.data,
    )


def _recorded(owner: Literal["model", "data"], spec: Spec, found: Recording, **values: str) -> str:
    return _template(f"recorded_{owner}", owner, spec).render(
        values,
        found=found,
        literal=_literal,
        command=spec.source_entrypoints.command,
        data_file=TargetRepo(spec).files["data"].name,
    )


def _template(name: str, owner: Literal["model", "data"], spec: Spec) -> Template:
    templates = Environment(
        loader=FileSystemLoader(Path(__file__).parent / "templates"),
        undefined=StrictUndefined,
        trim_blocks=True,
        keep_trailing_newline=True,
    )
    source = os.path.relpath(spec.source_repo_path, TargetRepo(spec).files[owner].resolve().parent)
    shared = {"id": _literal(spec.model_identity.name), "source": _literal(source)}
    return templates.get_template(f"{name}.py.jinja", globals=shared)


def _literal(text: object) -> str:
    return json.dumps(text, ensure_ascii=False)
