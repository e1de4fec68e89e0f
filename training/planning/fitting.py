"""Whether a layout fits the machine, and what the user should know of it."""

from collections.abc import Iterator
from math import ceil

import psutil

from ...bridge.architecture import Architecture
from ...bridge.megatron.layouts import Layout
from ...profiles.settings import Profile
from .devices import gpu_bytes
from .layout import SAVE_MEMORY, gpus_per_node, leaving_nodes, memory_of, ranked_layouts, with_room

# On a GPU: CUDA's context and NCCL's buffers. On a CPU: Python, its packages and malloc's slack.
_ON_A_GPU, _ON_A_CPU = 2 << 30, 1126 << 20
_TIGHT = 0.9


def runtime_bytes(profile: Profile) -> int:
    """Return what a rank needs beside its tensors."""
    return min(_ON_A_GPU, gpu_bytes(profile) // 10) if gpus_per_node(profile) else _ON_A_CPU


def room_for_a_rank(profile: Profile, layout: Layout) -> int:
    """Return a GPU's bytes, or a CPU rank's share of this machine's."""
    if gpus_per_node(profile):
        return gpu_bytes(profile)
    return psutil.virtual_memory().total // ceil(layout.ranks / profile.machine.nodes)


def gibibytes(count: float) -> str:
    """Show a number of bytes as a GPU's memory is counted."""
    return f"{count / 2**30:,.{1 if count < 10 * 2**30 else 0}f} GiB"


def memory_warning(needed: float, profile: Profile, layout: Layout) -> str | None:
    """Say that a rank's tensors do not fit, or barely do."""
    needed, room = needed + runtime_bytes(profile), room_for_a_rank(profile, layout)
    place = "GPU" if gpus_per_node(profile) else "rank"
    words = (
        f"{layout} needs about {gibibytes(needed)} for each {place}, which has {gibibytes(room)}"
    )
    if needed > room:
        return f"{words}, so it will not fit"
    return f"{words}, so it may not fit" if needed > _TIGHT * room else None


def layout_warnings(model: Architecture, profile: Profile, layout: Layout) -> Iterator[str]:
    """Say what is wrong with a layout, and name one that is better."""
    gpus = gpus_per_node(profile) * profile.machine.nodes
    crowded = memory_warning(memory_of(model, profile, layout).total, profile, layout)
    leaving = leaving_nodes(model, profile, layout) if gpus else []
    if not (crowded or leaving):
        return
    free = untyped(profile)
    better = with_room(ranked_layouts(model, free, gpus), free) if gpus else []
    if crowded:
        yield f"{crowded}. " + (f"{better[0]} fits" if better else SAVE_MEMORY.removesuffix("."))
    if leaving:
        inside = next((other for other in better if not leaving_nodes(model, free, other)), None)
        yield (
            f"{layout} sends {' and '.join(leaving)} traffic between nodes, which is slow. "
            + (f"{inside} does not" if inside else "No layout that fits keeps it inside one")
        )


def untyped(profile: Profile) -> Profile:
    """Return the settings without those that suit one layout alone."""
    unset = dict.fromkeys(("dp", "etp", "first_stage_layers", "last_stage_layers", "sequence"))
    return profile.changing(parallel={**unset, "tp": 1, "pp": 1, "cp": 1, "ep": 1, "vp": 1})
