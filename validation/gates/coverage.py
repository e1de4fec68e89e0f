"""The `coverage` gate: every tensor of both sides has a fate, and the plan moves all of it."""

from collections import Counter
from collections.abc import Iterator
from math import prod
from typing import Any

from ...bridge.boxes import volume
from ...bridge.megatron.weights import extra_state_keys
from ...bridge.tensors import TensorInfo
from .. import schemas
from ..evidence import Findings, judged
from ..subject import RECONVERT, Subject


def check(subject: Subject) -> Findings:
    """Hold the tensor manifest and the plan to their schemas, and report all violations."""
    found, source = subject.found, subject.source
    manifest = list(_manifest(subject))
    moves = [
        {"name": move.target, "read": volume(move.source_box), "written": volume(move.target_box)}
        for move in source.plan.moves
    ]
    problems: dict[str, str] = {}
    for schema, rows in ((schemas.MANIFEST, manifest), (schemas.PLAN, moves)):
        for index, broken in schemas.violations(schema, rows).items():
            problems[str(rows[index]["name"])] = str(rows[index].get("problem") or broken)

    notes = [f"{key} has {rows} rows of padding" for key, rows in found.padding.items()]
    notes += [
        f"{n} tensors are carried: {why}"
        for why, n in Counter(source.plan.carried.values()).items()
    ]
    if lacking := _lacking_extra_state(subject):
        notes.append(
            f"Megatron's default loader will miss {len(lacking)} items, such as {lacking[0]}"
        )
    cases = [
        subject.case("coverage", f"{name} {problem}", RECONVERT, location=subject.place_of(name))
        for name, problem in problems.items()
    ]
    metrics = {"violations": len(cases), "tensors": len(source.store.tensors)}
    return judged("coverage", cases, metrics, {"violations": 0}, notes)


def _manifest(subject: Subject) -> Iterator[dict[str, Any]]:
    source, found, plan = subject.source, subject.found, subject.source.plan
    read, written = Counter[str](), Counter[str]()
    for move in plan.moves:
        read[move.source] += volume(move.source_box)
        written[move.target] += volume(move.target_box)
    fates = dict.fromkeys(plan.hf, "moved") | dict.fromkeys(plan.tied, "alias")
    fates |= dict.fromkeys(plan.carried, "carried")
    for name, info in source.store.tensors.items():
        yield _row("source", name, fates.get(name, ""), info, read[name])
    for name in plan.dropped:
        yield _row("source", name, "dropped")
    for key, tensor in found.tensors.items():
        fate = "moved" if key in plan.megatron else "alias"
        yield _row("checkpoint", key, fate, tensor.info, written[key])
    problems = dict(found.problems)
    if subject.checkpoint.record:
        problems |= {
            n: "was not carried" for n in plan.carried if n not in subject.checkpoint.carried
        }
    for key, problem in problems.items():
        yield _row("checkpoint", key, "") | {"problem": problem}


def _row(
    side: str, name: str, fate: str, info: TensorInfo | None = None, planned: int = 0
) -> dict[str, Any]:
    described = {"dtype": info.dtype, "elements": prod(info.shape)} if info else {}
    row = {"side": side, "name": name, "fate": fate, "dtype": "", "elements": 0, "problem": ""}
    return row | described | {"planned": planned}


def _lacking_extra_state(subject: Subject) -> list[str]:
    found, checkpoint = subject.found, subject.checkpoint
    if checkpoint.is_legacy or found.unstacked or found.singleton or found.renumbered:
        return []
    keys = extra_state_keys(subject.source.config.architecture)
    items = set(checkpoint.items)
    return [key for key in keys if key not in items and ".linear_" in key and "norm" not in key]
