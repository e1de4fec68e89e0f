"""The `parallel` gate: the same logits at the layout that the user will train at."""

import shutil
import tempfile
from pathlib import Path

import torch

from ...bridge.megatron.layouts import Layout
from ...training.launch.launcher import launch
from ...training.planning.layout import NoLayoutFits, layout_to_check
from ..evidence import Command, Findings, Location, judged, now, skipped, within
from ..models import memory, sharded
from ..models.image_probe import image_probes
from ..models.probes import make_probes
from ..models.reference import open_reference
from ..models.trace import OUTPUT, Expectation
from ..subject import Subject

#: What a rank's process holds beside its part of the model.
_RANK_BYTES = 600 << 20


def check(subject: Subject) -> Findings:
    """Run real ranks, each loading its own slices, and compare their logits with the reference."""
    try:
        layout = layout_to_check(subject.source.config.architecture, subject.profile)
    except NoLayoutFits:
        return skipped("parallel", "no layout was given, and none could train it on these GPUs")
    if obstacle := _obstacle(layout):
        return skipped("parallel", obstacle)
    if not _fits(subject, layout):
        reason = f"the ranks of {layout} do not fit this machine in fp32"
        return skipped("parallel", reason, for_now=True)

    probe = make_probes(subject)[0][0]
    unit = 2 * layout.cp * layout.tp
    (probe,) = image_probes(subject, most=2, tail=len(probe.ids) + unit)[0] or [probe]
    expected = Expectation([probe.shortened(len(probe.ids) // unit * unit)])
    with torch.no_grad(), open_reference(subject) as reference:
        reference.run_with_noise_baseline(expected)
    # It stays if the ranks fail, because the error points to their log.
    workspace = Path(tempfile.mkdtemp(prefix="megaferry-parallel-"))
    sharded.write_job(workspace, subject, layout, expected)
    ended = launch(sharded.__name__, workspace, layout.ranks).check()
    log = ended.log.read_text(errors="replace")[-2000:]
    differences = sharded.read_differences(workspace)
    shutil.rmtree(workspace)

    limit = float(expected.logit_limit()[0])
    cases = [
        subject.case(
            "parallel",
            f"with {layout}, the logits of rank {rank} differ by {difference:.2g} "
            f"(limit {limit:.2g})",
            "If the logits gate passed, the fault is in this layout: train at another.",
            location=Location(rank=rank, module=OUTPUT.module),
        )
        for rank, difference in differences.items()
        if not within(difference, limit)
    ]
    worst = float(torch.tensor(list(differences.values()), dtype=torch.float64).max())
    metrics = {"max_abs_diff": worst, **layout.sizes}
    metrics |= {"images": len(probe.images.each)} if probe.images else {}
    command = Command(
        name="parallel", command=ended.command, exit_code=0, timestamp=now(), log_excerpt=log
    )
    return judged("parallel", cases, metrics, {"max_abs_diff": limit}) + Findings(
        commands=[command]
    )


def _obstacle(layout: Layout) -> str | None:
    if layout.ranks == 1:
        return "every rank of this layout holds the whole model"
    if torch.cuda.is_available() and layout.ranks > torch.cuda.device_count():
        return f"{layout} needs more GPUs than this machine has"
    return None


def _fits(subject: Subject, layout: Layout) -> bool:
    whole = memory.needed(subject, memory.FORWARD)
    if torch.cuda.is_available():
        return whole / (layout.tp * layout.pp) <= memory.available(subject)
    return whole * layout.dp * layout.cp + layout.ranks * _RANK_BYTES <= memory.available(subject)
