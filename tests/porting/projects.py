"""Copies of the examples to change, and ways to port them that cost less than the command."""

import multiprocessing
import os
import runpy
import shlex
import shutil
import tempfile
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import pytest
import yaml

from commands import megaferry
from megaferry.porting.gates.checks import _check_kept_lines
from megaferry.porting.generating import rendering
from megaferry.porting.probing.probe import probe
from megaferry.porting.recording.deriving import record
from megaferry.tasks.preflight.porting import GATES, preflight_port
from megaferry.tasks.preflight.request import Request
from megaferry.training.faults import Fault
from megaferry.training.plugins import Lines, Script
from megaferry.validation.evidence import Evidence
from megaferry.validation.reports.deliverables import write_deliverables

EXAMPLES = Path(__file__).parents[2] / "examples"
_SERVER = multiprocessing.get_context("forkserver")
_SERVER.set_forkserver_preload(
    [
        *("megaferry.porting.probing.probe", "megaferry.porting.gates.checks", "pytest"),
        "megaferry.training.backends.fsdp2.sharding",
        "torch.fx.experimental.symbolic_shapes",  # The first backward pass imports it.
    ]
)


def forked(function, *arguments):
    """Call a function in a fresh process, which has torch imported already."""
    with (
        tempfile.TemporaryDirectory() as folder,
        ProcessPoolExecutor(1, _SERVER, os.chdir, (folder,)) as pool,
    ):
        return pool.submit(function, *arguments).result()


def prepare(name, folder):
    ignored = shutil.ignore_patterns("build", "__pycache__")
    shutil.copytree(EXAMPLES / f"port-{name}", folder, ignore=ignored)
    runpy.run_path(str(folder / "prepare.py"))
    return Project(folder)


@dataclass
class Project:
    folder: Path

    @property
    def spec(self):
        return self.folder / "spec.yaml"

    @property
    def out(self):
        return self.folder / "out"

    def copy(self, folder):
        return Project(shutil.copytree(self.folder, folder))

    def file(self, name):
        """A file of the example, or the generated one of an owner."""
        return self.job().subject.target.files.get(name) or self.folder / name

    def edit(self, name, old, new):
        text = (file := self.file(name)).read_text()
        assert old in text, text
        file.write_text(text.replace(old, new, 1))

    def say(self, **sections):
        """Change sections of the spec. Of a mapping, only the given keys change."""
        spec = yaml.safe_load(self.spec.read_text())
        for name, value in sections.items():
            spec[name] = spec.get(name, {}) | value if isinstance(value, dict) else value
        self.spec.write_text(yaml.safe_dump(spec))

    def job(self, *overrides):
        return preflight_port(Request.of(str(self.spec), str(self.out), (), overrides))

    def probe(self):
        return forked(probe, self.job().subject.spec)

    def generate(self):
        """Probe, and write the three files with the first adaptation."""
        found, subject = self.probe(), self.job().subject
        spec, target = subject.spec, subject.target
        first = rendering.adaptations(spec, found)[0]
        target.write("model", rendering.model_plugin(spec, found, first))
        target.write("data", rendering.data_plugin(spec, found))
        target.write("config", rendering.profile(spec, None))
        return found

    def port(self, *overrides):
        """Run the flow's phases, as plain calls."""
        from megaferry.flows.porting import phases

        job = self.job(*overrides)
        with job.folder.claimed():
            findings = phases(job, lambda function: function)
        evidence = Evidence.conclude(findings, GATES, model=job.name, stages=job.folder.stages)
        write_deliverables(evidence, job.name, self.out)
        return evidence


def run_command(command, *more):
    """Run a command of the evidence."""
    program, *words = shlex.split(command)
    assert program == "megaferry"
    return megaferry(*words, *more)


def refusal(spec, folder):
    with pytest.raises(Fault) as caught:
        record(spec, folder)
    return f"{caught.value.cause} {caught.value.remedy}"


def recorded(spec, folder):
    found = record(spec, folder)
    loop = {file: Lines(**lines) for file, lines in found.loop.items()}
    command = spec.source_entrypoints.command
    own = Script(spec.source_repo_path, command, loop, found.fields, found.accumulation)
    try:
        _check_kept_lines(own, 5)
    except Fault as fault:
        return fault.cause
    steps = [(len(own.batches(n)), own.schedule(n, "lr")[0]["lr"]) for n in range(1, 10)]
    return found, steps
