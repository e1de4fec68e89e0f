"""Typed settings, the shipped profiles and the error types."""

from .errors import EnvironmentFailure, GateError, InputError, MegaferryError
from .loading import load_profile
from .settings import Profile

__all__ = [
    "EnvironmentFailure",
    "GateError",
    "InputError",
    "MegaferryError",
    "Profile",
    "load_profile",
]
