"""Typed settings and the shipped profiles. The error types are public here.

- `settings`: `Profile`, with its groups in `training`, `cluster` and `fsdp`, each a `section`
- `loading`: profiles and `KEY=VALUE` merged into one, from the YAML that `reading` parses
- `stored`: what they mean for reuse and for resuming
- `matrix`: the nightly's
"""

from ..common.errors import Bug, EnvironmentFailure, GateError, InputError, MegaferryError
from .loading import load_profile
from .settings import Profile

__all__ = [
    "Bug",
    "EnvironmentFailure",
    "GateError",
    "InputError",
    "MegaferryError",
    "Profile",
    "load_profile",
]
