"""Log a run to MLflow. A tracking outage costs a warning, never the work."""

# MLflow is not fully typed.
# pyright: reportUnknownMemberType=false

import logging
import math
import uuid
from collections.abc import Container, Generator, Iterable, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from itertools import batched
from pathlib import Path

from prefect.context import FlowRunContext

from ...bridge.megatron.layouts import Layout
from ...common.secrets import redacted
from ...profiles.settings import Profile
from ...validation.evidence import Evidence, Figure, Gate, Tracking
from .run_record import Point, RunRecord, milliseconds
from .store import Store, reason_of

_log = logging.getLogger(__name__)
_KEY, _PARENT = "run_key", "mlflow.parentRunId"
_MOST_IN_A_BATCH = 1000
_SHARED_STAGES = {"train": ("stragglers",), "parity and train": ("parity", "train")}
_current: ContextVar["Tracker | None"] = ContextVar("tracker", default=None)


class Tracker:
    """One MLflow run. After MLflow's first failure, only its record is kept up.

    Attributes:
        run_record: All that it was told.
        store: Where the run is, unless MLflow has failed.
        failure: Why MLflow has failed.
        child_tags: For the runs that begin while this one is open.
    """

    def __init__(self, run_record: RunRecord, failure: str | None = None) -> None:
        self.run_record, self.failure = run_record, failure
        self.store: Store | None = None
        self.child_tags: dict[str, str] = {}
        self._run_id, self._ended = "", False
        self._steps: set[int] = set()
        self._stored: set[tuple[str, str, int]] = set()
        if not failure:
            with self._guarded():
                self._open(Store())

    @property
    def tracking(self) -> Tracking | None:
        """Where the run is, unless MLflow has failed."""
        store = self.store
        return store and Tracking(tracking_uri=redacted(store.uri), run_id=self._run_id)

    @property
    def link(self) -> str | None:
        """The address of the run's page, if a server shows it."""
        return self.store and self.store.link(self._run_id)

    def log_step(self, step: int, metrics: Mapping[str, Figure]) -> None:
        """Log a training step's metrics, once however often the step is repeated."""
        if step not in self._steps:
            self._steps.add(step)
            self.log_metrics(metrics, step)

    def log_metrics(self, metrics: Mapping[str, Figure], step: int) -> None:
        """Log metrics at a step, except those that the run has already."""
        points = _points(metrics, step)
        self.run_record.points += points
        with self._guarded():
            self._send(points)

    def log_evidence(self, evidence: Evidence, files: Sequence[Path]) -> None:
        """Log the gates, the losses, the stages, the plots and the reports, and end the run."""
        from ...validation.reports.plots import plots
        from ...validation.schemas import evidence_tables

        for step, loss in enumerate(evidence.train.losses if evidence.train else [], start=1):
            self.log_step(step, {"loss": loss})
        seconds = {f"seconds.{stage.name}": stage.seconds for stage in evidence.stages}
        self.log_metrics(seconds | _figures(evidence.gates), 0)
        if store := self.store:
            client, run = store.client, self._run_id
            with self._guarded():
                _tag(store, run, _tags(evidence))
                for path in files:
                    client.log_artifact(run, str(path))
                for name, figure in plots(evidence).items():
                    client.log_figure(run, figure, f"figures/{name}.png")
                # A table is appended to, so it is logged once.
                tables = {found.path for found in client.list_artifacts(run, "tables")}
                for name, table in evidence_tables(evidence).items():
                    if (file := f"tables/{name}.json") not in tables:
                        client.log_table(run, table, file)
                self._log_stages(store, evidence)
        self.end("FINISHED" if evidence.verdict == "passed" else "FAILED")

    def end(self, status: str) -> None:
        """Give the run its status, unless it has one."""
        self.run_record.ended = self.run_record.ended or milliseconds()
        if self.store and not self._ended:
            self._ended = True
            with self._guarded():
                self.store.client.set_terminated(self._run_id, status, self.run_record.ended)

    def _open(self, store: Store) -> None:
        from mlflow.entities import Param

        book, client = self.run_record, store.client
        tags = book.tags | {_KEY: book.key}
        for parent in store.search({_KEY: book.parent}, 1) if book.parent else ():
            tags[_PARENT] = parent.info.run_id
        found = store.search({_KEY: book.key}, 1)
        if found:
            client.update_run((run := found[0]).info.run_id, "RUNNING")
        else:
            run = client.create_run(store.experiment, book.started, tags, book.name)
        self.store, self._run_id = store, run.info.run_id
        for name in run.data.metrics:
            history = client.get_metric_history(self._run_id, name)
            self._stored |= {(name, repr(point.value), point.step) for point in history}
        logged = (*self._stored, *book.points)
        self._steps = {point[2] for point in logged if point[0] == "loss"}
        new = [Param(k, v) for k, v in book.parameters.items() if k not in run.data.params]
        client.log_batch(self._run_id, params=new)
        self._send(book.points)

    def _send(self, points: Iterable[Point]) -> None:
        if self.store:
            new = {(name, repr(value), step): time for name, value, step, time in points}
            new = {point: time for point, time in new.items() if point not in self._stored}
            _log_points(
                self.store, self._run_id, [(n, float(v), s, t) for (n, v, s), t in new.items()]
            )
            self._stored |= new.keys()

    def _log_stages(self, store: Store, evidence: Evidence) -> None:
        """Give each stage a child run with its own gates. They are laid end to end in time."""
        client, started = store.client, self.run_record.started
        earlier = {r.data.tags.get("stage"): r for r in store.search({_PARENT: self._run_id})}
        names = {stage.name for stage in evidence.stages}
        for stage in evidence.stages:
            gates = [gate for gate in evidence.gates if _stage_of(gate, names) == stage.name]
            tags = {_PARENT: self._run_id, "stage": stage.name}
            run = earlier.get(stage.name) or client.create_run(
                store.experiment, started, tags, stage.name
            )
            figures = {"seconds": stage.seconds} | _figures(gates)
            new = {name: v for name, v in figures.items() if run.data.metrics.get(name) != v}
            _log_points(store, run.info.run_id, _points(new, 0))
            _tag(store, run.info.run_id, _statuses(gates) | {"reused": str(stage.reused).lower()})
            failed = any(gate.status == "failed" for gate in gates)
            started += round(stage.seconds * 1000)
            client.set_terminated(run.info.run_id, "FAILED" if failed else "FINISHED", started)

    @contextmanager
    def _guarded(self) -> Generator[None]:
        try:
            yield
        except Exception as error:
            self.store, self.failure = None, reason_of(error)
            _log.warning("MLflow failed, so the evidence is on disk only: %s", self.failure)


