"""The gates of a port that need no ranks. The source's code runs only in processes of its own."""

import shutil
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import Any

from ...common.errors import Bug, EnvironmentFailure, MegaferryError, listed
from ...training.faults import Fault
from ...training.launch.isolated import Called, isolated
from ...validation.evidence import FailedCase, Findings, Location, Owner, judged
from ...validation.gates.training import command_of
from ...validation.port_record import Claim, Known, PortRecord, Probe, Recording
from ..reading import read_script
from ..spec.schema import Named
from ..subject import Port, noted_checks
from ..untouched import logged_hashes, tree_digest
from . import knowledge, recorded
from .contracts import CONTRACTS, Trial
from .risks import guesses, risks

_NO_GPU = {"CUDA_VISIBLE_DEVICES": ""}
_TRIAL_SECONDS = 600
#: The knowledge gate's folder, in which a script is recorded.
TAPE = "knowledge"
_LAST_LINES = 8
UNCOMPARED = "the training script itself was not compared, since the spec has no command"


def check_knowledge(subject: Port, folder: Path) -> Findings:
    """Probe the entry points, try the contracts, and check each claim against what it cites."""
    spec = subject.spec
    called, port = (_recorded if spec.source_entrypoints.command else _probed)(subject, folder)
    cases = [failed(subject, "knowledge", called.outcome)] if not port.known else []
    trials = _try_contracts(folder / "contracts")
    claims, probe = [*port.claims, *knowledge.contract_claims(trials)], port.known
    refuted = [
        _refuted(subject, claim, reason)
        for claim in claims
        if (reason := knowledge.refutation(claim, probe))
    ]
    metrics = {"failed_probes": len(cases), "refuted_claims": len(refuted), "claims": len(claims)}
    similar = knowledge.similar(spec, probe) if probe else []
    port = port.model_copy(update={"claims": claims, "similar": similar})
    gate = judged("knowledge", cases + refuted, metrics, {"failed_probes": 0, "refuted_claims": 0})
    warnings = [
        r.text.replace("`", "").removesuffix(".") for r in port.risks if r.severity == "high"
    ]
    warnings += guesses(spec, port.probe) if port.probe else []
    return gate + Findings(commands=[command_of("knowledge", called)], port=port, warnings=warnings)


def _probed(subject: Port, folder: Path) -> tuple[Called[Any], PortRecord]:
    spec = subject.spec
    script = read_script(spec.source_repo_path / Named.of(spec.source_entrypoints.train).file)
    called = _call(subject, folder, partial(_run, "..probing.probe", "probe", spec))
    probe = called.outcome if isinstance(called.outcome, Probe) else None
    adam = script.optimizer and script.optimizer[0].startswith("Adam")
    return called, PortRecord(
        probe=probe,
        caveats=[UNCOMPARED],
        learning_rate=script.learning_rate if adam else None,
        claims=[*knowledge.claims(spec, script, probe)],
        risks=risks(spec, script, probe) if probe else [],
    )


def _recorded(subject: Port, folder: Path) -> tuple[Called[Any], PortRecord]:
    spec = subject.spec
    called = _call(subject, folder, partial(_run, "..recording.deriving", "record", spec, folder))
    if isinstance(found := called.outcome, Recording):
        said = {"claims": [*recorded.claims(found)], "caveats": [*recorded.caveats(spec, found)]}
        return called, PortRecord(recording=found, risks=[*recorded.risks(found)]).model_copy(
            update=said
        )
    printed = called.log.read_text(errors="replace").partition("Traceback (most")[0]
    last = "".join(
        f"\n    {line[:300]}" for line in printed.splitlines()[-_LAST_LINES:] if line.strip()
    )
    remedy = found.remedy
    if "did not end within" in found.cause:
        remedy = "Have the command train sooner or on less, or raise acceptance.timeout."
    error = type(found)(found.cause + f". It printed last:{last}" * bool(last), remedy)
    return replace(called, outcome=error), PortRecord()


def check_functional(subject: Port, folder: Path, recording: Recording | None = None) -> Findings:
    """Check that the plugins register and build, and that the profile agrees with them."""
    return _checked("functional", subject, folder, recording)


