"""Choose how a job is spread over ranks, and refuse what does not fit."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import product
from math import gcd

from ...bridge.architecture import Architecture
from ...bridge.megatron.layouts import (
    Layout,
    end_stages,
    expert_tp,
    layouts_for,
    misfits,
)
from ...common.errors import InputError, listed
from ...profiles.settings import Profile
from .devices import find_gpus, gpu_bytes
from .memory import Memory, memory_per_rank, teacher_bytes
from .teacher import teacher_model

# The rest is for the allocator's slack, CUDA's context and NCCL's buffers.
_USABLE_MEMORY = 0.85
SAVE_MEMORY = (
    "Set parallel.recompute=full or train.precision=bf16, shorten train.seq_len, train adapters, "
    "or add nodes."
)
# Enough for a forward pass to keep a device busy.
_MICRO_BATCH_TOKENS = 2048


class NoLayoutFits(InputError):
    """No layout was given, and the GPUs have too little memory for any."""


def count_gpus() -> int:
    """Count the GPUs of this machine on which CUDA works."""
    return find_gpus().count


def gpus_per_node(profile: Profile) -> int:
    """Return how many GPUs each node has for this job."""
    return count_gpus() if profile.machine.gpus is None else profile.machine.gpus


def is_typed(profile: Profile) -> bool:
    """Tell whether the settings give any size of the layout."""
    given = profile.parallel
    return bool(given.tp * given.pp * given.cp * given.ep > 1 or given.dp or given.etp)


def choose_layout(model: Architecture, profile: Profile) -> Layout:
    """Complete the layout in the settings.

    With none given, a CPU gets two ranks. GPUs are all used, as far as the batch allows, with the
    model split as little as their memory requires.

    Raises:
        InputError: It does not divide the model. The message lists layouts that do.
    """
    given, gpus = profile.parallel, gpus_per_node(profile) * profile.machine.nodes
    split = given.tp * given.pp * given.cp
    if gpus and not is_typed(profile):
        return _best_for_gpus(model, profile, gpus)
    wanted = max(1, (gpus or 2) // split)
    sizes = [dp for dp in range(wanted, 0, -1) if _divides_batch(dp, profile)]
    layout = Layout(tp=given.tp, pp=given.pp, cp=given.cp, ep=given.ep)
    layout = replace(layout, etp=given.etp) if given.etp != given.tp else layout
    within = max(1, layout.expert_ranks)
    usable = [dp for dp in sizes if dp * within % given.ep == 0]
    layout = replace(layout, dp=given.dp or next(iter(usable), max(1, given.ep // within)))
    problems = misfits(model, layout, uneven=True)
    if 0 < gpus < layout.ranks:
        problems.append(f"it needs {layout.ranks} GPUs, and there are {gpus}")
    if problems:
        ranks = min(layout.ranks, gpus or layout.ranks)
        fitting = ", ".join(map(str, layouts_for(model, ranks)))
        cause = problems[0] if len(problems) == 1 else listed("the layout does not fit", problems)
        raise InputError(cause, f"Layouts that fit {ranks} ranks: {fitting}")
    return layout


def layout_to_check(model: Architecture, profile: Profile) -> Layout:
    """Return the layout that training would take, less the replicas that only repeat its work."""
    layout = choose_layout(model, profile)
    return replace(layout, dp=layout.ep // gcd(layout.ep, layout.expert_ranks))


def micro_batch(profile: Profile, layout: Layout) -> int:
    """Return the sequences in one forward pass: as given, or as many as keep a pipeline full."""
    train = profile.train
    own = train.global_batch // layout.dp
    tokens = train.seq_len * train.sequences_per_row
    most = min(_MICRO_BATCH_TOKENS * layout.cp // tokens, own // layout.pp)
    # Virtual stages take their micro-batches in groups of one for each stage.
    group = layout.pp if profile.parallel.vp > 1 else 1
    return train.micro_batch or next((n for n in range(most, 0, -1) if own % (n * group) == 0), 1)


def stage_ends(model: Architecture, profile: Profile, layout: Layout) -> tuple[int, int] | None:
    """Return the layers of the first and the last stage, or `None` if all stages are equal."""
    first, last = profile.parallel.first_stage_layers, profile.parallel.last_stage_layers
    if not (first or last):
        return end_stages(model.num_layers, layout.pp) if model.num_layers % layout.pp else None
    share = (model.num_layers - (first or last or 0)) // max(1, layout.pp - 1)
    return first or share, last or share


def is_sequence_parallel(model: Architecture, profile: Profile, layout: Layout) -> bool:
    """Tell whether tensor-parallel ranks also split the sequence, which some layers require."""
    if profile.parallel.sequence is not None or layout.tp == 1:
        return bool(profile.parallel.sequence)
    is_needed = bool(model.num_moe_experts or model.dsa_indexer_topk)
    return is_needed or profile.train.seq_len % (layout.tp * layout.cp) == 0


def layout_problems(model: Architecture, profile: Profile, layout: Layout) -> Iterator[str]:
    """Say in each way in which the batch and the `parallel.*` settings do not fit a layout."""
    train, given = profile.train, profile.parallel
    micro = micro_batch(profile, layout)
    if train.global_batch % (layout.dp * micro):
        yield (
            f"train.global_batch={train.global_batch} is not a multiple of "
            f"parallel.dp={layout.dp} x train.micro_batch={micro}"
        )
    elif given.vp > 1 and train.global_batch // (layout.dp * micro) % layout.pp:
        yield f"parallel.vp={given.vp} needs a multiple of parallel.pp={layout.pp} micro-batches"
    if layout.cp > 1 and train.seq_len % (2 * layout.cp):
        yield f"train.seq_len={train.seq_len} is not a multiple of 2 x parallel.cp={layout.cp}"
    if is_sequence_parallel(model, profile, layout):
        if layout.tp == 1:
            yield "parallel.sequence needs parallel.tp above 1"
        elif train.seq_len % (layout.tp * layout.cp):
            yield f"train.seq_len={train.seq_len} is not a multiple of parallel.tp x parallel.cp"
    elif layout.tp > 1 and model.num_moe_experts:
        yield "a mixture of experts under parallel.tp needs parallel.sequence"
    elif layout.tp > 1 and model.dsa_indexer_topk:
        yield "sparse attention under parallel.tp needs parallel.sequence"
    if layout.pp > 1:
        yield from _stage_problems(model, profile, layout)
    elif given.vp > 1 or given.first_stage_layers or given.last_stage_layers:
        yield "parallel.vp and the layers of the first and last stage need parallel.pp above 1"


def _stages(model: Architecture, profile: Profile, layout: Layout) -> list[int]:
    """Return the layers of each pipeline stage."""
    between = layout.pp - 2
    ends = stage_ends(model, profile, layout) or (model.num_layers // layout.pp,) * 2
    stages = [ends[0], *[(model.num_layers - sum(ends)) // max(1, between)] * between, ends[1]]
    return stages if layout.pp > 1 else [model.num_layers]


def _stage_problems(model: Architecture, profile: Profile, layout: Layout) -> Iterator[str]:
    stages, virtual = _stages(model, profile, layout), profile.parallel.vp
    if sum(stages) != model.num_layers or min(stages) < 1:
        yield (
            f"a first stage of {stages[0]} layers, a last of {stages[-1]} and {layout.pp - 2} "
            f"equal ones between them do not make this model's {model.num_layers}"
        )
    elif any(layers % virtual for layers in stages):
        yield f"parallel.vp={virtual} does not divide stages of {stages} layers"


def _divides_batch(dp: int, profile: Profile) -> bool:
    return profile.train.global_batch % (dp * (profile.train.micro_batch or 1)) == 0


def _divisors(number: int) -> list[int]:
    return [divisor for divisor in range(1, number + 1) if number % divisor == 0]


def memory_of(model: Architecture, profile: Profile, layout: Layout) -> Memory:
    """Estimate what the fullest rank of a layout holds."""
    return _memory(model, teacher_model(profile), profile, layout)


def _memory(
    model: Architecture, teacher: Architecture | None, profile: Profile, layout: Layout
) -> Memory:
    micro, stages = micro_batch(profile, layout), _stages(model, profile, layout)
    memory = memory_per_rank(model, profile, layout, micro, stages)
    return memory._replace(reference=teacher_bytes(teacher, profile, layout)) if teacher else memory


def leaving_nodes(model: Architecture, profile: Profile, layout: Layout) -> list[str]:
    """Name the kinds of parallelism that talk in every layer, and would do so between nodes."""
    on_a_node = max(1, layout.ranks // profile.machine.nodes)
    spans = {"tensor": layout.tp, "expert": (layout.ep > 1) * layout.ep * expert_tp(model, layout)}
    return [kind for kind, ranks in spans.items() if ranks and on_a_node % ranks]


def ranked_layouts(model: Architecture, profile: Profile, gpus: int) -> dict[Layout, float]:
    """Return the bytes of each layout that divides a job, the preferred layouts first."""
    within_node, ranks = _divisors(gpus_per_node(profile)), _divisors(gpus)
    candidates = (
        Layout(tp=tp, pp=pp, cp=cp, dp=dp, ep=ep, etp=etp)
        for tp, pp, cp, dp in product(within_node, ranks, within_node, ranks)
        if gpus % (tp * pp * cp * dp) == 0 and _divides_batch(dp, profile)
        for ep in (_divisors(tp * cp * dp) if model.num_moe_experts else [1])
        for etp in ([None, 1] if tp > 1 and ep > 1 else [None])
    )

    def preference(f: Layout) -> tuple[int, ...]:
        # A small batch leaves GPUs idle rather than have the model split for no reason.
        leaves = len(leaving_nodes(model, profile, f))
        return leaves, -f.dp, f.tp * f.pp * f.cp, f.cp, f.pp, expert_tp(model, f), f.ep

    teacher = teacher_model(profile)
    return {
        layout: _memory(model, teacher, profile, layout).total
        for layout in sorted(candidates, key=preference)
        if not misfits(model, layout, uneven=True)
        and not any(layout_problems(model, profile, layout))
    }


def with_room(needs: dict[Layout, float], profile: Profile) -> list[Layout]:
    """Return those of the layouts that leave a GPU some slack."""
    usable = _USABLE_MEMORY * gpu_bytes(profile)
    return [layout for layout, needed in needs.items() if needed <= usable]


def _best_for_gpus(model: Architecture, profile: Profile, gpus: int) -> Layout:
    if not (needs := ranked_layouts(model, profile, gpus)):
        return Layout()  # `layout_problems` says what is wrong with any layout.
    if fitting := with_room(needs, profile):
        return fitting[0]
    leanest, usable = min(needs, key=needs.__getitem__), _USABLE_MEMORY * gpu_bytes(profile)
    raise NoLayoutFits(
        f"no layout of {gpus} GPUs is likely to fit: the leanest, {leanest}, needs about "
        f"{needs[leanest] / 2**30:.0f} GiB on each, of {usable / 2**30:.0f} that can be used",
        f"{SAVE_MEMORY} To try all the same, give the layout yourself.",
    )
