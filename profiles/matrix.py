"""The nightly's matrix: models x layouts x recipes, from a YAML file."""

import re
from collections import Counter
from dataclasses import dataclass
from itertools import product
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import Field, NonNegativeFloat, PositiveInt, ValidationError
from pydantic_core import ErrorDetails

from ..common import limits
from ..common.errors import InputError, listed
from .loading import overrides_of
from .reading import read_yaml
from .section import Section

DEFAULT = Path(__file__).with_name("nightly.yaml")

type _Name = Annotated[str, Field(pattern=r"^[A-Za-z0-9][\w.-]*$")]
type _Settings = dict[str, Any]


class Tolerances(Section):
    """How far a cell may lie from its last good runs. `docs/service.md` has the rules."""

    parity: NonNegativeFloat = 1e-5
    loss: NonNegativeFloat | None = None
    speed: Annotated[float, Field(ge=0, le=1)] = 0.25
    memory: NonNegativeFloat = 0.1


@dataclass(frozen=True)
class Cell:
    """One migration. Its name, with its matrix's, finds its earlier runs."""

    name: str
    model: str
    overrides: tuple[str, ...]


class Matrix(Section):
    """What the file holds."""

    format: Literal[1] = 1
    name: _Name
    models: Annotated[list[Annotated[str, Field(min_length=1)]], Field(min_length=1)]
    layouts: Annotated[list[_Settings], Field(min_length=1)] = [{}]  # noqa: RUF012
    recipes: Annotated[dict[_Name, _Settings | None], Field(min_length=1)] = {"pretrain": {}}  # noqa: RUF012
    settings: _Settings = {}  # noqa: RUF012
    baselines: PositiveInt = 5
    tolerances: Tolerances = Field(default_factory=Tolerances)

    def cells(self) -> list[Cell]:
        """List every combination."""
        return [
            Cell(
                f"{_plain(Path(model).name.partition('@')[0])} {_layout_name(layout)} {recipe}",
                model,
                _overrides(self.settings, {"parallel": layout} if layout else {}, settings or {}),
            )
            for model, layout, (recipe, settings) in product(
                self.models, self.layouts, self.recipes.items()
            )
        ]


def read_matrix(file: str | Path | None) -> Matrix:
    """Read a matrix, or the default one. A model's folder may be relative to the file.

    Raises:
        InputError: It is not one.
    """
    path = Path(file or DEFAULT).expanduser()
    remedy = "docs/service.md shows a matrix."
    try:
        matrix = Matrix.model_validate(
            {"name": _plain(path.stem)} | read_yaml(path, "matrix", remedy)
        )
    except ValidationError as error:
        problems = [*map(_worded, error.errors())]
        raise InputError(listed(f"{path} is not a matrix", problems), remedy) from error
    limits.CELLS.check(len(matrix.models) * len(matrix.layouts) * len(matrix.recipes), path)
    beside = [(path.parent / model).resolve() for model in matrix.models]
    models = [
        str(f) if f.is_dir() else model for f, model in zip(beside, matrix.models, strict=True)
    ]
    matrix = matrix.model_copy(update={"models": models})
    if twice := [name for name, n in Counter(c.name for c in matrix.cells()).items() if n > 1]:
        raise InputError(
            listed(f"{path} has two cells of one name", twice),
            "List each layout once, and put models of one name in separate matrices.",
        )
    return matrix


def _worded(error: ErrorDetails) -> str:
    is_name = error["type"] == "string_pattern_mismatch"
    problem = "use only a to z, digits, dots and hyphens" if is_name else error["msg"].lower()
    return f"{'.'.join(map(str, error['loc']))}: {problem}"


def _plain(text: str) -> str:
    """Keep what MLflow takes in a metric's name, and a file system in a folder's."""
    return re.sub(r"[^\w.-]+", "-", text, flags=re.ASCII).strip("._-") or "unnamed"


def _layout_name(layout: _Settings) -> str:
    return _plain("-".join(f"{key}{value}" for key, value in sorted(layout.items())) or "auto")


def _overrides(*layers: _Settings) -> tuple[str, ...]:
    return tuple(override for layer in layers for override in overrides_of(layer))
