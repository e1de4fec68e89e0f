"""A flow's stages, as the tasks that its graph shows. Their own tasks are folded into them."""

import logging
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any, cast

from prefect import allow_failure, task
from prefect.cache_policies import NO_CACHE
from prefect.runtime import flow_run

from ..common.errors import GateError, MegaferryError, blamed
from ..validation.evidence import Findings

#: The flow run whose stage came last, and how that ended.
_last: ContextVar[tuple[object, Any] | None] = ContextVar("stage", default=None)
#: A stage's work and its result. They stay out of its task, which Prefect sends along with each of
#: the stage's own tasks that goes to Dask.
_work: ContextVar[tuple[Callable[[], Any], list[Any]]] = ContextVar("work")


def stage[R](name: str, work: Callable[[], R]) -> R:
    """Do some work as a task that follows the last. It is red if a gate of its findings failed."""
    results: list[R] = []
    own = task(name=name, task_run_name=name, cache_policy=NO_CACHE, persist_result=False)(_run)
    flow, before = _last.get() or (None, None)
    after = [allow_failure(before)] if before and flow == flow_run.id else None
    token = _work.set((work, results))
    try:
        state = cast("Any", own)(return_state=True, wait_for=after)
    finally:
        _work.reset(token)
    _last.set((flow_run.id, state))
    return results[0] if results else state.result()


def _run() -> None:
    work, results = _work.get()
    with blamed():
        results.append(found := work())
    if isinstance(found, Findings) and not found.holds(()):
        symptoms = (case.symptom for case in found.failed_cases)
        raise GateError(next(symptoms, "a figure is beyond its limit"))


def _without_traceback(record: logging.LogRecord) -> bool:
    """Our errors say their cause, and a bug's says where its traceback is."""
    if record.exc_info and isinstance(error := record.exc_info[1], MegaferryError):
        record.msg, record.args, record.exc_info = "%s", (error,), None
    return True


for _name in ("prefect.flow_runs", "prefect.task_runs", "prefect.engine"):
    logging.getLogger(_name).addFilter(_without_traceback)
