"""What the gates of a port examine: a spec, the files in its target, and the user's settings."""

import json
import shlex
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter

from ..common.errors import InputError
from ..profiles.loading import load_profile
from ..profiles.settings import Profile
from ..training.backends.fsdp2.planning import check_inputs
from ..training.plugins.faults import ConfigFault
from ..validation.port_record import Check
from .generating.target import Target
from .spec.schema import Spec

_CHECKS = "checks.json"


@dataclass(frozen=True)
class Subject:
    """A port.

    Attributes:
        file: The spec's.
        spec: What it says.
        profiles: The user's, which win over the generated one. Files have absolute paths.
        overrides: The user's `KEY=VALUE`.
        folder: Where relative paths in them start.
        gpus: How many the ranks get. Where there are too few for all, they get none.
    """

    file: Path
    spec: Spec
    profiles: tuple[str, ...]
    overrides: tuple[str, ...]
    folder: Path
    gpus: int

    @property
    def target(self) -> Target:
        """The generated files."""
        return Target(self.spec)

    def profile(self, changes: Mapping[str, Any] | None = None) -> Profile:
        """Return the settings of the acceptance run: the profile as it is now, on this machine.

        Raises:
            ConfigFault: They are bad.
        """
        acceptance, file = self.spec.acceptance, self.target.files["config"]
        # A run of one step has no middle to resume from.
        asked = {"train.steps": max(2, acceptance.steps), "parallel.dp": acceptance.world_size}
        fixed = {"train.precision": "fp32", "train.init": "pretrained", "machine.nodes": 1}
        fixed |= {"cluster.launcher": "torchrun", **({} if self.gpus else {"machine.gpus": 0})}
        overrides = [*_flags(asked), *self.overrides, *_flags(fixed | dict(changes or {}))]
        try:
            profile = load_profile([file, *self.profiles], overrides)
            if profile.train.backend != "fsdp2" or profile.train.steps < 2:
                raise InputError("a port needs train.backend=fsdp2 and two steps or more")
            return check_inputs(None, profile, self.folder).profile
        except InputError as error:
            raise ConfigFault(error.cause, f"Correct {file}, or --set and --profile.") from error

    def command(self, *words: str) -> str:
        """Return the command that ports this again."""
        return shlex.join(["megaferry", "port", str(self.file), *words, *self._options()])

    def train_command(self) -> str:
        """Return the command that trains the result."""
        profile = str(self.target.files["config"])
        return shlex.join(["megaferry", "train", "--profile", profile, *self._options()])

    def _options(self) -> list[str]:
        options = [("--profile", p) for p in self.profiles] + [("--set", o) for o in self.overrides]
        return [word for option in options for word in option]


def note_checks(folder: Path, checks: Sequence[Check]) -> None:
    """Leave the checks that a gate's process has made."""
    (folder / _CHECKS).write_bytes(TypeAdapter(list[Check]).dump_json([*checks]))


def noted_checks(folder: Path) -> list[Check]:
    """Read them."""
    file = folder / _CHECKS
    return TypeAdapter(list[Check]).validate_json(file.read_bytes()) if file.exists() else []


def _flags(settings: Mapping[str, Any]) -> list[str]:
    return [
        f"{key}={json.dumps(value, default=str, ensure_ascii=False)}"
        for key, value in settings.items()
    ]
