"""End the runs that a killed flow has left open in Prefect and MLflow."""

import logging
from contextlib import suppress
from typing import Any
from uuid import UUID

from prefect.client.orchestration import get_client
from prefect.client.schemas.filters import FlowRunFilter, FlowRunFilterId
from prefect.context import FlowRunContext
from prefect.exceptions import ObjectNotFound
from prefect.states import Crashed

from ...tasks.tracking import open_runs
from ...tasks.tracking.store import Store, answers, reason_of
from ...tasks.tracking.tracker import end_abandoned
from .server import reach_prefect

_log = logging.getLogger(__name__)
_WHY = "Its process was killed. The same command continues where it stopped."


def mark_crashed() -> None:
    """Do so. A server that is down is left for the next command."""
    try:
        if open_runs.abandoned("prefect"):
            _mark_crashed_flows()
        if open_runs.abandoned("mlflow") and answers():
            end_abandoned(Store())
    except Exception as error:  # Their clients raise much.
        _log.warning("a killed run could not be marked as crashed: %s", reason_of(error))


def _mark_crashed_flows() -> None:
    if not FlowRunContext.get():
        reach_prefect()
    for run in open_runs.abandoned("prefect"):
        with get_client(sync_client=True) as client, suppress(ObjectNotFound):
            _crash(client, UUID(run.key))
        run.forget()


def _crash(client: Any, run: UUID) -> None:
    for task in client.read_task_runs(
        flow_run_filter=FlowRunFilter(id=FlowRunFilterId(any_=[run]))
    ):
        if not (task.state and task.state.is_final()):
            client.set_task_run_state(task.id, Crashed(message=_WHY), force=True)
    if not client.read_flow_run(run).state.is_final():
        client.set_flow_run_state(run, Crashed(message=_WHY), force=True)
