"""The phases of a port. Each takes the findings so far, and delivers before it returns its own.

They are plain functions, which the flow makes tasks of.
"""

import logging
import platform
import time
from collections.abc import Callable, Sequence
from dataclasses import astuple
from functools import partial
from importlib.metadata import version

from ..common.errors import InputError
from ..common.fingerprints import digest, key
from ..porting.gates import distributed, local, recorded
from ..porting.gates.knowledge import other_plugins
from ..porting.generating import mapping, rendering
from ..porting.generating.rendering import Adaptation
from ..training.backends.fsdp2.backend import plugin_files
from ..training.events import Event, Started, Step
from ..validation.evidence import Findings, Stage, now
from ..validation.port_record import Change, Known, Part, PortRecord, Probe
from ..validation.reports.deliverables import write_deliverables
from ..validation.reports.files import SUMMARY, store
from .preflight.porting import PortJob
from .runs.folder import this_machine

_log = logging.getLogger(__name__)


def knowledge_gate(job: PortJob) -> Findings:
    """K0: read both repositories, probe the entry points, and check every claim."""
    job.folder.withdraw_verdict()
    inputs = key(job.source_inputs, [*map(astuple, other_plugins(job.subject.spec))])
    work = partial(local.check_knowledge, job.subject, job.workspace(local.TAPE))
    if job.subject.spec.source_entrypoints.command:
        # A script may read files anywhere, so it is always recorded anew.
        inputs = key(inputs, now(), time.monotonic())
    return _delivered(job, Findings(), job.folder.once("knowledge", work, inputs=inputs))


def discovery(job: PortJob, known: Findings) -> Findings:
    """List the entry points, and what they need."""
    spec, probe = job.subject.spec, _probe(known)
    entries = (
        mapping.inventory(spec, probe)
        if isinstance(probe, Probe)
        else recorded.inventory(spec, probe)
    )
    return _delivered(job, known, Findings(port=PortRecord(inventory=[*entries])))


def map_contracts(job: PortJob, known: Findings) -> Findings:
    """Decide what is reused, and what must be adapted."""
    probe = _probe(known)
    items = (
        mapping.items(job.subject.spec, probe)
        if isinstance(probe, Probe)
        else recorded.items(probe)
    )
    return _delivered(job, known, Findings(port=PortRecord(items=items)))


def adaptations(job: PortJob, known: Findings) -> list[Adaptation]:
    """List the model's adaptations, from the one that an earlier port has settled on."""
    spec, probe, present = job.subject.spec, _probe(known), job.subject.target.generated("model")
    found = rendering.adaptations(spec, probe)
    texts = [rendering.model_plugin(spec, probe, adaptation) for adaptation in found]
    return found[texts.index(present) if present in texts else 0 :]


def adapt_model(
    job: PortJob, known: Findings, adaptation: Adaptation, tried: Sequence[str]
) -> Findings:
    """Generate the model's plugin."""
    text = rendering.model_plugin(job.subject.spec, _probe(known), adaptation)
    found = _generated(job, known, "model", text, str(adaptation), tried)
    is_whole = not adaptation.blocks and not job.subject.target.is_edited("model")
    whole = "the model is one shard, so each rank gathers all of it"
    return found + Findings(port=PortRecord(caveats=[whole] * is_whole))


def adapt_data(job: PortJob, known: Findings) -> Findings:
    """Generate the dataset's plugin."""
    probe = _probe(known)
    how = "the script's own lines make its batches"
    if isinstance(probe, Probe):
        how = f"`{probe.data.collate}` becomes a dict of `{', '.join(probe.data.fields)}`"
    return _generated(job, known, "data", rendering.data_plugin(job.subject.spec, probe), how)


def adapt_config(job: PortJob, known: Findings) -> Findings:
    """Generate the profile."""
    rate = known.port and known.port.learning_rate
    how = "it names both plugins and the assets" + (
        ", with the script's learning rate" if rate else ""
    )
    text = rendering.profile(job.subject.spec, rate, known.port and known.port.recording)
    return _generated(job, known, "config", text, how)