def check_reliability(subject: Port, probe: Known, folder: Path) -> Findings:
    """Try other and really bad settings on the plugins."""
    return _checked("reliability", subject, folder, probe)


def check_untouched(subject: Port, before: Mapping[str, str], folder: Path) -> Findings:
    """Hash the source again, and compare it with how it was before the port."""
    source = subject.spec.source_repo_path
    called = isolated(partial(logged_hashes, source), folder)
    after = called.result()
    changed = [name for name in sorted({*before, *after}) if before.get(name) != after.get(name)]
    cases = [
        FailedCase(
            gate="source_untouched",
            owner="environment",
            symptom=listed(f"files in {source} changed during the port", changed),
            fix_actions=["Restore them. If the source's code wrote them, have it write elsewhere."],
            recheck_command=subject.command(),
        )
    ]
    metrics = {"changed_files": len(changed), "files": len(before)}
    gate = judged("source_untouched", cases if changed else [], metrics, {"changed_files": 0})
    digests = {
        "source_sha256_before": tree_digest(before),
        "source_sha256_after": tree_digest(after),
    }
    return gate + Findings(commands=[command_of("source_untouched", called)], provenance=digests)


def failed(
    subject: Port, gate: str, error: MegaferryError, owner: Owner | None = None, **where: Any
) -> FailedCase:
    """Report an error of a gate. One that nobody owns has at least a way to see it again."""
    return FailedCase(
        gate=gate,
        owner=error.owner if isinstance(error, Fault) else owner or "environment",
        location=Location(**where),
        symptom=error.cause,
        fix_actions=[error.remedy or "Run the recheck command, which repeats this gate alone."],
        recheck_command=subject.command("--gate", gate),
    )


def _try_contracts(folder: Path) -> dict[str, Trial]:
    """None of the source's code runs here, so none of it can change how the backend behaves."""
    call = partial(_run, "..probing.contracts", "try_contracts")
    outcome = isolated(call, folder, timeout=_TRIAL_SECONDS, environment=_NO_GPU).outcome
    if isinstance(outcome, MegaferryError):
        failure = f"it could not be tried: {outcome.cause}. {outcome.remedy}"
        return dict.fromkeys(CONTRACTS, Trial(None, failure))
    return outcome


def _refuted(subject: Port, claim: Claim, reason: str) -> FailedCase:
    is_ours = claim.about == "contract"
    return FailedCase(
        gate="knowledge",
        owner="environment" if is_ours else claim.owner,
        location=Location(field=claim.probe),
        symptom=f"a claim does not check out: {claim.text} But {reason}",
        fix_actions=[
            "The source is not at fault. Reinstall megaferry and torch; if it stays, report a bug."
            if is_ours
            else "Have the spec name the file that really defines it, and port again."
        ],
        recheck_command=subject.command("--gate", "knowledge"),
    )


def _checked(gate: str, subject: Port, folder: Path, *arguments: object) -> Findings:
    called = _call(subject, folder, partial(_run, ".checks", gate, subject, *arguments))
    checks, cases = noted_checks(folder), list[FailedCase]()
    if isinstance(error := called.outcome, MegaferryError):
        cases.append(failed(subject, gate, error, field=checks[-1].subject if checks else None))
    metrics = {"failed_checks": len(cases), "checks": len(checks)}
    found = Findings(commands=[command_of(gate, called)], port=PortRecord(checks=checks))
    return judged(gate, cases, metrics, {"failed_checks": 0}) + found


def _call(subject: Port, folder: Path, call: Callable[[], Any]) -> Called[Any]:
    shutil.rmtree(folder, ignore_errors=True)
    timeout = subject.spec.acceptance.timeout
    called = isolated(call, folder, timeout=timeout, environment=_NO_GPU)
    if isinstance(called.outcome, EnvironmentFailure | Bug) and called.exit_code == 1:
        raise called.outcome  # It says nothing about the port.
    return called


def _run(module: str, function: str, *arguments: object) -> Any:
    """Call a function by its name, so that only the subprocess pays for importing torch."""
    return getattr(import_module(module, __package__), function)(*arguments)
