"""A shell command that starts one Python script."""

import re
import shlex
from pathlib import PurePosixPath
from typing import NamedTuple, Self

#: What the name of a script's scratch folder starts with, and that of its thread.
SCRATCH = "megaferry-script-"
#: Names where those folders go in a process that runs no exit handlers. Its parent removes it.
SCRATCH_VARIABLE = "MEGAFERRY_SCRATCH"
_FORM = "Write it as `[cd FOLDER &&] [NAME=VALUE] python FILE.py ARGUMENTS`, or with `-m MODULE`"


class Command(NamedTuple):
    """Its parts. `folder` starts at the source's root, and `file` at that folder."""

    folder: str
    variables: dict[str, str]
    file: str
    module: str | None
    arguments: list[str]

    @classmethod
    def of(cls, text: str) -> Self:
        """Read one.

        Raises:
            ValueError: It does anything else.
        """
        words, folder = shlex.split(text.replace("\\\n", " "), comments=True), "."
        if words[:1] == ["cd"] and words[2:3] == ["&&"]:
            folder, words = words[1], words[3:]
        variables: dict[str, str] = {}
        while words and (setting := re.fullmatch(r"(\w+)=(.*)", words[0])):
            variables[setting[1]], words = setting[2], words[1:]
        if not words or not re.fullmatch(r"python[\d.]*", PurePosixPath(words[0]).name):
            raise ValueError(f"it must start one process of Python, with no launcher. {_FORM}")
        words = words[2:] if words[1:2] == ["-u"] else words[1:]
        module = words[1] if len(words) > 1 and words[0] == "-m" else None
        file = f"{module.replace('.', '/')}.py" if module else "".join(words[:1])
        if {*words} & {"&&", "||", "|", ";", ">", ">>", "<", "&"} or not file.endswith(".py"):
            raise ValueError(f"it must run one script, and nothing else. {_FORM}")
        path = PurePosixPath(folder, file)
        if path.is_absolute() or ".." in path.parts:
            raise ValueError(f"{path} is not within the source. Give it from the source's root")
        return cls(folder, variables, file, module, words[2 if module else 1 :])

    @property
    def script(self) -> str:
        """The file, from the source's root."""
        return PurePosixPath(self.folder, self.file).as_posix()
