"""What the gates of a port examine: a spec, the files in its target, and the user's settings."""

import shlex
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter

from ..common.errors import InputError
from ..profiles.loading import flags_of, load_profile, overrides_of
from ..profiles.settings import Profile
from ..training.backends.fsdp2.backend import checked_plugin_settings
from ..training.faults import ConfigFault
from ..validation.port_record import Check
from .generating.target import TargetRepo
from .spec.schema import Spec

_CHECKS = "checks.json"


@dataclass(frozen=True)
class Port:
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
    def target(self) -> TargetRepo:
        """The generated files."""
        return TargetRepo(self.spec)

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
        overrides = [
            *overrides_of(asked),
            *self.overrides,
            *overrides_of(fixed | dict(changes or {})),
        ]
        try:
            profile = load_profile([file, *self.profiles], overrides)
            if profile.train.backend != "fsdp2" or profile.train.steps < 2:
                raise InputError("a port needs train.backend=fsdp2 and two steps or more")
            return checked_plugin_settings(profile, self.folder)[0]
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
        return flags_of(self.profiles, self.overrides)


def note_checks(folder: Path, checks: Sequence[Check]) -> None:
    """Leave the checks that a gate's process has made."""
    (folder / _CHECKS).write_bytes(TypeAdapter(list[Check]).dump_json([*checks]))


def noted_checks(folder: Path) -> list[Check]:
    """Read them."""
    file = folder / _CHECKS
    return TypeAdapter(list[Check]).validate_json(file.read_bytes()) if file.exists() else []
