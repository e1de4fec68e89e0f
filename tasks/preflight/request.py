"""What a command or a flow was asked to do."""

import re
from collections.abc import Callable, Generator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from ...common.home import home
from ...profiles.loading import load_profile
from ...profiles.settings import Profile
from ..runs.folder import RunFolder

_checked: dict["Request", Any] = {}


@dataclass(frozen=True)
class Request:
    """The arguments that all flows share.

    Attributes:
        subject: The model, the spec or the matrix.
        out: The run folder, if one was named.
        profiles: Names of shipped profiles, or YAML files. Later ones win.
        overrides: Settings as `KEY=VALUE`. They win over the profiles.
        force: Whether what another run left may be replaced.
    """

    subject: str | None
    out: str | None = None
    profiles: tuple[str, ...] = ()
    overrides: tuple[str, ...] = ()
    force: bool = False

    @classmethod
    def of(
        cls,
        subject: str | Path | None,
        out: str | Path | None = None,
        profiles: Sequence[str] | None = None,
        overrides: Sequence[str] | None = None,
        force: bool = False,
    ) -> Self:
        """Build one from the arguments of a command or a flow."""
        paths = (str(subject) if subject else None, str(out) if out else None)
        return cls(*paths, (*map(str, profiles or ()),), (*(overrides or ()),), force)

    def profile(self) -> Profile:
        """Load the settings."""
        return load_profile(self.profiles, self.overrides)

    def folder(self, name: str) -> RunFolder:
        """Return the folder that was asked for, or else the default one of this name."""
        return RunFolder(Path(self.out or home() / "runs" / re.sub(r"[^\w.-]+", "-", name)))

    def checked[J](self, preflight: Callable[[Self], J]) -> J:
        """Return the job that this asks for. The preflight runs unless the command has run it."""
        return _checked.pop(self) if self in _checked else preflight(self)

    @contextmanager
    def already_checked(self, job: object) -> Generator[None]:
        """Hand a job to the flow that is called next. Its own parameters must stay plain data."""
        _checked[self] = job
        try:
            yield
        finally:
            _checked.pop(self, None)
