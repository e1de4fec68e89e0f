"""A training job, as the launcher hands it to the ranks."""

from contextlib import suppress
from pathlib import Path
from typing import Any, Literal, Self

from pydantic import BaseModel, ConfigDict, ValidationError

from ..bridge.formats.files import read_header_file
from ..bridge.hf import hub
from ..bridge.megatron.layouts import Layout
from ..common import owned
from ..common.checksums import is_intact
from ..common.errors import InputError
from ..profiles.settings import Profile
from .data.cache import cache_folder
from .data.sources import Prepared
from .planning.checks import check_training, uses_engine, with_defaults
from .planning.layout import (
    choose_layout,
    micro_batch,
)

__all__ = ["Job", "check_training", "choose_layout", "uses_engine", "with_defaults"]

FILE = "job.json"
#: Each rank holds this, also one that somebody else has started.
RANKS_LOCK = "ranks.lock"
#: In a run's identity: a digest of samples of the model, and one of the tokens or the dataset.
MODEL, DATA = "the model's digest", "the data's digest"
TEACHER, ADAPTER = "the teacher's digest", "the digest of lora.init"
#: Digests of all bytes. Format 1 has none of them.
MODEL_FILES, PLUGIN_CODE, DATASET_FILES, CORRECTED = NEWER = (
    "the digest of the model's files",
    "the digest of the plugins' code",
    "the digest of the dataset's files",
    "the digest of the corrected tokens",
)


class Job(BaseModel):
    """All that a rank needs to know.

    Attributes:
        checkpoint: What to start from: a Megatron checkpoint or, under FSDP2, a model's own files.
        output: The root under which iterations are saved.
        workspace: Holds this record, the model's config and tokenizer, the events and the log.
        profile: The settings.
        layout: The parallel layout, with nothing left to choose.
        data: The tokens. There are none where a plugin brings the dataset.
        vocabulary: The size of the model's vocabulary, with the added tokens.
        added_tokens: The tokens whose embeddings start afresh.
        identity: What must stay the same for a checkpoint in `output` to be this job's.
        teacher: The folder of the model or checkpoint that is distilled.
        prediction_depths: How many multi-token-prediction layers are trained.
    """

    model_config = ConfigDict(frozen=True)

    format: Literal[1] = 1
    checkpoint: Path
    output: Path
    workspace: Path
    profile: Profile
    layout: Layout
    data: Prepared
    vocabulary: int
    added_tokens: list[int]
    identity: dict[str, Any]
    teacher: Path | None = None
    prediction_depths: int = 0

    @classmethod
    def read(cls, workspace: Path) -> Self:
        """Read the job that was prepared in a workspace."""
        try:
            return cls.model_validate_json(_checked(workspace / FILE))
        except (InputError, ValidationError) as error:
            raise InputError(
                f"{workspace} holds no job of this megaferry: {error}",
                "Write one with `megaferry train MODEL --prepare`.",
            ) from error

    @classmethod
    def digest_of_same_data(cls, workspace: Path, data: Prepared) -> str | None:
        """Return the digest by which a run of format 1 knows this data, if it had other tokens."""
        with suppress(InputError):
            stored = cls.read(workspace)
            digest, is_known = (
                stored.identity.get(DATA),
                stored.identity.get(CORRECTED) == data.digest(),
            )
            if digest != data.digest() and (is_known or data.is_what_became_of(stored.data)):
                return digest
        return None

    @property
    def assets(self) -> Path:
        """The config and tokenizer of the trained model."""
        return self.workspace / "assets"

    def read_assets(self) -> dict[str, bytes]:
        """Return those files."""
        names = {*owned.own_files(self.assets, hub.assets)} - {owned.LIST}
        return {name: (self.assets / name).read_bytes() for name in sorted(names)}

    @property
    def read_folders(self) -> list[Path]:
        """What nothing may remove while it runs."""
        models = filter(None, (self.checkpoint, self.teacher))
        return [*models, cache_folder(), *{f.parent for f in self.data.folders()}]

    @property
    def micro_batch(self) -> int:
        """The sequences in one forward pass of one rank."""
        return micro_batch(self.profile, self.layout)


def _checked(path: Path) -> bytes:
    if not is_intact(content := read_header_file(path)):
        raise InputError(f"{path} does not match its checksum")
    return content
