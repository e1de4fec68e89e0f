"""Find slow ranks with NVRx, in any training loop. The interface is Megatron-Bridge's."""

# torch.distributed is loosely typed.
# pyright: reportUnknownMemberType=false, reportUnknownVariableType=false
# pyright: reportUnknownArgumentType=false

import logging
import math
import socket
import statistics
import sys
import time
from collections.abc import Callable
from functools import wraps
from importlib import import_module
from typing import TYPE_CHECKING, Any

from ...profiles.cluster import NVRxStragglerDetectionConfig
from ..events import RankScore, StragglerReport

if TYPE_CHECKING:
    from .timing import ComputeTimer

# Where NVRx keeps the module since 0.5, and before.
_MODULES = ("nvidia_resiliency_ext.attribution.straggler", "nvidia_resiliency_ext.straggler")
_SECTION = "train_step"
# Scores are medians. A report waits for so many steps, and names no rank on fewer than three.
_WANTED_SAMPLES, FEWEST_SAMPLES = 5, 3


class NVRxStragglerDetectionManager:
    """Scores every rank's speed. All ranks must make the same calls, in the same order.

    Args:
        config: The settings.
        on_report: Gets each report, on every rank.
        work: The same number for ranks that do the same work, which alone are compared. The default
            is the pipeline stage under Megatron-Core, and otherwise one number for all.
    """

    def __init__(
        self,
        config: NVRxStragglerDetectionConfig,
        on_report: Callable[[StragglerReport], None] | None = None,
        *,
        work: int | None = None,
    ) -> None:
        self.config, self.logger = config, logging.getLogger(config.logger_name)
        self.initialized = False
        self.last_report: StragglerReport | None = None
        self._on_report, self._work = on_report, work
        self._timer: ComputeTimer | None = None
        self._steps = self._samples = 0

    def initialize(self) -> None:
        """Start detection, after `torch.distributed` is set up. If it is disabled, do nothing."""
        if self.initialized:
            raise RuntimeError("straggler detection is initialized already")
        if not self.config.enabled:
            return
        if not (nvrx := _import_nvrx()):
            self.logger.warning("nvidia-resiliency-ext is missing, so no straggler will be found.")
            return
        import torch.distributed as dist

        self._nvrx: Any = nvrx
        self._world: Any = dist.new_group(backend="gloo") if dist.is_initialized() else None
        self._rank = dist.get_rank() if self._world else 0
        peers, self._has_peers = self._group_by_work()
        wanted = {
            "relative_perf_scores": self.config.calc_relative_gpu_perf,
            "individual_perf_scores": self.config.calc_individual_gpu_perf,
        }
        scores = [name for name, computed in wanted.items() if computed]
        self._reporter = nvrx.reporting.ReportGenerator(scores, gather_on_rank0=False, pg=peers)
        if all(self._gather(self._start_detector(scores))):
            # Its own would compare all ranks, whatever their stage.
            nvrx.Detector.reporter = self._reporter
        else:
            from .timing import ComputeTimer

            self._stop_detector()
            self._timer = ComputeTimer()
        self._since, self.initialized = time.monotonic(), True

    def wrap_train_step_function[**P, R](self, train_step_func: Callable[P, R]) -> Callable[P, R]:
        """Return the function, timed. Its first call warms up, and is not."""

        @wraps(train_step_func)
        def timed(*args: P.args, **kwargs: P.kwargs) -> R:
            earlier, self._steps = self._steps, self._steps + 1
            if not self.initialized or not earlier or earlier % self.config.profiling_interval:
                return train_step_func(*args, **kwargs)
            timer = self._timer
            with timer.step() if timer else self._nvrx.Detector.detection_section(_SECTION):
                result = train_step_func(*args, **kwargs)
            self._samples += 1
            return result

        return timed if self.config.enabled else train_step_func

    def check_stragglers(self, global_rank: int) -> bool:
        """Report if it is time to, and tell whether to stop. Call it after every step."""
        if not self.initialized:
            return False
        elapsed = time.monotonic() - self._since >= self.config.report_time_interval
        if not self._as_rank_0_says(elapsed and not 0 < self._samples < _WANTED_SAMPLES):
            return False
        report = self._report(logs=global_rank == 0)
        return self._as_rank_0_says(self.config.stop_if_detected and bool(report.stragglers))

    def report_remaining(self) -> None:
        """Report on the last steps, so that even a short run ends with a report."""
        if self.initialized:
            scored = self.last_report and self.last_report.samples
            if self._as_rank_0_says(not scored or self._samples >= _WANTED_SAMPLES):
                self._report(logs=self._rank == 0)

    def shutdown(self) -> None:
        """Stop detection. The wrapped function goes on working."""
        if self.initialized:
            self.initialized = False
            self._stop_detector()
            if self._timer:
                self._timer.close()

    def _start_detector(self, scores: list[str]) -> bool:
        import torch

        if not torch.cuda.is_available():
            return False
        try:
            self._nvrx.Detector.initialize(scores, gather_on_rank0=False)
        except (ImportError, OSError, RuntimeError) as error:
            self.logger.warning("CUPTI does not load, so compute times are scored: %s", error)
        return self._nvrx.Detector.initialized

    def _stop_detector(self) -> None:
        if self._nvrx.Detector.initialized:
            self._nvrx.Detector.shutdown()

    def _group_by_work(self) -> tuple[Any, bool]:
        import torch.distributed as dist

        work, state = self._work, sys.modules.get("megatron.core.parallel_state")
        if work is None and state and state.model_parallel_is_initialized():
            work = state.get_pipeline_model_parallel_rank()
        works = self._gather(work)
        if len(set(works)) == 1:
            return self._world, len(works) > 1
        groups = [[r for r, w in enumerate(works) if w == kind] for kind in dict.fromkeys(works)]
        return dist.new_subgroups_by_enumeration(groups, backend="gloo")[0], works.count(work) > 1

    def _gather[T](self, own: T) -> list[T]:
        import torch.distributed as dist

        if not self._world:
            return [own]
        everyone = [own] * dist.get_world_size()
        dist.all_gather_object(everyone, own, self._world)
        return everyone

    def _as_rank_0_says(self, decision: bool) -> bool:
        import torch
        import torch.distributed as dist

        flag = torch.tensor([int(decision)])
        if self._world:
            dist.broadcast(flag, 0, self._world)
        return bool(flag)

    def _report(self, *, logs: bool) -> StragglerReport:
        samples, config = min(self._gather(self._samples)), self.config
        relative, individual = self._own_scores() if samples else (None, None)
        slow = (relative is not None and relative < config.gpu_relative_perf_threshold) or (
            individual is not None and individual < config.gpu_individual_perf_threshold
        )
        own = RankScore(
            rank=self._rank,
            node=socket.gethostname(),
            relative=relative,
            individual=individual,
            is_straggler=slow and samples >= FEWEST_SAMPLES,
        )
        report = self.last_report = StragglerReport(
            step=self._steps,
            method="compute times" if self._timer else "kernel times",
            samples=samples,
            scores=self._gather(own),
        )
        self._since, self._samples = time.monotonic(), 0
        if logs and config.enable_logging:
            _log_report(report, self.logger, config.num_gpu_perf_scores_to_print)
        if self._on_report:
            self._on_report(report)
        return report

    def _own_scores(self) -> tuple[float | None, float | None]:
        if self._timer:
            summary = {self._nvrx.Statistic.MED: statistics.median_low(self._timer.times)}
            self._timer.times.clear()
            found = self._reporter.generate_report({_SECTION: summary}, {})
            relative = found.section_relative_perf_scores.get(_SECTION, {})
            individual = found.section_individual_perf_scores.get(_SECTION, {})
        else:
            found = self._nvrx.Detector.generate_report()
            relative, individual = found.gpu_relative_perf_scores, found.gpu_individual_perf_scores
        return _only(relative) if self._has_peers else None, _only(individual)


