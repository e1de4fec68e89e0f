"""The `parallel` gate: the same logits at the layout that the user will train at."""

import shutil
import tempfile
from dataclasses import asdict, replace
from pathlib import Path

import torch

from ...training.job import choose_layout
from ...training.launcher import launch
from ..evidence import Command, Findings, Location, judged, now, skipped, within
from ..running import memory, sharded
from ..running.probes import make_probes
from ..running.reference import open_reference
from ..running.trace import OUTPUT, Expectation
from ..subject import Subject


def check(subject: Subject) -> Findings:
    """Run real ranks, each loading its own slices, and compare their logits with the reference."""
    given = subject.profile.parallel
    if given.tp * given.pp * given.cp * given.ep == 1:
        return skipped("parallel", "every rank of this layout holds the whole model")
    layout = choose_layout(subject.source.config.architecture, subject.profile)
    # Replicas add nothing, beyond those that share the experts out.
    layout = replace(layout, dp=min(layout.dp, layout.ep))
    on_cpu = not torch.cuda.is_available()
    if not on_cpu and layout.ranks > torch.cuda.device_count():
        return skipped("parallel", f"its {layout.ranks} ranks need more GPUs than this machine has")
    if on_cpu and memory.needed(subject, memory.FORWARD * layout.dp * layout.cp) > memory.available(
        subject
    ):
        return skipped("parallel", "the ranks' parts of the model do not fit this machine in fp32")

    probe = make_probes(subject)[0][0]
    unit = 2 * layout.cp * layout.tp
    expected = Expectation([probe.shortened(len(probe.ids) // unit * unit)])
    with torch.no_grad(), open_reference(subject) as reference:
        reference.run_with_twins(expected)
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
    metrics = {"max_abs_diff": worst, **asdict(layout)}
    command = Command(
        name="parallel", command=ended.command, exit_code=0, timestamp=now(), log_excerpt=log
    )
    return judged("parallel", cases, metrics, {"max_abs_diff": limit}) + Findings(
        commands=[command]
    )
