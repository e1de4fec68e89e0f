"""The ways in which a job fails, each with its exit status, and whose fault an error is."""

import errno
import re
import tempfile
import traceback
from collections.abc import Generator, Sequence
from contextlib import contextmanager
from importlib.metadata import requires
from typing import ClassVar

from .home import home
from .secrets import redacted

_MOST_LISTED = 20
_FULL = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
#: What a disk, a network or a busy machine raises, whatever it is asked for.
_OUTAGES = (
    *(*_FULL, errno.EIO, errno.ESTALE, errno.EAGAIN, errno.EBUSY, errno.EINTR, errno.ENOMEM),
    *(errno.EMFILE, errno.ENFILE, errno.ENETDOWN, errno.ENETUNREACH, errno.ENOTCONN),
    *(errno.EHOSTDOWN, errno.EHOSTUNREACH, errno.EREMOTEIO),
)
# torch, safetensors and SQLite raise errors of their own, without an errno.
_SAYS_FULL = re.compile(r"No space left|disk is full|unexpected pos \d+ vs|file write failed")
_SAYS_NO_MEMORY = re.compile("out of memory|can't allocate memory")


class MegaferryError(Exception):
    """A failure that is shown without a traceback: its cause, and the way out."""

    exit_status: ClassVar[int]

    def __init__(self, cause: str, remedy: str = "") -> None:
        self.cause, self.remedy = redacted(cause), redacted(remedy)
        super().__init__(self.cause, self.remedy)

    def __str__(self) -> str:
        return f"{self.cause}\n  {self.remedy}" if self.remedy else self.cause


class GateError(MegaferryError):
    """A gate failed. Running again would fail again."""

    exit_status = 1


class InputError(MegaferryError):
    """The input is bad or unsupported. Nothing was written."""

    exit_status = 2


class EnvironmentFailure(MegaferryError):
    """The network, a disk or a rank failed. Running again continues, so tasks retry it."""

    exit_status = 3


class Bug(MegaferryError):
    """megaferry itself is at fault."""

    exit_status = 4


def outage(error: BaseException) -> EnvironmentFailure | None:
    """Word an error as the environment's, if no input and no code could have prevented it."""
    if isinstance(error, MegaferryError):
        return error if isinstance(error, EnvironmentFailure) else None
    number = error.errno if isinstance(error, OSError) else None
    said, again = str(error).strip().partition("\n")[0], "then run the command again."
    if number in _FULL or _SAYS_FULL.search(said):
        return EnvironmentFailure(f"the disk is full: {said}", f"Free some space, {again}")
    if isinstance(error, MemoryError) or _SAYS_NO_MEMORY.search(said):
        return EnvironmentFailure(f"memory ran out: {error!r}", f"Free some, or use less, {again}")
    is_remote = any(kind.__module__ == "httpx" for kind in type(error).__mro__)
    if number in _OUTAGES or is_remote or isinstance(error, ConnectionError | TimeoutError):
        return EnvironmentFailure(said or repr(error), f"Check the disk and the network, {again}")
    return None


def blame(error: BaseException, log: object = None) -> MegaferryError:
    """Sort an error that our own code let through. `log` is where its traceback is already."""
    if isinstance(error, MegaferryError):
        return error
    if failure := outage(error):
        return failure
    if isinstance(error, ModuleNotFoundError) and (name := error.name) and "." not in name:
        ours = (each.replace("-", "_").lower() for each in requires("megaferry") or ())
        light = "A light install only converts. Install megaferry again without --no-deps."
        is_ours = any(each.startswith(name.lower()) and "extra ==" not in each for each in ours)
        return InputError(
            f"this needs the package {name}, which is not installed",
            light if is_ours else "Install it beside megaferry.",
        )
    if isinstance(error, OSError):
        return EnvironmentFailure(str(error), "Check the disk, then run the command again.")
    return Bug(
        f"a bug in megaferry: {error!r:.600}",
        f"Please report it, with its traceback: {log or _kept(error)}",
    )


@contextmanager
def blamed() -> Generator[None]:
    """Let no error out but one of ours."""
    try:
        yield
    except MegaferryError:
        raise
    except Exception as error:
        raise blame(error) from error


def _kept(error: BaseException) -> str:
    """Return the file that holds a traceback or, where none can be written, the traceback."""
    text = redacted("".join(traceback.format_exception(error)))
    try:
        (folder := home() / "bugs").mkdir(parents=True, exist_ok=True)
        with tempfile.NamedTemporaryFile(suffix=".txt", dir=folder, delete=False) as file:
            file.write(text.encode(errors="backslashreplace"))
    except OSError:
        return f"\n{text}"
    return file.name


def listed(heading: str, problems: Sequence[str]) -> str:
    """Word several problems as one cause, so that all can be fixed at once."""
    if len(problems) == 1:
        return f"{heading}: {problems[0]}"
    lines = [f"  - {problem}" for problem in problems[:_MOST_LISTED]]
    if len(problems) > _MOST_LISTED:
        lines.append(f"  - and {len(problems) - _MOST_LISTED} more")
    return "\n".join([f"{heading}:", *lines])