def _import_nvrx() -> Any:
    for name in _MODULES:
        try:
            import_module(f"{name}.reporting")
        except ImportError:
            continue
        return import_module(name)
    return None


def _only(scores: dict[int, float]) -> float | None:
    return next((score for score in scores.values() if math.isfinite(score)), None)


def describe_straggler(score: RankScore) -> str:
    """Name a straggler, with its scores."""
    kinds = {"relative": score.relative, "individual": score.individual}
    scores = ", ".join(f"{kind} {value:.2f}" for kind, value in kinds.items() if value is not None)
    return f"rank {score.rank} on {score.node} is a straggler ({scores})"


def _log_report(report: StragglerReport, logger: logging.Logger, shown: int) -> None:
    if not report.samples:
        logger.info("Straggler report at step %d: no samples.", report.step)
    for score in report.stragglers:
        logger.warning("Step %d: %s.", report.step, describe_straggler(score))
    for kind in ("relative", "individual"):
        scored = [(getattr(s, kind), s) for s in report.scores if getattr(s, kind) is not None]
        if not scored:
            continue
        scored.sort(key=lambda pair: pair[0])
        values = [value for value, _ in scored]
        spread = (values[0], statistics.median(values), values[-1])
        logger.info("%s scores: min %.2f, median %.2f, max %.2f", kind, *spread)
        named = [f"rank {score.rank} on {score.node} {value:.2f}" for value, score in scored]
        for end, listing in (("worst", named[:shown]), ("best", named[::-1][:shown])):
            if listing:
                logger.info("%s %s: %s", end, kind, ", ".join(listing))


def check_nvrx_straggler_detection(manager: NVRxStragglerDetectionManager | None) -> bool:
    """Call `check_stragglers` for this rank. Without a manager there is no reason to stop."""
    if manager is None:
        return False
    import torch.distributed as dist

    return manager.check_stragglers(dist.get_rank() if dist.is_initialized() else 0)


def safe_shutdown_nvrx_straggler_manager(
    manager: NVRxStragglerDetectionManager | None, logger_name: str = "nvrx_straggler"
) -> None:
    """Shut a manager down, and log an error rather than raise it over the one being handled."""
    try:
        if manager is not None:
            manager.shutdown()
    except Exception:
        logging.getLogger(logger_name).exception("Straggler detection did not shut down cleanly.")
