"""The `megaferry` command: arguments in, tables and progress out."""

from .app import main

__all__ = ["main"]