@contextmanager
def tracked(name: str, model: str, profile: Profile | None, **tags: str) -> Generator[Tracker]:
    """Open the MLflow run of this flow run, within any that is open, and never leave it running."""
    context, parent = FlowRunContext.get(), _current.get()
    settings = {"model": model, **(profile.flat() if profile else {})}
    inherited = parent.child_tags if parent else {}
    run_record = RunRecord(
        key=str(context.flow_run.id if context and context.flow_run else uuid.uuid4()),
        parent=parent and parent.run_record.key,
        name=redacted(inherited.get("cell", name)),
        parameters={key: redacted(str(value)) for key, value in settings.items()},
        tags={"job": name.partition(" ")[0], "model": redacted(model).partition("@")[0]}
        | tags
        | inherited,
    )
    # A server that hangs is waited for once, not once for each part.
    tracker = Tracker(run_record, parent and parent.failure)
    token = _current.set(tracker)
    try:
        yield tracker
    except Exception:
        tracker.end("FAILED")
        raise
    finally:
        _current.reset(token)
        tracker.end("KILLED")
        if parent and tracker.failure:
            parent.store, parent.failure = None, tracker.failure


def _points(metrics: Mapping[str, Figure], step: int) -> list[Point]:
    # MLflow would store infinity as 1.8e308, which reads like a measurement.
    return [
        (name, float(v) if v is not None and math.isfinite(v) else math.nan, step, milliseconds())
        for name, v in metrics.items()
    ]


def _figures(gates: Iterable[Gate]) -> dict[str, Figure]:
    figures: dict[str, Figure] = {}
    for gate in gates:
        figures |= {f"{gate.name}.{name}": value for name, value in gate.metrics.items()}
        figures |= {f"{gate.name}.{name}.limit": value for name, value in gate.limits.items()}
    return figures


def _stage_of(gate: Gate, stages: Container[str]) -> str:
    """Return the stage that ran a gate: the one of its name, unless several gates share one."""
    for stage, gates in _SHARED_STAGES.items():
        if stage in stages and gate.name in gates:
            return stage
    return gate.name if gate.name in stages else "verify"


def _statuses(gates: Iterable[Gate]) -> dict[str, str]:
    return {f"gate.{gate.name}": gate.status for gate in gates}


def _tags(evidence: Evidence) -> dict[str, str]:
    tags = {"verdict": evidence.verdict, "mlflow.note.content": evidence.summary}
    if evidence.train and evidence.train.layout:
        tags["layout"] = Layout(**evidence.train.layout).label
    if family := evidence.provenance.get("family"):
        tags["family"] = family
    provenance = {f"provenance.{name}": value for name, value in evidence.provenance.items()}
    return tags | _statuses(evidence.gates) | provenance


def _log_points(store: Store, run_id: str, points: Iterable[Point]) -> None:
    from mlflow.entities import Metric

    for batch in batched(points, _MOST_IN_A_BATCH):
        metrics = [Metric(name, value, time, step) for name, value, step, time in batch]
        store.client.log_batch(run_id, metrics=metrics)


def _tag(store: Store, run_id: str, tags: Mapping[str, str]) -> None:
    from mlflow.entities import RunTag

    store.client.log_batch(run_id, tags=[RunTag(k, redacted(v)) for k, v in tags.items()])
