"""The arguments that several commands share."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

Model = Annotated[
    str, Argument(metavar="MODEL", help="A Hub id (org/name\\[@revision]) or a folder.")
]
Checkpoint = Annotated[
    Path, Argument(metavar="CHECKPOINT", help="A Megatron checkpoint: its root or one iteration.")
]
Profiles = Annotated[
    list[str] | None,
    Option("--profile", metavar="NAME|FILE", help="Settings from a profile. Later ones win."),
]
Overrides = Annotated[
    list[str] | None,
    Option("--set", metavar="KEY=VALUE", help="One setting. It wins over the profiles."),
]
Iteration = Annotated[int | None, Option(min=0, help="Which iteration. The default is the latest.")]
Json = Annotated[bool, Option("--json", help="Print one JSON document, and nothing else.")]
Force = Annotated[bool, Option("--force", help="Replace what the destination holds.")]
Out = Annotated[
    Path | None, Option(metavar="DIR", help="The run folder. The default is under MEGAFERRY_HOME.")
]
