"""What the gates `functional` and `reliability` try. Each runs in a process of its own."""

import logging
from collections.abc import Callable, Generator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import nn

from ...common.errors import InputError
from ...profiles.settings import Profile
from ...training.backends.fsdp2.backend import plugin_files
from ...training.data.sampler import Sampler, Samples
from ...training.faults import ConfigFault, DataFault, Fault, ModelFault, blaming
from ...training.objectives.own_loss import fields_of
from ...training.plugins import Script, register_model
from ...training.plugins.building import build_model, build_samples
from ...training.plugins.contracts import check_fields, output_of
from ...training.plugins.registry import classes_of, load_plugin
from ...validation.port_record import Check, Known, Probe, Recording
from ..probing.losses import shown
from ..subject import Port, note_checks
from ..untouched import refuse_writes
from .batches import same

_log = logging.getLogger(__name__)
_UNKNOWN = "no_such_option"
_DATASET = "data.dataset_param"
_KEPT = "Add the lines that make a batch to those that the data plugin keeps."


class _Trial:
    """Notes each check before it starts, so that one which ends the process is known too."""

    def __init__(self, gate: str, subject: Port) -> None:
        refuse_writes(subject.spec.source_repo_path)
        self._gate, self._checks = gate, list[Check]()

    @contextmanager
    def that(self, fault: type[Fault], subject: str, text: str) -> Generator[None]:
        check = Check(gate=self._gate, owner=fault.owner, subject=subject, text=text, passed=False)
        note_checks(Path(), [*self._checks, check])
        with blaming(fault, f"checking that {text.replace('`', '')}", "Fix the plugin."):
            yield
        self._checks.append(check.model_copy(update={"passed": True}))
        note_checks(Path(), self._checks)
        _log.info("ok: %s", text)


def functional(subject: Port, recording: Recording | None = None) -> None:
    """Check that the plugins register and build, and that the profile agrees with them."""
    trial, files = _Trial("functional", subject), subject.target.files
    with trial.that(ConfigFault, "profile", "the profile is valid, and what it names exists"):
        profile = subject.profile()
    listed = [file.resolve() for file in plugin_files(profile)]
    for fault in (ModelFault, DataFault):
        if files[fault.owner].resolve() in listed:
            with trial.that(fault, "train.plugin", f"the {fault.owner} plugin imports"):
                load_plugin(str(files[fault.owner]), fault)
    agree = f"`model.model_id`, `{_DATASET}.dataset_type` and `train.plugin` agree"
    with trial.that(ConfigFault, "train.plugin", agree):
        dataset = classes_of(profile)[1]
    if recording:
        with trial.that(DataFault, "dataset_path", "the kept lines give the whole loop's batches"):
            _check_kept_lines(dataset.script, len(recording.losses))
    with trial.that(ModelFault, "from_pretrained", "the model builds"):
        model = build_model(profile)
    with trial.that(DataFault, "dataset_path", "the dataset builds, and has samples"):
        samples = build_samples(profile)
    with trial.that(DataFault, "collate_fn", "a batch has the fields that `forward` takes"):
        check_fields(model, fields := _first_batch(samples, profile))
    if recording:
        with trial.that(DataFault, "dataset_path", "the plugin's batches are like the script's"):
            _check_batches(samples, profile, recording)
    if recording and recording.unwritten and not subject.target.is_edited("model"):
        with trial.that(ModelFault, "loss", "the script's loss can be written down"):
            raise ModelFault(
                f"the script's loss cannot be derived, because {recording.unwritten}",
                f"Fill in `loss` in the `forward` of {files['model']}, and port again to prove it.",
            )
    with trial.that(ModelFault, "loss", "the model returns a finite `.loss` with a gradient"):
        _check_learns(model, fields)


def reliability(subject: Port, probe: Known) -> None:
    """Try other and really bad settings on the plugins."""
    trial = _Trial("reliability", subject)
    with trial.that(ConfigFault, "profile", "an unknown key in a strict section is refused"):
        for key in (f"{section}.{_UNKNOWN}" for section in ("model", "data", _DATASET, "train")):
            _refused(lambda key=key: subject.profile({key: 1}), key, ConfigFault)
    if isinstance(probe, Probe):
        _try_loading(trial, subject, probe)
    else:
        with trial.that(
            DataFault, "dataset_path", "a step's batch is the same when it is read again"
        ):
            _check_repeats(build_samples(profile := subject.profile()), profile)
    _try_mistakes(trial, subject)


