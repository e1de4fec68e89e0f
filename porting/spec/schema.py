"""A port's spec. `docs/porting.md` describes it."""

from pathlib import Path, PurePosixPath
from typing import Annotated, Any, Literal, NamedTuple

from pydantic import (
    AfterValidator,
    BeforeValidator,
    ByteSize,
    Field,
    PositiveFloat,
    PositiveInt,
    StrictInt,
    ValidationInfo,
)

from ...common.secrets import sealed
from ...profiles.section import Names, Section, one_or_many
from ...training.command import Command


def _from_the_spec(path: Path, info: ValidationInfo) -> Path:
    return (Path(info.context or "") / path.expanduser()).resolve()


def _filled(value: object) -> object:
    if value == "":
        raise ValueError("it is empty")
    return value


type Place = Annotated[Path, BeforeValidator(_filled), AfterValidator(_from_the_spec)]
type Many[T] = Annotated[tuple[T, ...], BeforeValidator(one_or_many), Field(min_length=1)]


class Named(NamedTuple):
    """A file of the source and a name in it, written `file.py:Name` or `package.module:Name`."""

    file: str
    name: str

    @classmethod
    def of(cls, text: str) -> "Named":
        """Read an entry point."""
        file, _, name = (part.strip() for part in text.replace("\\", "/").partition(":"))
        if name and not file.endswith(".py"):
            file = f"{file.replace('.', '/')}.py"
        return cls(PurePosixPath(file).as_posix(), name)


class Identity(Section):
    """What is ported. The name becomes the plugins' id."""

    name: Annotated[str, Field(pattern=r"^[A-Za-z0-9][A-Za-z0-9_.-]*$", max_length=100)]
    modality: str = "text"


def _one_script(text: str) -> str:
    Command.of(text)
    return text


class Entrypoints(Section):
    """The command that trains, or else where the source's script, model and dataset are."""

    command: Annotated[str, AfterValidator(_one_script)] | None = None
    train: str = ""
    model: str = ""
    dataset: str = ""


class Assets(Section):
    """What the model and the dataset read. A command reads its own, and they are the source."""

    model_path: Place
    dataset_path: Many[Place]
    image_root: Place | None = None


class Constraints(Section):
    """Where in the target a port may write."""

    editable_paths: Many[Annotated[str, Field(min_length=1)]]


class Acceptance(Section):
    """The run that proves a port. `timeout` bounds each probe and each step, in seconds.

    `memory` bounds the script that is recorded. Unset, it is half of the machine's.
    """

    world_size: PositiveInt = 2
    steps: PositiveInt = 5
    timeout: PositiveFloat = 600.0
    memory: Annotated[ByteSize, Field(gt=0)] | None = None


class ModelHints(Section):
    """What the probe cannot find out about the model."""

    args: dict[str, Any] = Field(default_factory=dict[str, Any])
    loader: Annotated[str, Field(pattern=r"^[A-Za-z_]\w*$")] | None = None
    config: str | None = None
    weights: str | None = None
    untrained: Names = ()
    loss: StrictInt | str | None = None
    blocks: Names | None = None


class DatasetHints(Section):
    """What the probe cannot find out about the dataset."""

    args: dict[str, Any] = Field(default_factory=dict[str, Any])
    collate: str | None = None
    fields: dict[str, StrictInt | str] = Field(default_factory=dict[str, int | str])


class Hints(Section):
    """What a source of unusual habits needs to be told."""

    model: ModelHints = Field(default_factory=ModelHints)
    dataset: DatasetHints = Field(default_factory=DatasetHints)


class Spec(Section):
    """What to port, where to, and how to prove it. Its paths are absolute."""

    format: Literal[1] = 1
    source_repo_path: Place
    target_repo_path: Place
    model_identity: Identity
    source_entrypoints: Entrypoints
    runtime_assets: Assets
    constraints: Constraints
    acceptance: Acceptance = Field(default_factory=Acceptance)
    hints: Hints = Field(default_factory=Hints)

    def sealed_arguments(self) -> dict[str, dict[str, Any]]:
        """Return the hints' arguments as a profile holds them. Secrets go to the environment."""
        hints = {"model.extra": self.hints.model, "data.dataset_param.extra": self.hints.dataset}
        return {group: sealed(self.expanded(hint.args), group) for group, hint in hints.items()}

    def expanded(self, arguments: dict[str, Any]) -> dict[str, Any]:
        """Put the paths in for `{model_path}`, `{dataset_path}`, `{image_root}` and `{source}`."""
        assets = self.runtime_assets
        places = dict(assets) | {"dataset_path": assets.dataset_path[0]}

        def filled(text: str) -> str:
            for name, path in (places | {"source": self.source_repo_path}).items():
                text = text.replace(f"{{{name}}}", str(path)) if path else text
            return text

        return {name: filled(v) if isinstance(v, str) else v for name, v in arguments.items()}
