"""The `finite` gate: no weight of the checkpoint is NaN or infinite."""

from collections import Counter

import numpy as np

from ...bridge.boxes import point, whole
from ...bridge.formats.files import DamagedError
from ...bridge.tensors import bits, blocks, read
from ..evidence import Findings, judged
from ..subject import Subject

# A value is not finite if all the bits of its exponent are set.
_EXPONENT = {"float64": 0x7FF << 52, "float32": 0xFF << 23, "float16": 0x7C00, "bfloat16": 0x7F80}


def check(subject: Subject) -> Findings:
    """Count such values, weight by weight."""
    store = subject.weights
    counts = Counter[tuple[str, int | None]]()
    unread: list[str] = []
    for weight in subject.source.plan.weights:
        if not (info := store.tensors.get(weight.key)):
            unread.append(weight.key)
            continue
        layer, mask = point(weight.index(None)), _EXPONENT[info.dtype]
        try:
            for box in blocks(info, layer + whole(info.shape[len(layer) :])):
                values = bits(read(store, weight.key, box))
                counts[weight.key, weight.layer] += int(np.count_nonzero(values & mask == mask))
        except DamagedError:
            unread.append(weight.key)
    cases = [
        subject.case(
            "finite",
            f"{key} has {count:,} values that are NaN or infinite",
            "If the source has them too, go back to an earlier version of the model.",
            location=subject.place_of(key, layer),
        )
        for (key, layer), count in counts.items()
        if count
    ]
    metrics = {"non_finite_values": counts.total(), "unreadable_weights": len(unread)}
    notes = [f"{unread[0]} could not be read"] if unread else []
    return judged("finite", cases, metrics, dict.fromkeys(metrics, 0), notes)
