"""TensorBoard and Weights & Biases, which get a copy of what MLflow gets."""

import logging
import os
from collections.abc import Callable, Iterable
from importlib import import_module
from typing import Any

from ...common.home import home
from ...profiles.settings import Tracking
from .run_record import Point, RunRecord
from .store import reason_of

_log = logging.getLogger(__name__)


class _TensorBoard:
    def __init__(self, settings: Tracking, run: RunRecord) -> None:
        assert settings.tensorboard
        folder = settings.tensorboard.expanduser() / f"{run.tags['job']}-{run.key[-8:]}"
        self._writer: Any = import_module("tensorboard.summary").Writer(str(folder))

    def log(self, points: list[Point]) -> None:
        for name, value, step, milliseconds in points:
            self._writer.add_scalar(name, value, step, wall_time=milliseconds / 1000)
        self._writer.flush()

    def end(self, status: str) -> None:
        self._writer.close()


class _WeightsAndBiases:
    def __init__(self, settings: Tracking, run: RunRecord) -> None:
        os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
        wandb: Any = import_module("wandb")
        self._run = wandb.init(
            project=settings.wandb,
            name=run.name,
            config=run.parameters,
            dir=os.environ.get("WANDB_DIR") or home(),
            reinit="create_new",
            settings=wandb.Settings(console="off", silent=True, x_disable_meta=True),
        )
        # Its own steps must rise, and a resumed run sends its earlier ones last.
        self._run.define_metric("*", step_metric="step")

    def log(self, points: list[Point]) -> None:
        if points:
            self._run.log({name: value for name, value, *_ in points} | {"step": points[0][2]})

    def end(self, status: str) -> None:
        self._run.finish(exit_code=int(status != "FINISHED"))


class Mirrors:
    """Those that the settings ask for. One that fails costs a warning, and gets no more."""

    def __init__(self, settings: Tracking, run: RunRecord) -> None:
        self._open: dict[str, Any] = {}
        for name, kind in (("tensorboard", _TensorBoard), ("wandb", _WeightsAndBiases)):
            if getattr(settings, name):
                self._try(name, lambda: self._open.update({name: kind(settings, run)}))  # noqa: B023

    def log(self, points: Iterable[Point]) -> None:
        """Pass on the metrics of one step."""
        self._each("log", [*points])

    def end(self, status: str) -> None:
        """Close them."""
        self._each("end", status)
        self._open.clear()

    def _each(self, method: str, argument: object) -> None:
        for name, mirror in [*self._open.items()]:
            self._try(name, lambda: getattr(mirror, method)(argument))  # noqa: B023

    def _try(self, name: str, call: Callable[[], object]) -> None:
        try:
            call()
        except Exception as error:  # Their clients raise much.
            self._open.pop(name, None)
            _log.warning("tracking.%s failed, and gets no more metrics: %s", name, reason_of(error))
