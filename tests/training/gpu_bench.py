"""A workbench whose cases share a rank, and in which one that fails or hangs fails alone."""

import json
import os
import time
import traceback

import pytest
from case_loop import DONE
from workbench import Workbench, importing_tests

from megaferry.training.backends import checkpoints
from megaferry.training.launch.launcher import Torchrun
from megaferry.training.launch.process import LOG
from megaferry.training.run import prepare
from tiny import edit_config, edit_tensors

#: Set by the bundle's script, to run the GPU tests on a CPU.
REHEARSAL = bool(os.environ.get("MEGAFERRY_REHEARSAL"))
_PATIENCE = float(os.environ.get("MEGAFERRY_JOB_SECONDS", 600))
_PROGRAMS = {"megatron": "many_jobs", "fsdp2": "fsdp_jobs"}


class GpuBench(Workbench):
    """Trains the cases of one backend in turn, while the tests of the earlier ones go on."""

    def __init__(self, folder, cases):
        super().__init__(folder)
        self.cases, self._failures, self._rank = cases, {}, None
        for name in cases:
            try:
                self._prepare(name)
            except Exception:
                self._failures[name] = traceback.format_exc()

    def wait_for(self, *names):
        """Return once these cases are trained, or fail with the log of one that could not be."""
        while set(names) & set(self._waiting()):
            if not self._rank:
                self._start()
            if (status := self._rank.poll()) is not None:
                self._blame(status)
            time.sleep(0.1)
        for name in names:
            if name in self._failures:
                pytest.fail(f"{name} did not train:\n{self._failures[name]}", pytrace=False)
            used = json.loads((self.jobs[name].workspace / DONE).read_text())["gpu_bytes"]
            assert bool(used) != REHEARSAL, f"{name} took {used} bytes of a GPU"

    def close(self):
        if self._rank:
            self._rank.kill()
            self._rank = None

    def _source(self, model):
        folder = super()._source(model)
        # As in a published model, so that both precisions start from the same weights.
        edit_tensors(folder, lambda found: [t.copy_(t.bfloat16()) for t in found.values()])
        if model == "gpt_oss":
            # transformers 5.17 clamps at 7, as the published models do, whatever the config says.
            edit_config(folder, swiglu_limit=7.0)
        return folder

    def _prepare(self, name):
        case, folder = self.cases[name], self.folder / "runs" / name
        profile = self.profile(case.settings | {"parallel.dp": 1})
        start = self.source if profile.train.backend == "fsdp2" else self.checkpoint
        places = {"output": folder / "trained", "workspace": folder / "work"}
        self.jobs[name] = prepare(start(case.model), profile, **places)

    def _waiting(self):
        unsettled = (name for name in self.cases if name not in self._failures)
        return [name for name in unsettled if not (self.jobs[name].workspace / DONE).exists()]

    def _start(self):
        listing = []
        for name in self._waiting():
            case = self.cases[name]
            earlier = case.resumes and self.folder / "runs" / case.resumes / "trained"
            resume = earlier and str(checkpoints.iteration(earlier, case.step))
            entry = {"workspace": str(self.jobs[name].workspace), "resume": resume}
            listing.append(entry | {"fault": case.fault, "patience": _PATIENCE})
        (workspace := self.folder / f"launch-{len(listing)}").mkdir()
        (workspace / "cases.json").write_text(json.dumps(listing))
        program = _PROGRAMS[self.jobs[name].profile.train.backend]
        environment = importing_tests(on_gpu=not REHEARSAL)
        self._rank = Torchrun(program, workspace, 1, environment=environment)
        self._rank.start()

    def _blame(self, status):
        """Fail the case that the rank died in. After a CUDA error the others need a new rank."""
        log = (self._rank.workspace / LOG).read_text(errors="replace")
        self.close()
        for name in self._waiting()[:1]:
            own = log.rpartition(f"case {self.jobs[name].workspace}\n")[2]
            self._failures[name] = f"the launcher ended with status {status}\n{own[-10000:]}"
