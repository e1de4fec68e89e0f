"""Where output goes: the result to standard output, and all else to standard error."""

import json
import logging
import os
import sys
import warnings
from collections.abc import Callable, Generator
from contextlib import contextmanager, redirect_stdout
from dataclasses import dataclass
from typing import Any

import typer

from ..common.errors import blame
from ..common.text import printable
from .progress import Reporter

_QUIET = {
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "HF_HUB_VERBOSITY": "error",
    "MLFLOW_LOGGING_LEVEL": "ERROR",
    "MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT": "true",
    "PREFECT_LOGGING_HANDLERS_CONSOLE_LEVEL": "CRITICAL",
    "PREFECT_SERVER_LOGGING_LEVEL": "CRITICAL",
    "PYTHONWARNINGS": "ignore",
    "TRANSFORMERS_VERBOSITY": "error",
    "TQDM_DISABLE": "1",
}


def quieten_dependencies() -> None:
    """Keep their warnings, logs and bars off the terminal, unless `MEGAFERRY_DEBUG` is set."""
    if os.environ.get("MEGAFERRY_DEBUG"):
        logging.getLogger("megaferry").setLevel(logging.DEBUG)
        return
    for name, value in _QUIET.items():
        os.environ.setdefault(name, value)
    warnings.simplefilter("ignore")
    # Some reset the filters when they are imported, so warnings also go to a silent logger.
    logging.captureWarnings(True)
    # torch gives its loggers levels and handlers of their own, but leaves their filters alone.
    for name in ("torch.utils.cpp_extension", "accelerate.big_modeling"):
        logging.getLogger(name).addFilter(lambda record: record.levelno >= logging.ERROR)
    for name in ("megatron", "accelerate", "alembic", "matplotlib", "py.warnings"):
        logging.getLogger(name).setLevel(logging.ERROR)


@dataclass
class Result:
    """What a command has to say.

    Attributes:
        document: What `--json` prints.
        show: Prints it for people.
        is_printed: Whether the command has printed it already, because it goes on running.
    """

    document: dict[str, Any] | None = None
    show: Callable[[], None] | None = None
    is_printed: bool = False


@contextmanager
def command(*, as_json: bool) -> Generator[tuple[Result, Reporter]]:
    """Run a command's work, then print its result and exit with its status."""
    result, failure = Result(), None
    try:
        with _stdout_to_stderr(), Reporter() as reporter:
            yield result, reporter
    except (typer.Exit, typer.Abort):
        raise
    except Exception as error:
        failure = blame(error)
    except KeyboardInterrupt:
        print("Interrupted. The same command continues where this one stopped.", file=sys.stderr)
        raise typer.Exit(130) from None

    if as_json and not result.is_printed:
        document = dict(result.document or {})
        if failure and "verdict" not in document:
            document["error"] = {"cause": failure.cause, "remedy": failure.remedy}
        print(json.dumps(document, indent=2))
    elif result.show:
        result.show()
    if failure:
        if "verdict" not in (result.document or {}):
            print(printable(f"error: {failure}"), file=sys.stderr)
        raise typer.Exit(failure.exit_status)


@contextmanager
def _stdout_to_stderr() -> Generator[None]:
    """Send whatever dependencies and their child processes print to standard error."""
    sys.stdout.flush()
    saved = os.dup(1)
    os.dup2(2, 1)
    try:
        with redirect_stdout(sys.stderr):
            yield
    finally:
        os.dup2(saved, 1)
        os.close(saved)
