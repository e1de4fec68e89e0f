"""Run the verification gates within the test's own process."""

from pathlib import Path

from megaferry.bridge.hf import hub
from megaferry.bridge.hf.source import open_source
from megaferry.bridge.megatron.checkpoint import open_checkpoint
from megaferry.profiles import load_profile
from megaferry.validation.evidence import VERIFICATION, Evidence
from megaferry.validation.subject import Subject, recheck_command
from megaferry.validation.verification import verify


def subject_of(source, checkpoint, *overrides):
    profile = load_profile((), overrides)
    opened = open_source(hub.locate(source), profile.convert)
    command = recheck_command(str(source), Path(checkpoint), profile)
    return Subject(opened, open_checkpoint(checkpoint), profile, command)


def verified(source, checkpoint, *overrides):
    findings = verify(subject_of(source, checkpoint, *overrides))
    return Evidence.conclude(findings, VERIFICATION, model=str(source))


def statuses(evidence):
    return {gate.name: gate.status for gate in evidence.gates}


def gate(evidence, name):
    return next(gate for gate in evidence.gates if gate.name == name)


def first_case(evidence, name):
    return next((case for case in evidence.failed_cases if case.gate == name), None)