def functional_gate(job: PortJob, known: Findings) -> Findings:
    """Check that the plugins register and build."""
    recording = known.port and known.port.recording
    work = partial(local.check_functional, job.subject, job.workspace("functional"), recording)
    return _gate(job, known, "functional", work, ("model.", "data.", "train.plugin", "train.seed"))


def reliability_gate(job: PortJob, known: Findings) -> Findings:
    """Try bad settings, and both ways of loading."""
    work = partial(
        local.check_reliability, job.subject, _probe(known), job.workspace("reliability")
    )
    return _gate(job, known, "reliability", work, ("model.", "data.", "train.plugin", "train.seed"))


def distributed_gates(job: PortJob, known: Findings) -> Findings:
    """Prove parity with the source on real ranks, and that their run resumes."""
    folder = job.workspace("run")
    work = partial(distributed.check_distributed, job.subject, _probe(known), folder, _show)
    return _gate(job, known, "parity and train", work, ("",))


def conclude(job: PortJob) -> Findings:
    """Prove that the source is untouched, and say where everything is."""
    subject = job.subject
    found = local.check_untouched(subject, job.source_hashes, job.workspace("source"))
    provenance = {
        "spec": str(subject.file),
        "source": str(subject.spec.source_repo_path),
        "target": str(subject.spec.target_repo_path),
        "modality": subject.spec.model_identity.modality,
        **{package: version(package) for package in ("megaferry", "torch")},
        "python": platform.python_version(),
        "verified_at": now(),
    }
    port = PortRecord(train_command=subject.train_command())
    paths = {"summary": str(job.folder.path / SUMMARY)}
    return Findings(provenance=provenance, paths=paths, port=port) + found


def _probe(known: Findings) -> Known:
    assert known.port
    assert known.port.known
    return known.port.known


def _delivered(job: PortJob, known: Findings, found: Findings) -> Findings:
    write_deliverables(known + found, job.name, job.folder.path)
    return found


def _generated(
    job: PortJob, known: Findings, owner: Part, text: str, how: str, tried: Sequence[str] = ()
) -> Findings:
    target = job.subject.target
    file, written = target.files[owner], target.write(owner, text)
    status = "written" if written else "edited" if target.is_edited(owner) else "unchanged"
    proposal = job.folder.path / owner / f"proposed_{file.name}"
    name = f"{owner}/{proposal.name}"
    store(job.folder.path, {name: text} if status == "edited" else {}, [name])
    _log.info("%s: %s is %s", owner, file, "edited, and kept" if status == "edited" else status)
    job.folder.stages.append(Stage(name=owner, seconds=0, reused=not written))
    change = Change(
        owner=owner,
        path=str(file),
        sha256=target.sha256(owner),
        status=status,
        adaptation="your own" if status == "edited" else how,
        tried=[*tried],
        proposal=str(proposal) if status == "edited" else None,
    )
    paths = {"profile": str(file)} if owner == "config" else {}
    return _delivered(job, known, Findings(port=PortRecord(changes=[change]), paths=paths))


def _gate(
    job: PortJob,
    known: Findings,
    name: str,
    work: Callable[[], Findings],
    settings: tuple[str, ...],
) -> Findings:
    """Run a gate, unless it has passed with the same source, plugins, assets and `settings`."""
    try:
        profile = job.subject.profile()
    except InputError as error:  # The gate reports it.
        inputs = key(error.cause)
    else:
        data, model = profile.data.dataset_param, profile.model
        code = sorted(
            {near for file in plugin_files(profile) for near in file.parent.glob("**/*.py")}
        )
        read = [*code, model.model_path, *data.dataset_path, data.image_root]
        chosen = {k: v for k, v in profile.flat().items() if k.startswith(settings)}
        inputs = key(job.source_inputs, digest(filter(None, read)), chosen, this_machine())
        inputs = (
            key(inputs, recording.model_dump())
            if (recording := known.port and known.port.recording)
            else inputs
        )
    return _delivered(job, known, job.folder.once(name, work, inputs=inputs))


def _show(event: Event) -> None:
    if isinstance(event, Started) and event.step:
        _log.info("  resuming after step %d", event.step)
    elif isinstance(event, Step):
        _log.info("  step %d, loss %.4f", event.step, event.loss)
