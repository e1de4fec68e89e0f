"""The `logits` gate: the two models agree at every position and after every module, in fp32."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import torch
from torch.nn.functional import cosine_similarity

from ..evidence import FailedCase, Figure, Findings, LayerError, Location, judged, within
from ..models import memory
from ..models.image_probe import image_probes
from ..models.megatron_model import open_megatron_model
from ..models.pretrained import stand_in
from ..models.probes import FAR, Probe, by_length, make_probes
from ..models.reference import open_reference
from ..models.routing import Routing
from ..models.trace import (
    CAP,
    FLOOR,
    IN_FP64,
    MARGIN,
    OUTPUT,
    Expectation,
    Tap,
    Trace,
    largest_difference,
    relative_error,
)
from ..subject import RECONVERT, Subject

# A CPU without bf16 instructions is slow at it, and this figure decides nothing.
_BF16_TOKENS = 32
_EXPERTS = "every expert"


@dataclass
class _Comparison:
    """Gathers the figures of all batches."""

    routing: Routing = field(default_factory=Routing)
    errors: list[LayerError] = field(default_factory=list[LayerError])
    logits: dict[str, tuple[float, float]] = field(default_factory=lambda: {})
    noise: list[float] = field(default_factory=list[float])
    cosines: list[float] = field(default_factory=list[float])
    worst_expert: dict[int, int] = field(default_factory=dict[int, int])
    has_indexers: bool = False
    #: Whether the reference's own rounding would explain every error, were there no cap.
    is_noise: bool = True

    def add(self, expected: Expectation, found: Trace) -> None:
        self.has_indexers = bool(expected.trace.keys)
        names = [probe.name for probe in expected.probes]
        for tap, wanted in expected.trace.streams.items():
            alike = tap in found.streams and found.streams[tap].shape == wanted.shape
            if not alike:
                found.streams[tap] = torch.full_like(wanted, math.nan)
            errors, limits = relative_error(found.streams[tap], wanted), expected.limit(tap)
            self.is_noise &= bool((errors <= MARGIN * expected.noise[tap] + FLOOR).all())
            for name, error, limit in zip(names, errors, limits, strict=True):
                self._note(name, tap, float(error), float(limit))
        for layer, (_, outputs) in found.experts.items():
            if layer not in self.worst_expert:
                errors = relative_error(outputs[:, None], expected.trace.experts[layer][1][:, None])
                self.worst_expert[layer] = int(errors.nan_to_num(math.inf).argmax())
                # Both sides got the very same input, so only one expert's rounding is in this.
                self._note(
                    _EXPERTS, Tap(layer, "mlp"), float(errors.max()), min(CAP, MARGIN * FLOOR)
                )

        ours, theirs = found.streams[OUTPUT], expected.trace.streams[OUTPUT]
        differences, limits = largest_difference(ours, theirs), expected.logit_limit()
        for row, name in enumerate(names):
            self.logits[name] = float(differences[row]), float(limits[row])
            if name != FAR:
                self.noise.append(float(expected.logit_noise[row]))
                self.cosines.append(float(cosine_similarity(ours[row, -1], theirs[row, -1], dim=0)))

    def _note(self, probe: str, tap: Tap, error: float, limit: float) -> None:
        self.errors.append(
            LayerError(probe=probe, layer=tap.layer, module=tap.module, error=error, limit=limit)
        )

    def figures(self) -> tuple[dict[str, Figure], dict[str, Figure]]:
        """Return the metrics and their limits."""
        metrics: dict[str, Figure] = {}
        limits: dict[str, Figure] = {}
        near = [pair for name, pair in self.logits.items() if name != FAR]
        worst = torch.tensor(near, dtype=torch.float64).amax(dim=0)
        metrics["max_abs_diff"], limits["max_abs_diff"] = float(worst[0]), float(worst[1])
        if FAR in self.logits:
            metrics["far_max_abs_diff"], limits["far_max_abs_diff"] = self.logits[FAR]
        metrics["diverging_modules"] = len({tap for tap, _ in self.diverging()})
        limits["diverging_modules"] = 0
        if self.worst_expert:
            metrics["misrouted_tokens"], limits["misrouted_tokens"] = self.routing.faults.total(), 0
            metrics["routing_near_ties"] = self.routing.near_ties
        if self.has_indexers:
            selection = self.routing.selection
            metrics["misindexed_queries"], limits["misindexed_queries"] = (
                selection.faults.total(),
                0,
            )
            metrics["indexing_near_ties"] = selection.near_ties
        return metrics | {"noise": max(self.noise), "last_token_cosine": min(self.cosines)}, limits

    def diverging(self) -> Iterator[tuple[Tap, str]]:
        """Yield each tap at which something is beyond its limit, with what was seen there."""
        for layer, count in self.routing.faults.items():
            yield Tap(layer, "mlp"), f"{count} tokens go to other experts, and not by a near-tie"
        for layer, count in self.routing.selection.faults.items():
            yield (
                Tap(layer, "self_attention"),
                f"{count} queries read other keys, and not by a near-tie",
            )
        for found in self.errors:
            if not within(found.error, found.limit):
                on = f"on {found.probe}"
                if found.probe == _EXPERTS:
                    on = f"in expert {self.worst_expert[found.layer or 0]}"
                figures = f"relative error {found.error:.2g}, limit {found.limit:.2g}"
                yield Tap(found.layer, found.module), f"{figures}, {on}"
        for name, (difference, limit) in self.logits.items():
            if name == FAR and not within(difference, limit):
                yield OUTPUT, f"difference {difference:.2g}, limit {limit:.2g}, on {name}"


def check(
    subject: Subject, earlier: Sequence[FailedCase] = (), *, name: str = "logits", bf16: bool = True
) -> Findings:
    """Compare the checkpoint in Megatron-Core with the source in transformers.

    Args:
        subject: The two sides.
        earlier: What other gates found, to name the tensor or field behind a divergence.
        name: The gate's name.
        bf16: Also report how far each side drifts in bf16.
    """
    probes, unexercised = make_probes(subject)
    far_apart = subject.source.config.architecture.long_rope is not None
    seen, unseen = image_probes(subject)
    grouped, dtype = by_length(probes, far_apart=far_apart) + [seen] * len(seen), torch.float32
    with torch.no_grad():
        batches, comparison = _compare(subject, grouped, dtype)
        if comparison.is_noise and not all(within(e.error, e.limit) for e in comparison.errors):
            batches, comparison = _compare(subject, grouped, dtype := torch.float64)
        metrics, limits = comparison.figures()
        if bf16:
            metrics |= _bf16_drift(subject, batches)

    if subject.vision:
        metrics["images"] = sum(len(probe.images.each) for probe in seen if probe.images)
    # The probe with images has the most taps.
    order = list(batches[-1].trace.streams)
    diverging = sorted(comparison.diverging(), key=lambda found: order.index(found[0]))
    if not diverging and not within(metrics["max_abs_diff"], limits["max_abs_diff"]):
        diverging = [(OUTPUT, f"difference {metrics['max_abs_diff']:.2g}")]
    cases = [_case(subject, name, *diverging[0], earlier)] if diverging else []
    notes = [f"not exercised: {what}" for what in unexercised + unseen]
    if kind := stand_in(subject):
        notes.append(
            f"transformers ran the model as {kind}, and not with the code that came with it"
        )
    if dtype == torch.float64:
        notes.append(IN_FP64)
    if memory.must_stream(subject, dtype):
        notes.append("run one layer at a time from disk")
    if subject.checkpoint.is_legacy:
        notes.append("the legacy format was read by megaferry, not by Megatron's loader")
    findings = judged(name, cases, metrics, limits, notes)
    errors = comparison.errors if name == "logits" or cases else []
    warnings = [
        f"the vision tower did not run: there were no {what}" for what in unseen if not seen
    ]
    return findings + Findings(layer_errors=errors, warnings=warnings)


def _compare(
    subject: Subject, grouped: list[list[Probe]], dtype: torch.dtype
) -> tuple[list[Expectation], _Comparison]:
    batches, comparison = [Expectation(batch) for batch in grouped], _Comparison()
    with open_reference(subject, dtype) as reference:
        for expected in batches:
            reference.run_with_noise_baseline(expected)
    with open_megatron_model(subject, dtype) as megatron:
        for expected in batches:
            comparison.add(expected, megatron.run_beside(expected, comparison.routing)[1])
    return batches, comparison


def _bf16_drift(subject: Subject, batches: list[Expectation]) -> dict[str, Figure]:
    """Measure each side in bf16 against the reference in fp32, to show what is normal."""
    rows = {
        probe.name: (probe, batch.trace.streams[OUTPUT][row])
        for batch in batches
        for row, probe in enumerate(batch.probes)
    }
    probe, exact = rows.get("text") or next(iter(rows.values()))
    short: list[Probe] = [probe.shortened(_BF16_TOKENS)]
    drift: dict[str, Figure] = {}
    for side, opened in (("megatron", open_megatron_model), ("transformers", open_reference)):
        with opened(subject, torch.bfloat16) as model:
            logits = model.logits(short)[0].float().cpu()
        if logits.shape[-1] == exact.shape[-1]:
            drift[f"bf16_{side}_diff"] = float((logits - exact[: len(logits)]).abs().max())
    return drift


def _case(
    subject: Subject, gate: str, tap: Tap, seen: str, earlier: Sequence[FailedCase]
) -> FailedCase:
    here = (
        c for c in earlier if (c.location.layer, c.location.module) == tap and c.location.tensor
    )
    fields = (c for c in earlier if c.gate == "config" and c.location.field)
    behind = next(here, None) or next(fields, None)
    known = behind.location if behind else Location()
    fixes = (
        behind.fix_actions
        if behind
        else [
            "No tensor or field differs here, so the mapping or the layer itself is wrong. "
            f"Check the rules of the family {subject.source.config.family.model_type}.",
            RECONVERT,
        ]
    )
    return subject.case(
        gate,
        f"logits first diverge in {tap} ({seen})",
        *fixes,
        owner=behind.owner if behind else "model",
        location=Location(
            layer=tap.layer, module=tap.module, tensor=known.tensor, field=known.field
        ),
        cause=behind.cause if behind else None,
    )
