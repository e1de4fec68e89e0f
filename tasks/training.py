"""Training, as a task that relays the ranks' events, and the tasks around it."""

import logging
import statistics
import time
from collections.abc import Mapping
from pathlib import Path

from prefect import task
from prefect.cache_policies import NO_CACHE

from ..bridge.convert.shards import Conversion
from ..bridge.hf import hub
from ..common.text import duration
from ..training import run
from ..training.backends.adapters import plan_adapter_export
from ..training.backends.checkpoints import set_aside_damaged
from ..training.events import (
    Baseline,
    Event,
    Joined,
    Note,
    Saved,
    Started,
    Step,
    StragglerReport,
    Warned,
)
from ..training.job import Job
from ..training.resiliency.stragglers import describe_straggler
from ..validation.evidence import Findings
from ..validation.gates.training import check_training
from .gathering import export_checked
from .preflight.training import TrainingJob
from .retrying import retryable
from .tracking.tracker import Tracker

_log = logging.getLogger(__name__)


@retryable
def download(job: TrainingJob) -> None:
    """Fetch the model to start from."""
    job.download()


@retryable
def map_config(job: TrainingJob) -> Conversion:
    """Map its config, prove the plan, and lay out its checkpoint."""
    return job.plan_import()


@retryable
def check_trained(job: TrainingJob) -> None:
    """Read the last checkpoint of a finished run, and set it aside if it is damaged."""
    set_aside_damaged(job.folder.trained, job.folder.withdraw_verdict)


# Not retried: the launcher has restarted the ranks as often as that can help.
@task(cache_policy=NO_CACHE, persist_result=False)
def train(job: TrainingJob, tracker: Tracker, command: str) -> Findings:
    """Train on real ranks, from the last checkpoint if there is one, and judge how it went."""
    relay = _Relay(tracker, job.profile.train.steps)
    trained = run.train(
        job.checkpoint,
        job.profile,
        output=job.folder.trained,
        workspace=job.workspace,
        on_event=relay.show,
        on_change=job.folder.withdraw_verdict,
        replace=job.force,
    )
    # What earlier launches did belongs to this run's curves too.
    with tracker.batching():
        first = [event for event in trained.history if isinstance(event, Baseline)][-1:]
        for event in (*first, *trained.steps, *trained.reports):
            relay.track(event)
    return check_training(trained, command)


@retryable
def export_adapter(job: TrainingJob, iteration: Path) -> Findings:
    """Write the adapter as peft stores it."""
    base, tokenizer = job.location and str(job.location), dict[str, bytes]()
    if job.profile.train.add_tokens:  # With it, peft makes room for them by itself.
        files = _described(job).read_assets()
        tokenizer = {
            name: files[name] for name in files if "token" in name or name in hub.VOCABULARY_FILES
        }
    plan_adapter_export(iteration, job.folder.adapter, base, tokenizer).run(force=True)
    warning = (
        "the adapter's base is a Megatron checkpoint, so peft may not find it by its name: "
        "give PeftModel.from_pretrained that checkpoint's export"
    )
    return Findings(warnings=[warning] * (not job.origin[1] and not base))


def _described(job: TrainingJob) -> Job:
    # Anew, because the ranks' record may be older than these settings, and its tokens gone.
    return run.describe(
        job.checkpoint, job.profile, output=job.folder.trained, workspace=job.workspace
    )


@retryable
def export_gathered(job: TrainingJob, iteration: Path, destination: Path, command: str) -> Findings:
    """Have the backend export what it has trained, and prove that it is the trained model."""
    adapter = job.folder.adapter if job.profile.train.adapts else None
    return export_checked(_described(job), iteration, destination, command, adapter)


class _Relay:
    """Passes the ranks' events on to the terminal and to MLflow."""

    def __init__(self, tracker: Tracker, steps: int) -> None:
        self._tracker, self._steps = tracker, steps
        self._reports: set[str] = set()
        #: The first step that these ranks did, and when. It is slower than the others.
        self._first: tuple[int, float] | None = None

    def show(self, event: Event) -> None:
        self.track(event)
        match event:
            case Note():
                _log.info("  %s", event.text)
            case Warned():
                _log.warning("%s", event.text)
            case Joined(rank=0) if event.attempt:
                _log.warning("a rank died or hung; this is restart %d", event.attempt)
            case Started():
                self._first = None
                if event.step:
                    _log.info("  resuming after step %d", event.step)
            case Baseline():
                _log.info(
                    "  before training, validation loss %.4f", event.metrics["validation_loss"]
                )
            case Step():
                _log.info("  %s", self._line(event))
            case Saved():
                _log.info("  saved step %d", event.step)
            case StragglerReport():
                for score in event.stragglers:
                    _log.warning("%s", describe_straggler(score))
            case _:
                pass

    def _line(self, event: Step) -> str:
        now, metrics, left = time.monotonic(), event.metrics, self._steps - event.step
        first, began = self._first = self._first or (event.step, now)
        text = f"step {event.step} of {self._steps}, loss {event.loss:.4f}{_held_out(metrics)}"
        forms = {
            "lr": "rate {:.3g}",
            "tokens_per_s": "{:,.0f} tokens/s",
            "mfu": "MFU {:.0%}",
            "samples_per_s": "{:,.1f} samples/s",
        }
        more = [form.format(metrics[name]) for name, form in forms.items() if name in metrics]
        if left and event.step > first:
            more.append(f"{duration((now - began) / (event.step - first) * left)} left")
        return ", ".join([text, *more])

    def track(self, event: Event) -> None:
        if isinstance(event, Baseline):
            self._tracker.log_step(0, event.metrics)
        elif isinstance(event, Step):
            self._tracker.log_step(event.step, {"loss": event.loss, **event.metrics})
        elif isinstance(event, StragglerReport) and repr(event) not in self._reports:
            self._reports.add(repr(event))
            self._tracker.log_metrics(_scores(event), event.step)


def _held_out(metrics: Mapping[str, float]) -> str:
    forms = {"loss": ", validation loss {:.4f}", "reward_accuracy": ", {:.0%} ranked rightly"}
    found = {form: metrics.get(f"validation_{name}") for name, form in forms.items()}
    return "".join(form.format(value) for form, value in found.items() if value is not None)


def _scores(report: StragglerReport) -> dict[str, float]:
    metrics: dict[str, float] = {}
    for kind in ("relative", "individual"):
        scores = ((f"rank_{score.rank}", getattr(score, kind)) for score in report.scores)
        if known := {name: value for name, value in scores if value is not None}:
            values = known.values()
            spread = {"min": min(values), "median": statistics.median(values), "max": max(values)}
            metrics |= {f"stragglers.{kind}.{name}": v for name, v in (known | spread).items()}
    return metrics
