"""The model families, and the parts from which another package declares one."""

from .family import Family
from .fields import Choice, Computed, Number, Window, flag, only
from .registry import family_of
from .rope import Rope
from .rules import Deinterleave, FuseQKV, RegroupQKV, Rename, Stack, Transposed

__all__ = [
    "Choice",
    "Computed",
    "Deinterleave",
    "Family",
    "FuseQKV",
    "Number",
    "RegroupQKV",
    "Rename",
    "Rope",
    "Stack",
    "Transposed",
    "Window",
    "family_of",
    "flag",
    "only",
]
