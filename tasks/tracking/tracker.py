"""Log a run to MLflow. A tracking outage costs a warning, never the work."""

# MLflow is not fully typed.
# pyright: reportUnknownMemberType=false

import logging
import math
import re
import time
import uuid
from collections.abc import Callable, Container, Generator, Iterable, Mapping, Sequence
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from itertools import batched
from pathlib import Path
from tempfile import TemporaryDirectory

from prefect.context import FlowRunContext

from ...bridge.megatron.layouts import Layout
from ...common import interrupts
from ...common.secrets import redacted, redacted_data
from ...profiles.settings import Profile
from ...profiles.settings import Tracking as Outputs
from ...validation.evidence import Evidence, Figure, Gate, Score, Tracking
from ...validation.reports.rendering import as_markdown
from ...validation.reports.result import sentences
from . import open_runs
from .mirrors import Mirrors
from .run_record import Point, RunRecord, milliseconds
from .store import Store, answers, reason_of

_log = logging.getLogger(__name__)
_KEY, _PARENT = "run_key", "mlflow.parentRunId"
_MOST_IN_A_BATCH = 1000
#: MLflow's page begins with the metrics that have a section, so these are repeated in one.
_FIRST, _MAIN = "main", ("loss", "validation_loss", "grad_norm", "tokens_per_s")
_SECONDS_BETWEEN_TRIES = 30
_SHARED_STAGES = {"train": ("stragglers",), "parity and train": ("parity", "train")}
_current: ContextVar["Tracker | None"] = ContextVar("tracker", default=None)


class Tracker:
    """One MLflow run. While MLflow fails its record is kept up, and sent when it is back.

    Attributes:
        run_record: All that it was told.
        store: Where the run is, unless MLflow is failing.
        failure: Why MLflow is failing.
        child_tags: For the runs that begin while this one is open.
    """

    def __init__(
        self, run_record: RunRecord, failure: str | None = None, settings: Outputs | None = None
    ) -> None:
        self._mirrors = Mirrors(settings or Outputs(), run_record)
        self.run_record, self.failure = run_record, failure
        self.store: Store | None = None
        self.child_tags: dict[str, str] = {}
        self._run_id, self._ended, self._failed_at = "", False, time.monotonic()
        self._steps: set[int] = set()
        self._stored: set[tuple[str, str, int]] = set()
        self._held_back: list[Point] | None = None
        self._with_store(lambda _: None)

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
            first = {f"{_FIRST}/{name}": metrics[name] for name in _MAIN if name in metrics}
            self.log_metrics({**metrics, **first}, step)

    def log_metrics(self, metrics: Mapping[str, Figure], step: int) -> None:
        """Log metrics at a step, except those that the run has already."""
        points = _points(metrics, step)
        self.run_record.points += points
        self._mirrors.log(points)
        if self._held_back is None:
            self._with_store(lambda _: self._send(points))
        else:
            self._held_back += points

    @contextmanager
    def batching(self) -> Generator[None]:
        """Send all that is logged meanwhile at once."""
        points = self._held_back = list[Point]()
        try:
            yield
        finally:
            self._held_back = None
        self._with_store(lambda _: self._send(points))

    def reconnect(self) -> None:
        """Try now if MLflow is back, rather than in a while."""
        self._failed_at = -math.inf
        self._with_store(lambda _: None)

    def log_evidence(self, evidence: Evidence, files: Sequence[Path]) -> None:
        """Log the gates, the losses, the stages, the plots and the reports, and end the run."""
        from ...validation.reports.plots import plots, rendered
        from ...validation.schemas import evidence_tables

        with self.batching():
            for step, loss in enumerate(evidence.train.losses if evidence.train else [], start=1):
                self.log_step(step, {"loss": loss})
            seconds = {f"seconds.{stage.name}": stage.seconds for stage in evidence.stages}
            self.log_metrics(seconds | _figures(evidence.gates) | _scores(evidence.scores), 0)
        tables, images = evidence_tables(evidence), dict[str, bytes]()
        with suppress(Exception):  # The report has said why it has none.
            images = {name: rendered(figure, "png") for name, figure in plots(evidence).items()}

        def send(store: Store) -> None:
            client, run = store.client, self._run_id
            _tag(store, run, _tags(evidence))
            for path in files:
                client.log_artifact(run, str(path))
            with TemporaryDirectory() as folder:
                for name, content in images.items():
                    (image := Path(folder, f"{name}.png")).write_bytes(content)
                    client.log_artifact(run, str(image), "figures")
            # A table is appended to, so it is logged once.
            logged = {found.path for found in client.list_artifacts(run, "tables")}
            for name, table in tables.items():
                if (file := f"tables/{name}.json") not in logged:
                    client.log_table(run, table, file)
            self._log_stages(store, evidence)
            name = self.run_record.parameters.get("tracking.register_as", "None")
            if name != "None" and evidence.verdict == "passed" and "hf" in evidence.paths:
                store.register(name, run, Path(evidence.paths["hf"]), _note(evidence))

        self._with_store(send)
        self.end("FINISHED" if evidence.verdict == "passed" else "FAILED")

    def end(self, status: str) -> None:
        """Give the run its status, unless it has one. If MLflow fails, the next command does."""
        if self._ended:
            return
        book, self._ended = self.run_record, True
        book.ended = book.ended or milliseconds()
        self._mirrors.end(status)
        if self.store:
            self._with_store(lambda s: s.client.set_terminated(self._run_id, status, book.ended))
        if self.store or not self._run_id:
            open_runs.close("mlflow", book.key)
        else:
            open_runs.note("mlflow", book.key, status)

    def _with_store(self, call: Callable[[Store], object]) -> None:
        """Make a call that may be made twice. After a failure, wait for MLflow only briefly."""
        if self.failure and time.monotonic() - self._failed_at < _SECONDS_BETWEEN_TRIES:
            return
        was_failing = bool(self.failure)
        for _ in range(2):
            if self.failure and not answers():
                break
            try:
                # Interrupted within a transaction, SQLite would stay locked against the next call.
                with interrupts.deferred():
                    call(self.store or self._open(Store()))
            except Exception as error:  # Its clients raise much.
                self.store, self.failure = None, reason_of(error)
            else:
                self.failure = None
                return
        self._failed_at = time.monotonic()
        if not was_failing:
            _log.warning("MLflow failed, so the evidence is on disk only for now: %s", self.failure)

    def _open(self, store: Store) -> Store:
        from mlflow.entities import Param

        book, client = self.run_record, store.client
        tags = book.tags | {_KEY: book.key}
        for parent in store.search({_KEY: book.parent}, 1) if book.parent else ():
            tags[_PARENT] = parent.info.run_id
        open_runs.note("mlflow", book.key)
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
        return store

    def _send(self, points: Iterable[Point]) -> None:
        if self.store:
            new = {(name, repr(value), step): at for name, value, step, at in points}
            new = {point: at for point, at in new.items() if point not in self._stored}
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