def _try_loading(trial: _Trial, subject: Port, probe: Probe) -> None:
    profile = subject.profile()
    path = profile.data.dataset_param.dataset_path[0]

    def changed(key: str, value: Any) -> Profile:
        return subject.profile({key: value})

    with trial.that(DataFault, "dataset_path", "`dataset_path` may be a string or a list"):
        forms = (path, [path], [path, path])
        one, listed, twice = (build_samples(changed(f"{_DATASET}.dataset_path", f)) for f in forms)
        fields = _first_batch(one, profile)
        if not same(fields, _first_batch(listed, profile)) or len(twice) != 2 * len(one):
            raise DataFault(
                "the same path, read again, gives other samples",
                "Have the dataset draw from the global generator of torch, numpy or Python.",
            )
    for group, build, swallows in (
        ("model", build_model, probe.model.takes_any_option),
        (_DATASET, build_samples, probe.data.takes_any_option),
    ):
        with trial.that(ConfigFault, f"{group}.extra", f"a key under `{group}.extra` is passed on"):
            extended = changed(f"{group}.extra.{_UNKNOWN}", 1)
            if not swallows:  # The source's refusal shows that the key has reached it.
                _refused(lambda b=build, p=extended: b(p), _UNKNOWN, ConfigFault)
    with trial.that(ModelFault, "from_pretrained", "`from_pretrained` gives a model that learns"):
        _check_learns(loaded := build_model(changed("train.init", "pretrained")), fields)
    with trial.that(
        ModelFault, "_from_config", "`_from_config` gives its like, with fresh weights"
    ):
        _check_learns(fresh := build_model(changed("train.init", "random")), fields)
        _check_fresh(fresh, loaded, has_weights=probe.model.has_weights)


def _try_mistakes(trial: _Trial, subject: Port) -> None:
    mistakes: Sequence[tuple[type[Fault], str, str]] = (
        (ConfigFault, "model.model_id", "no_such_id"),
        (ConfigFault, "train.plugin", "no_such_plugin.py"),
        (ConfigFault, "model.model_path", "no_such_path"),
        (DataFault, f"{_DATASET}.dataset_type", "no_such_type"),
        (DataFault, f"{_DATASET}.dataset_path", "no_such_path"),
    )
    for fault, key, value in mistakes:
        with trial.that(fault, key, f"a wrong `{key}` is refused, with what to do"):
            _refused(lambda k=key, v=value: classes_of(subject.profile({k: v})), value, fault)
    with trial.that(ConfigFault, "model.model_id", "an id cannot be registered twice"):
        name, plugin = str(subject.profile().model.model_id), classes_of(subject.profile())[0]
        _refused(lambda: register_model(name)(plugin), name, ConfigFault)


def _first_batch(samples: Samples, profile: Profile, step: int = 1) -> Any:
    size = profile.train.global_batch if samples.in_order else 2
    draws = Sampler(samples, range(len(samples)), size=size, seed=profile.train.seed)
    return fields_of(draws.at(step), slice(1 if samples.in_order else None))


def _check_kept_lines(script: Script, steps: int) -> None:
    for step, theirs in enumerate(script.batches_of_whole(steps), start=1):
        ours = script.batches(step)
        if len(ours) != len(theirs) or not all(map(same, ours, theirs)):
            raise DataFault(
                f"at step {step} the whole loop has other batches",
                f"{_KEPT} A generator of the script's own needs a seed.",
            )


def _check_batches(samples: Samples, profile: Profile, recording: Recording) -> None:
    """Hold the plugin's own to the types and ranks of the script's. Theirs may be random."""
    batches = [_first_batch(samples, profile, step + 1) for step in range(len(recording.losses))]
    for name, recorded in recording.shapes.items():
        for found in (shown(batch.get(name)) for batch in batches):
            if (found.partition("[")[0], found.count(",")) != (
                recorded.partition("[")[0],
                recorded.count(","),
            ):
                raise DataFault(f"its {name} is {found}, and the script's {recorded}", _KEPT)
    if recording.batches_differ and all(same(batches[0], other) for other in batches[1:]):
        raise DataFault("it gives one batch again and again, and the script does not", _KEPT)


def _check_repeats(samples: Samples, profile: Profile) -> None:
    first, _, again = (_first_batch(samples, profile, step) for step in (2, 8, 2))
    if not same(first, again):
        raise DataFault(
            "the script, run again, gives other batches, so ranks would not agree on them",
            "Have it draw from the global generator of torch, numpy or Python, or seed its own.",
        )


def _check_learns(model: nn.Module, fields: Any) -> None:
    loss = output_of(model(**fields)).loss
    if not (loss.requires_grad and loss.isfinite()):
        problem = "has no gradient" if loss.isfinite() else f"is {loss.item()}"
        raise ModelFault(f"the model's .loss {problem}", "Return the source's loss unchanged.")
    loss.backward()  # pyright: ignore[reportUnknownMemberType]
    with torch.no_grad():
        output_of(model.eval()(**fields))


def _check_fresh(fresh: nn.Module, loaded: nn.Module, *, has_weights: bool) -> None:
    ours, theirs = dict(fresh.named_parameters()), dict(loaded.named_parameters())
    remedy = "Have _from_config in the model's plugin build the model without loading weights."
    if {n: p.shape for n, p in ours.items()} != {n: p.shape for n, p in theirs.items()}:
        raise ModelFault("_from_config and from_pretrained give different parameters", remedy)
    if has_weights and all(parameter.equal(theirs[name]) for name, parameter in ours.items()):
        raise ModelFault("_from_config gives the pretrained weights", remedy)


def _refused(attempt: Callable[[], object], word: str, fault: type[Fault]) -> None:
    """Have something fail, with an error that names the mistake and has a remedy."""
    try:
        attempt()
    except InputError as error:
        if word in error.cause and error.remedy:
            return
        raise fault(
            f"the error for {word} does not name it: {error.cause}", "Fix the plugin."
        ) from error
    raise fault(
        f"{word} was accepted, and had no effect",
        "Have the plugin pass **extra on to the source, and drop nothing.",
    )
