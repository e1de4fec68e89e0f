"""Probe another repository, generate its FSDP2 plugins, and prove them."""

from .inputs import read_spec
from .spec import Spec

__all__ = ["Spec", "read_spec"]
