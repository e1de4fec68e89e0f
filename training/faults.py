"""Faults in plugins, each with who should fix it."""

import logging
import sys
import traceback
from collections.abc import Generator
from contextlib import contextmanager
from typing import ClassVar, Literal

from ..common.errors import EnvironmentFailure, InputError, outage
from ..common.secrets import redacted

#: Gets `owner: what is done` before foreign code runs, in case that code takes the process down.
TRAIL = logging.getLogger("megaferry.trail")


class Fault(InputError):
    """A plugin, the code behind it or the settings that name it are wrong."""

    owner: ClassVar[Literal["model", "data", "config"]]


class ModelFault(Fault):
    """The model does not load, or gives no loss."""

    owner = "model"


class DataFault(Fault):
    """The dataset is unknown, lacks a field, or does not collate."""

    owner = "data"


class ConfigFault(Fault):
    """Ids and plugins disagree, or a key is in the wrong place."""

    owner = "config"


@contextmanager
def blaming(fault: type[Fault], doing: str, remedy: str) -> Generator[None]:
    """Run foreign code, and report whatever it raises as one owner's fault."""
    TRAIL.debug("%s: %s", fault.owner, doing)
    try:
        yield
    except Fault:
        raise
    except EnvironmentFailure:
        raise
    except (Exception, SystemExit) as error:
        if failure := outage(error):
            raise EnvironmentFailure(f"{doing} failed: {failure.cause}", failure.remedy) from error
        if isinstance(error, ModuleNotFoundError):
            remedy = f"Install the package that has {error.name} beside megaferry."
        raise fault(f"{doing} raised {described(error)}", remedy) from error


def may_be_a_plugins(error: BaseException) -> bool:
    """Tell whether an error comes from a plugin's code, or from a library at work on its model."""
    registry = sys.modules.get(f"{__package__}.plugins.registry")
    *_, (innermost, _) = traceback.walk_tb(error.__traceback__)
    is_ours = str(innermost.f_globals.get("__package__")).startswith("megaferry.")
    return bool(registry and registry.has_plugins()) and not is_ours


def print_traceback() -> None:
    """Log the error that is being handled."""
    sys.stderr.write(redacted(traceback.format_exc()))


def described(error: BaseException) -> str:
    """Word an error in one line, with the last place outside the libraries that it passed."""
    frames = traceback.extract_tb(error.__traceback__)
    ours = __file__.removesuffix("training/faults.py")
    libraries = ("site-packages", "/lib/python", "<", f"{ours}training/", f"{ours}porting/")
    own = [frame for frame in frames if not any(part in frame.filename for part in libraries)]
    place = f" (at {own[-1].filename}:{own[-1].lineno})" if own else ""
    return f"{type(error).__name__}: {' '.join(str(error).split())[:600]}{place}"
