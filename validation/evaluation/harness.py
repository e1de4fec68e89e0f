"""Tasks of lm-evaluation-harness."""

import difflib
from functools import cache
from importlib import import_module
from pathlib import Path
from typing import Any

from ...common.errors import InputError
from ...profiles.training import Eval


class TaskFailure(InputError):
    """A task could not be run."""


@cache
def _manager(path: Path | None) -> Any:
    return import_module("lm_eval.tasks").TaskManager(include_path=path and str(path.expanduser()))


def check_tasks(settings: Eval) -> None:
    """Refuse a task that it does not know, before the training that it would follow."""
    known: list[str] = _manager(settings.task_path).all_tasks if settings.tasks else []
    for task in settings.tasks:
        if task not in known:
            nearest = difflib.get_close_matches(task, known, n=1, cutoff=0)[0]
            raise InputError(
                f"eval.tasks: lm-evaluation-harness has no task {task}; did you mean {nearest}?",
                "eval.task_path names a folder with tasks of your own.",
            )


def scores_of(model: Any, tokenizer: Any, settings: Eval) -> dict[tuple[str, str], float]:
    """Run the tasks on a model of transformers. Return each figure, by its task and its name."""
    if not settings.tasks:
        return {}
    wrapped = import_module("lm_eval.models.huggingface").HFLM(
        model, backend="causal", tokenizer=tokenizer
    )
    try:
        found = import_module("lm_eval").simple_evaluate(
            wrapped,
            tasks=[*settings.tasks],
            task_manager=_manager(settings.task_path),
            limit=settings.limit,
            bootstrap_iters=0,
            log_samples=False,
        )
    except Exception as error:  # A task has its own data, templates and code.
        raise TaskFailure(f"eval.tasks failed: {error!r:.300}", "Run the command again.") from error
    return {
        (task, name.removesuffix(",none")): float(value)
        for task, figures in found["results"].items()
        for name, value in figures.items()
        if "," in name and "_stderr," not in name and isinstance(value, int | float)
    }