def end_abandoned(store: Store) -> None:
    """End the runs whose flow was killed, or ended while MLflow was down."""
    for run in open_runs.abandoned("mlflow"):
        for found in store.search({_KEY: run.key}, 1):
            for opened in (*store.search({_PARENT: found.info.run_id}), found):
                if opened.info.status == "RUNNING":
                    _tag(store, opened.info.run_id, {} if run.status else {"crashed": "true"})
                    store.client.set_terminated(opened.info.run_id, run.status or "KILLED")
        run.forget()


@contextmanager
def tracked(name: str, model: str, profile: Profile | None, **tags: str) -> Generator[Tracker]:
    """Open the MLflow run of this flow run, within any that is open, and never leave it running."""
    context, parent = FlowRunContext.get(), _current.get()
    settings = {"model": model, **(profile.flat() if profile else {})}
    inherited = parent.child_tags if parent else {}
    run_record = RunRecord(
        key=str(context.flow_run.id if context and context.flow_run else uuid.uuid4()),
        parent=parent and parent.run_record.key,
        name=redacted(inherited.get("cell") or _name(name)),
        parameters={key: redacted(str(value)) for key, value in settings.items()},
        tags={"job": name.partition(" ")[0], "model": redacted(model).partition("@")[0]}
        | redacted_data(tags | inherited),
    )
    # A server that hangs is waited for once, not once for each part.
    tracker = Tracker(run_record, parent and parent.failure, profile and profile.tracking)
    token = _current.set(tracker)
    try:
        yield tracker
    except Exception:
        tracker.end("FAILED")
        raise
    finally:
        _current.reset(token)
        tracker.end("KILLED")


def _name(default: str) -> str:
    context = FlowRunContext.get()
    return context.flow_run.name if context and context.flow_run else default


def _note(evidence: Evidence) -> str:
    return "\n\n".join(map(as_markdown, [*sentences(evidence), evidence.summary]))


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


def _scores(scores: Iterable[Score]) -> dict[str, Figure]:
    """MLflow refuses most punctuation in a name."""
    return {
        re.sub(r"[^\w.-]", "_", f"eval.{score.task}.{score.metric}.{side}"): value
        for score in scores
        for side, value in (("before", score.before), ("after", score.after))
        if value is not None
    }


def _stage_of(gate: Gate, stages: Container[str]) -> str:
    """Return the stage that ran a gate: the one of its name, unless several gates share one."""
    for stage, gates in _SHARED_STAGES.items():
        if stage in stages and gate.name in gates:
            return stage
    return gate.name if gate.name in stages else "verify"


def _statuses(gates: Iterable[Gate]) -> dict[str, str]:
    return {f"gate.{gate.name}": gate.status for gate in gates}


def _tags(evidence: Evidence) -> dict[str, str]:
    tags = {"verdict": evidence.verdict, "mlflow.note.content": _note(evidence)}
    if evidence.train and evidence.train.layout:
        tags["layout"] = Layout(**evidence.train.layout).label
    if family := evidence.provenance.get("family"):
        tags["family"] = family
    provenance = {f"provenance.{name}": value for name, value in evidence.provenance.items()}
    return tags | _statuses(evidence.gates) | provenance


def _log_points(store: Store, run_id: str, points: Iterable[Point]) -> None:
    from mlflow.entities import Metric

    for batch in batched(points, _MOST_IN_A_BATCH):
        metrics = [Metric(name, value, at, step) for name, value, step, at in batch]
        store.client.log_batch(run_id, metrics=metrics)


def _tag(store: Store, run_id: str, tags: Mapping[str, str]) -> None:
    from mlflow.entities import RunTag

    store.client.log_batch(run_id, tags=[RunTag(k, redacted(v)) for k, v in tags.items()])
