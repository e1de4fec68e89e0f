"""The one retry policy: only the environment's failures are worth another try."""

import logging
from collections.abc import Callable
from functools import wraps
from typing import Any

from prefect import Task, task
from prefect.cache_policies import NO_CACHE
from prefect.client.schemas.objects import State

from ..common.errors import EnvironmentFailure, blamed

_log = logging.getLogger(__name__)
_DELAYS: list[float] = [2, 10]


def retryable[**P, R](function: Callable[P, R]) -> Task[P, R]:
    """Make a function a Prefect task. `RunFolder`, not Prefect, decides what is reused."""

    # Not `@blamed()`, which holds a generator that cannot be sent to a Dask worker.
    @wraps(function)
    def run(*args: P.args, **kwargs: P.kwargs) -> R:
        with blamed():
            return function(*args, **kwargs)

    return task(
        retries=len(_DELAYS),
        retry_delay_seconds=_DELAYS,
        retry_condition_fn=_is_worth_retrying,
        cache_policy=NO_CACHE,
        persist_result=False,
    )(run)


def _is_worth_retrying(task: Any, task_run: Any, state: State[Any]) -> bool:
    failure = state.data
    if isinstance(failure, EnvironmentFailure):
        _log.warning("%s will be tried again: %s", task.name, failure.cause)
    return isinstance(failure, EnvironmentFailure)
