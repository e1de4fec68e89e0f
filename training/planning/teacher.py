"""Find a run's teacher, and refuse one that cannot teach this student."""

from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from ...bridge.architecture import Architecture
from ...bridge.convert.exporting import find_target
from ...bridge.hf import hub
from ...bridge.hf.config import HFConfig
from ...bridge.hf.source import open_source, preview_source, read_config
from ...bridge.megatron.checkpoint import open_checkpoint
from ...bridge.plan import Plan
from ...bridge.tensors import TensorStore
from ...common.errors import InputError
from ...common.fingerprints import Snapshot
from ...profiles.settings import Profile
from ..data.sources import Prepared
from ..data.vocabulary import Vocabulary, transformers_config
from .digests import checkpoint_digest, known_by


@dataclass(frozen=True)
class Teacher:
    """A teacher whose weights may not have been fetched yet."""

    source: hub.Location | Path
    digest: str

    def fetched(self) -> Path:
        """Return its folder, with the weights."""
        if isinstance(self.source, Path):
            return self.source
        hub.download(self.source)
        return self.source.folder

    def config(self, profile: Profile) -> HFConfig:
        """Map its config, and check its tensors as far as they can be had."""
        if isinstance(self.source, Path):
            return find_target(open_checkpoint(self.source), None, profile.convert).config
        if found := preview_source(self.source, profile.convert):
            found.check()
        return read_config(self.source, profile.convert)


def config_of(model: str, profile: Profile) -> HFConfig:
    """Map the config of a model or of a checkpoint."""
    if hub.is_checkpoint(path := Path(model).expanduser()):
        return find_target(open_checkpoint(path), None, profile.convert).config
    return read_config(hub.locate(model), profile.convert)


def teacher_model(profile: Profile) -> Architecture | None:
    """Return the teacher's architecture, if there is one. `find_teacher` refuses a bad one."""
    with suppress(InputError):
        return config_of(name, profile).architecture if (name := profile.distill.teacher) else None
    return None


def find_teacher(profile: Profile, student: Vocabulary, data: Prepared) -> Teacher | None:
    """Return the teacher of a run that distills.

    Raises:
        InputError: It does not exist, or does not suit the student or the data.
    """
    if not (name := profile.distill.teacher):
        return None
    if data.has_images:
        raise InputError("a teacher is not shown images", "Give distillation data without any.")
    if hub.is_checkpoint(path := Path(name).expanduser()):
        target = find_target(opened := open_checkpoint(path), None, profile.convert)
        assets, teacher = target.assets, Teacher(opened.folder, checkpoint_digest(opened, target))
    else:
        hub.download(location := hub.locate(name), weights=False)
        if not (location.revision or hub.has_weights(location.folder)):
            raise InputError(f"the teacher {name} has no weights", "Give a whole model.")
        weights = (f for glob in ("*.safetensors", "*.bin") for f in location.folder.glob(glob))
        seen = Snapshot.of({*weights, *hub.assets(location.folder)})
        assets, teacher = (
            hub.read_assets(location.folder),
            Teacher(location, known_by(location, seen)[0]),
        )
    words = Vocabulary(assets, 0, Profile())
    config = transformers_config(words.config).get_text_config()
    _check_tokens(name, student, words, config.vocab_size)
    if (
        0
        < (longest := getattr(config, "max_position_embeddings", None) or 0)
        < profile.train.seq_len
    ):
        raise InputError(
            f"train.seq_len={profile.train.seq_len} exceeds the teacher's {longest}", "Lower it."
        )
    return teacher


def _check_tokens(name: str, student: Vocabulary, teacher: Vocabulary, size: int) -> None:
    # transformers adds a token or two by the type of model, which neither has ever seen.
    if student.assets.get("tokenizer.json", b"") == teacher.assets.get("tokenizer.json"):
        return
    ours, theirs = (
        w.tokenizer.get_vocab() if w.tokenizer else dict[str, int]() for w in (student, teacher)
    )
    if not (ours and theirs):
        problem = None if size == student.size else f"it has {size:,} tokens, not {student.size:,}"
    elif differing := [t for t in ours | theirs if ours.get(t) != theirs.get(t)]:
        token = min(differing, key=lambda t: (ours | theirs)[t])
        problem = (
            f"{token!r:.40} is {theirs.get(token, 'unknown')} to it and "
            f"{ours.get(token, 'unknown')} to the student, and {len(differing):,} differ in all"
        )
    else:
        problem = None
    if problem:
        raise InputError(
            f"the teacher {name} has another vocabulary: {problem}",
            "Give distill.teacher a model with the student's tokenizer.",
        )


def open_teacher(folder: Path, profile: Profile) -> tuple[HFConfig, Plan, TensorStore]:
    """Return a teacher's config, and its weights under Megatron's keys. Nothing is converted."""
    if hub.is_checkpoint(folder):
        config = find_target(opened := open_checkpoint(folder), None, profile.convert).config
        return config, (plan := config.plan()), opened.weights(plan)
    source = open_source(hub.locate(folder), profile.convert)
    return source.config, source.plan, source.plan.as_megatron(source.store)
