"""The knowledge gate: what is known of both repositories, and the proof of each claim."""

import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import astuple, is_dataclass
from functools import reduce
from pathlib import Path
from typing import Any

from ...bridge.families.registry import BUILT_IN
from ...training.data.batches import Batch
from ...validation.port_record import Claim, Known, Line, Part, Probe, Similar
from ..generating.target import TargetRepo
from ..reading import Registered, Script, definition, line_of, plugins_in
from ..spec.schema import Named, Spec
from .contracts import CONTRACTS, Trial

_MOST_SIMILAR = 6
_IN_EVERY_NAME = {"weight", "bias", "model", "layer", "layers", "expert"}


def other_plugins(spec: Spec) -> list[Registered]:
    """List the plugins that the target has beside this port's."""
    own = {str(file) for file in TargetRepo(spec).files.values()}
    return [found for found in plugins_in(spec.target_repo_path) if found.line.file not in own]


def claims(spec: Spec, script: Script, probe: Probe | None) -> Iterator[Claim]:
    """State what is known, from the data to the step. Without a probe, that is what can be read."""
    entries = spec.source_entrypoints
    yield from _defined(spec, "data", "samples", entries.dataset, probe)
    if probe:
        yield from _of_data(probe)
    if script.collate:
        used, line = script.collate
        yield _read("data", "samples", f"The script collates with `{used}`.", line, "collate_fn")
    yield from _defined(spec, "model", "loading", entries.model, probe)
    if probe:
        yield from _of_model(probe)
    if script.backward:
        yield _read("config", "loop", "The script calls `backward`.", script.backward, "backward")
    if script.optimizer:
        name, line = script.optimizer
        yield _read("config", "loop", f"The script steps with `{name}`.", line, name)
    for plugin in other_plugins(spec):
        text = f"It registers the {plugin.kind} `{plugin.name}`."
        yield _read("config", "ids", text, plugin.line, "register_").model_copy(
            update={"about": "target"}
        )


def contract_claims(trials: Mapping[str, Trial]) -> Iterator[Claim]:
    """State each of the plugins' contracts, with how its trial went."""
    for topic, (owner, text) in CONTRACTS.items():
        line, failure = trials[topic]
        yield Claim(
            about="contract", owner=owner, topic=topic, text=text, line=line, failure=failure
        )


def refutation(claim: Claim, probe: Known | None) -> str | None:
    """Say why a claim does not check out, if it does not."""
    if claim.failure:
        return claim.failure
    if not (claim.line or claim.probe):
        return "it cites nothing"
    if line := claim.line:
        found = line_of(Path(line.file), line.number).text if Path(line.file).is_file() else ""
        if found != line.text or claim.says not in found:
            return f"{line.file}:{line.number} reads {found!r}"
    if claim.probe and (value := _looked_up(probe, claim.probe)) != claim.value:
        return f"the probe found {claim.probe} to be {value!r}"
    return None


def similar(spec: Spec, probe: Known) -> list[Similar]:
    """Rank our families, the backend's own model and the target's plugins by likeness."""

    def scored(name: str, kind: Any, ours: Iterable[str], theirs: Iterable[str]) -> Similar:
        a, b = _words(ours), _words(theirs)
        return Similar(
            name=name,
            kind=kind,
            score=round(len(a & b) / (len(a | b) or 1), 2),
            shared=sorted(a & b),
        )

    model = probe.model if isinstance(probe, Probe) else probe
    arguments = probe.model.arguments if isinstance(probe, Probe) else probe.fields
    plugins = {p.name: p.arguments for p in other_plugins(spec) if p.kind == "model"}
    plugins["transformers"] = Batch._fields
    cases = [scored(name, "plugin", names, arguments) for name, names in plugins.items()]
    for name, family in BUILT_IN.items():
        rules = [family.layer_prefix, *family.tensors.values(), *family.layer.values()]
        cases.append(scored(name, "family", _texts(rules), model.parameter_names))
    return sorted(cases, key=lambda case: -case.score)[:_MOST_SIMILAR]


def _read(owner: Part, topic: str, text: str, line: Line, says: str) -> Claim:
    return Claim(about="source", owner=owner, topic=topic, text=text, line=line, says=says)


def _probed(probe: Probe, name: str, topic: str, text: str, line: Line | None = None) -> Claim:
    owner, value = CONTRACTS[topic].owner, _looked_up(probe, name)
    return Claim(
        about="source", owner=owner, topic=topic, text=text, line=line, probe=name, value=value
    )


def _defined(
    spec: Spec, owner: Part, topic: str, entry: str, probe: Probe | None
) -> Iterator[Claim]:
    """Claim from the file's text where an entry point is, which what was imported must confirm."""
    file, name = Named.of(entry)
    text = f"The {'dataset' if owner == 'data' else 'model'} is `{name}`."
    if line := definition(spec.source_repo_path / file, name):
        confirmed = {"probe": f"{owner}.defined.file", "value": line.file} if probe else {}
        yield _read(owner, topic, text, line, name).model_copy(update=confirmed)
    elif probe:
        yield _probed(probe, f"{owner}.name", topic, text, getattr(probe, owner).defined)


def _of_data(probe: Probe) -> Iterator[Claim]:
    data = probe.data
    yield _probed(probe, "data.samples", "samples", f"`{data.build}` has {data.samples:,} samples.")
    yield _probed(
        probe, "data.read", "samples", f"{data.read:,} of them collate by `{data.collate}`."
    )
    fields = "; ".join(
        f"`{n}` from `{code}`, as `{data.shapes[n]}`" for n, code in data.fields.items()
    )
    yield _probed(probe, "data.fields", "fields", f"A batch gives {fields}.")


def _of_model(probe: Probe) -> Iterator[Claim]:
    model = probe.model
    built = f"`{model.load}` builds {model.parameters:,} parameters."
    yield _probed(probe, "model.parameters", "loading", built)
    takes = f"`forward` takes `{', '.join(model.arguments) or '**kwargs'}`."
    yield _probed(probe, "model.arguments", "fields", takes, model.forward)
    yield _probed(
        probe, "model.loss", "loss", f"It returns `{model.output}`; the loss is `{model.loss}`."
    )
    yield _probed(
        probe,
        "first_loss",
        "loss",
        f"On one batch that is {probe.first_loss:.4f}, and it has a gradient.",
    )
    if model.blocks:
        yield _probed(
            probe, "model.blocks", "sharding", f"Its layers are of `{', '.join(model.blocks)}`."
        )
    if model.tied:
        tied = "; ".join(" = ".join(names) for names in model.tied)
        yield _probed(probe, "model.tied", "sharding", f"It ties `{tied}`.")


def _looked_up(probe: Known | None, name: str) -> Any:
    return reduce(lambda record, field: getattr(record, field, None), name.split("."), probe)


def _texts(value: Any) -> Iterator[str]:
    """Yield the names of the tensors in some rules."""
    if isinstance(value, str):
        yield value
    elif is_dataclass(value) and not isinstance(value, type):
        yield from _texts(astuple(value))
    elif isinstance(value, Iterable):
        for member in value:  # pyright: ignore[reportUnknownVariableType]
            yield from _texts(member)


def _words(names: Iterable[str]) -> set[str]:
    return {word for name in names for word in re.findall("[a-z]+", name.lower())} - _IN_EVERY_NAME
