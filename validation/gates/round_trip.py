"""The `round_trip` gate: what an export would write is the source, bit for bit."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial

import numpy as np

from ...bridge.boxes import Box, point
from ...bridge.convert.exporting import Exported
from ...bridge.convert.shards import default_workers
from ...bridge.formats.chunks import ChunkStore
from ...bridge.formats.files import DamagedError
from ...bridge.megatron.checkpoint import contradicting
from ...bridge.plan import View
from ...bridge.tensors import DTYPES, TensorInfo, bits, blocks, read
from ..causes import confirmed_cause
from ..evidence import FailedCase, Findings, Location, judged
from ..subject import RECONVERT, Subject, weight_behind

_GATE = "round_trip"
_MOST_EXPLAINED = 12


@dataclass(frozen=True)
class _Difference:
    name: str
    elements: int = 0
    largest: float = 0.0
    damage: DamagedError | None = None
    #: The first element that differs.
    first: Box | None = None


def check(subject: Subject) -> Findings:
    """Read the checkpoint as an export does, with every checksum, and compare it to the source."""
    source, plan, weights = subject.source, subject.source.plan, subject.weights
    carried = ChunkStore(subject.checkpoint.carried)
    present = {
        name: TensorInfo(weights.tensors[keys[0]].dtype, shape)
        for name, shape in plan.hf_shapes.items()
        if (keys := plan.to_hf.sources(name))[0] in weights.tensors
    }
    kept = {n: info for n, info in carried.tensors.items() if source.store.tensors.get(n) == info}
    exported = Exported(View(weights, plan.to_hf, present), carried, present | kept)
    with ThreadPoolExecutor(default_workers()) as pool:
        compared = pool.map(partial(_compare, subject, exported), exported.tensors)
        differing = [found for found in compared if found.elements or found.damage]

    cases = [_case(subject, found) for found in differing[:_MOST_EXPLAINED]]
    cases += _second_keys(subject)
    if absent := [name for name in plan.hf_shapes if name not in present]:
        weight = weight_behind(plan, absent[0])
        symptom = f"{len(absent)} tensors cannot be read back, first {absent[0]}"
        cases.append(
            subject.case(
                _GATE, symptom, RECONVERT, location=subject.place_of(weight.key, weight.layer)
            )
        )
    metrics = {
        "differing_tensors": len(differing) + len(absent),
        "max_abs_diff": float(np.max([0.0, *(found.largest for found in differing)])),
        "tensors": len(exported.tensors),
    }
    return judged(_GATE, cases, metrics, {"differing_tensors": 0, "max_abs_diff": 0})


def _compare(subject: Subject, exported: Exported, name: str) -> _Difference:
    store, plan, rounding = subject.source.store, subject.source.plan, subject.rounding(name)
    rounded = (
        rounding and name in plan.hf_shapes and plan.to_hf.sources(name)[0] not in plan.fp32_keys
    )
    elements, largest, first = 0, 0.0, None
    for box in blocks(store.tensors[name]):
        expected = read(store, name, box)
        try:
            found = read(exported, name, box)
        except DamagedError as damage:
            return _Difference(name, damage=damage)
        if rounding and rounded:
            expected = expected.astype(np.float32).astype(DTYPES[rounding].numpy)
            if subject.profile.convert.dtype == "source":
                found = found.astype(np.float32).astype(expected.dtype)
        if found.dtype != expected.dtype:  # Widening is exact, and some tools store norms in fp32.
            found, expected = found.astype(np.float32), expected.astype(np.float32)
        differs = bits(found) != bits(expected)
        if count := int(np.count_nonzero(differs)):
            index: list[int] = np.argwhere(differs)[0].tolist()
            first = first or point(axis[i] for axis, i in zip(box, index, strict=True))
            with np.errstate(all="ignore"):
                gap = np.abs(found.astype(np.float32) - expected.astype(np.float32)).max()
            elements, largest = elements + count, float(np.max([largest, gap]))
    return _Difference(name, elements, largest, first=first)


def _case(subject: Subject, found: _Difference) -> FailedCase:
    plan = subject.source.plan
    weight = weight_behind(plan, found.name, found.first) if found.name in plan.hf_shapes else None
    location = subject.place_of(weight.key, weight.layer) if weight else Location(tensor=found.name)
    if found.damage:
        return subject.case(
            _GATE,
            f"{found.name} cannot be read back: {found.damage.cause}",
            "Copy the checkpoint again, or import the model again; then check the disk.",
            owner="environment",
            location=location,
            cause="bytes changed after they were written",
        )
    return subject.case(
        _GATE,
        f"{found.name} comes back with {found.elements:,} other values, "
        f"off by up to {found.largest:.3g}",
        RECONVERT,
        "If the checkpoint has been trained since, verify it against its own export instead.",
        location=location,
        cause=confirmed_cause(subject, weight) if weight else None,
    )


def _second_keys(subject: Subject) -> list[FailedCase]:
    try:
        keys = contradicting(subject.found, subject.weights)
    except DamagedError as damage:
        keys = [damage.tensor or ""]
    symptom = "{} does not hold the same weight as its other key"
    return [
        subject.case(_GATE, symptom.format(k), RECONVERT, location=subject.place_of(k))
        for k in keys
    ]
