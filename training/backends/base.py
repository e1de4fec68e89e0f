"""What the commands, the flows and the launcher ask of a backend. None of it imports torch."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ...bridge.hf import hub
from ...bridge.megatron.layouts import Layout
from ...common.errors import InputError
from ...common.fingerprints import Snapshot
from ...profiles.settings import Profile
from ..data.sources import Prepared
from ..data.vocabulary import Vocabulary
from ..job import TEACHER, Job
from ..planning.teacher import Teacher

if TYPE_CHECKING:
    from ..objectives.base import Objective
    from .learner import Learner


@dataclass(frozen=True)
class Start:
    """What a job starts from, as far as it can be checked without weights.

    Attributes:
        name: What its default run folder is named after.
        source: A Hugging Face model, or else files that the ranks read as they are.
        profile: The settings, with the model's defaults.
        fingerprint: Changes with the content of the model's files, and with a plugin's code.
        data_digest: Changes with the user's data.
        formerly: Those two as format 1 has them, by which its runs are found.
        seen: The model's files, as they were when they were digested.
        data: The user's tokens, if there are any.
    """

    name: str
    source: hub.Location | Path
    profile: Profile
    fingerprint: str
    data_digest: object
    formerly: tuple[str, object]
    seen: Snapshot = field(default_factory=Snapshot)
    data: Prepared | None = None


@dataclass(frozen=True)
class Inputs:
    """All that a job is made of, once the model is at hand.

    Attributes:
        start: The model's files.
        profile: The settings, with the model's defaults.
        layout: How it is spread over ranks.
        words: The config and tokenizer of a language model.
        data: Its tokens. A plugin's dataset is read by the ranks.
        digests: Tell this model and this data from others, wherever their files lie.
        teacher: The files of the model that is distilled.
        prediction_depths: How many multi-token-prediction layers are trained.
    """

    start: Path
    profile: Profile
    layout: Layout
    words: Vocabulary | None
    data: Prepared
    digests: Mapping[str, str]
    teacher: Path | None = None
    prediction_depths: int = 0

    def taught_by(self, teacher: Teacher | None) -> "Inputs":
        """Return these with a teacher, whose weights are fetched."""
        if not teacher:
            return self
        return replace(
            self, digests={**self.digests, TEACHER: teacher.digest}, teacher=teacher.fetched()
        )


class Backend(ABC):
    """A way to train."""

    #: Whether it trains Megatron checkpoints, which the bridge imports and exports.
    uses_bridge = False

    @abstractmethod
    def check(self, model: str | None, profile: Profile) -> Start:
        """Refuse a model, settings or data that cannot work, before any weight is fetched."""

    @abstractmethod
    def inputs(self, start: Path, profile: Profile) -> Inputs:
        """Lay a job out, and tokenize its data."""

    @abstractmethod
    def learner(self, job: Job, objective: "Objective[Any]", steps_done: int) -> "Learner":
        """Build a rank's part of the model and of its optimizer, as they are after some steps."""

    def export(self, job: Job, iteration: Path, destination: Path) -> None:
        """Write an iteration as one model. Where the bridge does that, this is not called."""
        raise TypeError(f"{type(self).__name__} leaves its export to the bridge")


def backend_of(profile: Profile) -> Backend:
    """Return the `BACKEND` of the folder that `train.backend` names."""
    return import_module(f".{profile.train.backend}.backend", __package__).BACKEND


def required(model: str | None) -> str:
    """Refuse a job without a model."""
    if not model:
        raise InputError(
            "there is no model to train",
            "Give a checkpoint, a folder or a Hub id, or a --profile from `megaferry port`.",
        )
    return model
