"""What makes a function one of megaferry's flows."""

import logging
from collections.abc import Callable, Generator, Sequence
from contextlib import contextmanager, suppress
from datetime import date
from functools import wraps
from pathlib import Path, PurePath
from typing import Any, cast

from prefect import Flow
from prefect.context import FlowRunContext
from prefect.logging.handlers import APILogHandler
from prefect.runtime import flow_run

from ..common.errors import GateError, InputError, blamed
from ..common.secrets import redacted_data
from ..common.text import printable
from ..profiles.loading import load_profile
from ..tasks.runs import catalog
from ..tasks.tracking import open_runs
from ..tasks.tracking.names import typed_name, what_differs
from ..validation.evidence import Evidence
from .service.crashes import mark_crashed
from .service.server import reach_prefect

#: The parameters that name something to be written.
_DESTINATIONS = ("out", "checkpoint")
#: The parameters that name a run. The first that is given does.
_SUBJECTS = ("model", "checkpoint", "spec", "matrix")


class _Job[**P, R](Flow[P, R]):
    def __call__(self, *args: Any, **kwargs: Any) -> Any:  # pyright: ignore[reportIncompatibleMethodOverride]
        reach_prefect()
        args, kwargs = (*map(_as_text, args),), {k: _as_text(v) for k, v in kwargs.items()}
        return super().__call__(*args, **kwargs)  # pyright: ignore[reportUnknownVariableType]

    def serialize_parameters(self, parameters: Any) -> dict[str, Any]:
        """Keep secrets out of what Prefect stores. The function gets its arguments as they are."""
        with suppress(InputError):  # The flow reports it. Until then, its secrets have been noted.
            load_profile(parameters.get("profiles") or (), parameters.get("overrides") or ())
        return redacted_data(super().serialize_parameters(parameters))


def _as_text(value: Any) -> Any:
    """Let a caller give paths. Prefect's forms are plainer for parameters that are text alone."""
    if isinstance(value, list | tuple):
        return [*map(_as_text, cast("Sequence[Any]", value))]
    return str(value) if isinstance(value, PurePath) else value


class _Relay(APILogHandler):
    """Shows megaferry's log on the flow run's page."""

    def emit(self, record: logging.LogRecord) -> None:
        if FlowRunContext.get():
            super().emit(record)

    def format(self, record: logging.LogRecord) -> str:
        return printable(super().format(record))


def job[**P, R](function: Callable[P, R]) -> Flow[P, R]:
    """Make a flow whose runs have a readable name and show their log in Prefect."""

    @wraps(function)
    def run(*args: P.args, **kwargs: P.kwargs) -> R:
        open_runs.note("prefect", str(flow_run.id))
        _check_destinations()
        mark_crashed()
        if out := flow_run.parameters.get("out"):
            catalog.register(Path(out).expanduser().resolve())
        with _relayed_log(), blamed():
            return function(*args, **kwargs)

    def name() -> str:
        if typed := typed_name():
            return typed
        given = (flow_run.parameters.get(parameter) for parameter in _SUBJECTS)
        subject = Path(next((str(value) for value in given if value), str(date.today()))).name
        return f"{function.__name__} {subject.partition('@')[0]}{what_differs()}"

    ends: Any = {f"on_{end}": [_forget] for end in ("completion", "failure", "crashed")}
    return _Job(run, flow_run_name=name, persist_result=False, **ends)


def _forget(flow: object, flow_run: Any, state: object) -> None:
    open_runs.close("prefect", str(flow_run.id))


def passed(evidence: Evidence) -> Evidence:
    """Return the evidence, or fail the flow run if a gate has failed."""
    if evidence.verdict == "failed":
        raise GateError(evidence.summary, f"See {evidence.paths['report']}.")
    return evidence


def _check_destinations() -> None:
    context = FlowRunContext.get()
    if not (context and context.flow_run and context.flow_run.deployment_id):
        return
    for name in _DESTINATIONS:
        if (path := flow_run.parameters.get(name)) and not Path(path).expanduser().is_absolute():
            raise InputError(
                f"{name}={path} is relative, and a worker removes its current folder after a run",
                "Give a full path.",
            )


@contextmanager
def _relayed_log() -> Generator[None]:
    logger, relay = logging.getLogger("megaferry"), _Relay()
    level = logger.level
    if not any(isinstance(handler, _Relay) for handler in logger.handlers):
        logger.addHandler(relay)
        logger.setLevel(level or logging.INFO)
    try:
        yield
    finally:
        logger.removeHandler(relay)
        logger.setLevel(level)
