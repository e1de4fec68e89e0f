"""What the gates of a port cannot settle."""

from collections.abc import Iterator
from typing import Literal

from ...validation.port_record import DataFacts, ModelFacts, Part, Probe, Risk
from ..reading import Script
from ..spec.schema import Spec
from .knowledge import other_plugins


def risks(spec: Spec, script: Script, probe: Probe) -> list[Risk]:
    """Name the risks that are known before anything is generated."""
    return [*_of_model(probe.model), *_of_data(spec, probe.data), *_of_config(spec, script)]


def guesses(spec: Spec, probe: Probe) -> list[str]:
    """Say what was guessed, where no hint and no script has told it."""
    hints, model, data = spec.hints, probe.model, probe.data
    named = {name: f'batch["{name}"]' for name in data.fields}
    fields = [
        f"{n} is {code}"
        for n, code in data.fields.items()
        if n not in hints.dataset.fields and code != named[n]
    ]
    found = {
        f"the model is built by {model.load}": not (
            hints.model.loader or hints.model.config or hints.model.args
        ),
        f"the loss is {model.loss}, with no other term": hints.model.loss is None,
        " and ".join(fields): fields,
    }
    return [f"it is a guess that {text}" for text, is_guessed in found.items() if is_guessed]


def _of_model(model: ModelFacts) -> Iterator[Risk]:
    if model.untrained and not model.has_weights:
        text = "`model_path` holds no weights, so the model starts from random ones."
        yield _risk("model", "high", text, "Give it the weights, unless that is meant.")
    elif model.untrained:
        text = f"{len(model.untrained)} parameters start afresh, as the hints allow."
        yield _risk("model", "low", text, "Train long enough for them.")
    if not model.splits:
        text = (
            "The loss of a batch does not follow from those of its parts, as with dropout, batch "
            "statistics or a contrastive loss. So the source is given the ranks' micro-batches and "
            "seeds, and micro-batches of another size give other losses."
        )
        yield _risk("model", "medium", text, "Fix `train.micro_batch` in runs that you compare.")
    if not model.blocks:
        text = "No layers are sharded one by one, so each rank gathers the whole model in a step."
        action = "For a large model, name the classes of its layers in `hints.model.blocks`."
        yield _risk("model", "medium", text, action)


def _of_data(spec: Spec, data: DataFacts) -> Iterator[Risk]:
    if data.guessed:
        text = f"`{', '.join(data.guessed)}` was matched to a field by its place alone."
        action = "Check the data plugin's fields, and confirm them with `hints.dataset.fields`."
        yield _risk("data", "high", text, action)
    if data.unused:
        text = f"The model is not given the field `{', '.join(data.unused)}`."
        yield _risk("data", "low", text, "If it needs that, add `hints.dataset.fields`.")
    if spec.runtime_assets.image_root and "image_root" not in data.build:
        text = "No argument of the dataset was found to take `image_root`."
        action = "If one does, give it `{image_root}` in `hints.dataset.args`."
        yield _risk("data", "medium", text, action)
    if data.read < data.samples:
        text = f"The probe read {data.read:,} of {data.samples:,} samples."
        yield _risk("data", "low", text, "A bad one among the rest stops training, and is named.")


def _of_config(spec: Spec, script: Script) -> Iterator[Risk]:
    if script.optimizer and not script.optimizer[0].startswith("Adam"):
        text = f"The source trains with {script.optimizer[0]}, and megaferry with AdamW."
        yield _risk("config", "medium", text, "Choose `train.lr` anew.")
    for plugin in other_plugins(spec):
        if plugin.name == spec.model_identity.name:
            text = f"`{plugin.line.file}` registers the {plugin.kind} `{plugin.name}` too."
            yield _risk("config", "medium", text, "Never list both in `train.plugin`.")
    text = (
        "The training script is read and not run. Its schedule, its batch size and any terms that "
        "it adds to the loss are not carried over."
    )
    yield _risk("config", "low", text, "Compare it with the profile.")


def _risk(owner: Part, severity: Literal["low", "medium", "high"], text: str, action: str) -> Risk:
    return Risk(phase="knowledge", owner=owner, severity=severity, text=text, action=action)
