"""Check a Megatron-Core job and lay it out, before any rank starts."""

import logging
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, override

from ....bridge.convert.exporting import Target, find_target
from ....bridge.hf import hub
from ....bridge.hf.source import Source, assets_of, preview_source, read_config
from ....bridge.megatron.checkpoint import open_checkpoint
from ....common.errors import InputError
from ....common.fingerprints import Snapshot, key, stamp
from ....profiles.settings import Profile
from ....profiles.stored import fingerprint
from ...data.sources import Prepared, prepare_data
from ...data.vocabulary import Vocabulary
from ...job import DATA, MODEL, MODEL_FILES, Job
from ...planning.checks import (
    check_stages,
    check_teacher,
    check_training,
    outgrown_depths,
    trained_depths,
    trained_model,
    with_defaults,
)
from ...planning.digests import checkpoint_digest, known_by, weights_digest
from ...planning.fitting import layout_warnings
from ...planning.layout import choose_layout
from ...planning.schedule import with_steps
from ...planning.start import RANDOM
from ...planning.teacher import Teacher, find_teacher
from ..adapters import adapted_modules
from ..base import Backend, Inputs, Start, required
from ..freezing import frozen_sources
from .prediction import first_weights

if TYPE_CHECKING:
    from ...objectives.base import Objective
    from ..learner import Learner

_log = logging.getLogger(__name__)


class Megatron(Backend):
    """Starts from a checkpoint, or from a model or a config that is imported first."""

    uses_bridge = True

    @override
    def check(self, model: str | None, profile: Profile) -> Start:
        path = Path(model := required(model)).expanduser()
        name, is_random = model.partition("@")[0], profile.train.init == "random"
        if hub.is_checkpoint(path):
            if is_random:
                raise _would_discard(path)
            opened = open_checkpoint(path)
            source, seen = opened.folder, opened.seen
            target = find_target(opened, None, profile.convert)
            check_training(trained_model(target.config, profile), profile)
            starts = [checkpoint_digest(opened, target), key(stamp(seen.files))]
        else:
            source = hub.locate(model)
            config = read_config(source, profile.convert)
            check_training(trained_model(config, profile), profile)
            names: list[str] = []
            if is_random:
                if config.vision:
                    raise InputError(
                        "train.init=random cannot make a vision tower under Megatron-Core",
                        "Set train.backend=fsdp2, or convert.text_only=true.",
                    )
                seen = Snapshot.of(hub.text_assets(source.folder))
                starts = [key("random", profile.train.seed, f) for f in known_by(source, seen)]
            else:
                name, seen = source.name, Snapshot()
                if found := _checked_weights(source, profile):
                    config, names, seen = found.config, [*found.store.tensors], found.seen
                starts = [fingerprint("import", profile, name, f) for f in known_by(source, seen)]
            hub.download(source, weights=False)
            target = Target(config, assets_of(source, config), names)
        check_stages(target.config, profile)
        for warning in _layout_warnings(target, profile):  # Before a long download.
            _log.warning("%s", warning)
        profile, data = with_defaults(target.config.architecture, profile), profile.data
        # The default text is never bad, so loading the tokenizer for it can wait.
        lora = profile.lora.targets or profile.lora.init
        own = data.path or data.validation or profile.train.add_tokens or lora
        is_plain = profile.train.objective == "next_token" and not profile.train.epochs
        tokens, digests = None, ()
        is_plain &= not (profile.train.freeze or profile.train.mtp_weight or data.image_options)
        if own or not is_plain:
            _, tokens, teacher = _tokens(target, profile)
            if target.names or is_random:
                _depths(target, profile, tokens)
            profile, taught = with_steps(profile, tokens), [teacher.digest] if teacher else []
            digests = (tokens.digest(), tokens.held_out_digest(), *taught)
        formerly = starts[1], tokens.digest() if tokens else ()
        return Start(name, source, profile, starts[0], digests, formerly, seen, tokens)

    @override
    def inputs(self, start: Path, profile: Profile) -> Inputs:
        opened = open_checkpoint(start)
        target = find_target(opened, None, profile.convert)
        profile = with_defaults(target.config.architecture, profile)
        layout = check_training(trained_model(target.config, profile), profile)
        if profile.train.init == "random" and RANDOM not in str(opened.record):
            raise _would_discard(opened.folder)
        words, data, teacher = _tokens(target, profile)
        warnings = [*data.warnings, *_layout_warnings(target, profile)]
        warnings += outgrown_depths(profile, target.config.prediction_depths(target.names))
        data = data.model_copy(update={"warnings": warnings})
        digests = {DATA: data.digest(), MODEL: weights_digest(opened, target.config.plan())}
        digests[MODEL_FILES] = checkpoint_digest(opened, target)
        inputs = Inputs(opened.folder, with_steps(profile, data), layout, words, data, digests)
        depths = _depths(target, profile, data)
        if depths:
            first_weights(target.config.plan_with_prediction(target.names), opened.carried)
        return replace(inputs, prediction_depths=depths).taught_by(teacher)

    @override
    def learner(self, job: Job, objective: "Objective[Any]", steps_done: int) -> "Learner":
        from .learner import MegatronLearner

        return MegatronLearner(job, objective, steps_done)


BACKEND = Megatron()


def _checked_weights(location: hub.Location, profile: Profile) -> Source | None:
    """Check the tensors' headers, as far as they can be had without the weights."""
    if source := preview_source(location, profile.convert):
        source.check()
    elif not location.revision:
        raise InputError(
            f"{location.name} has no weights", f"It needs one of: {', '.join(hub.WEIGHT_FILES)}."
        )
    if source and source.files:
        source.check_tied()
    return source


def _tokens(target: Target, profile: Profile) -> tuple[Vocabulary, Prepared, Teacher | None]:
    """Do all that needs a config and a tokenizer, but no weights. The tokens go to the cache."""
    if profile.train.adapts:
        adapted_modules(target.config.plan(loaded=True), profile)
    words = Vocabulary(target.assets, target.config.architecture.vocab_size, profile)
    data = prepare_data(profile, words)
    if profile.train.freeze:
        frozen_sources(target.config, target.names, profile.train, has_images=data.trains_on_images)
    if teacher := find_teacher(profile, words, data):
        layout = choose_layout(target.config.architecture, profile)
        check_teacher(teacher.config(profile).architecture, profile, layout)
    return words, data, teacher


def _layout_warnings(target: Target, profile: Profile) -> Iterator[str]:
    profile = with_defaults(model := trained_model(target.config, profile), profile)
    return layout_warnings(model, profile, choose_layout(model, profile))


def _depths(target: Target, profile: Profile, data: Prepared) -> int:
    present = target.config.prediction_depths(target.names)
    return trained_depths(profile, present, has_images=data.has_images)


def _would_discard(checkpoint: Path) -> InputError:
    return InputError(
        f"train.init=random would discard the weights of {checkpoint}",
        "Give a model's folder or Hub id instead; its config is enough.",
    )
