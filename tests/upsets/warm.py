"""Import all that a flow needs once, then fork a process for each `megaferry` command.

A command would otherwise spend most of a minute importing. Its ranks are real processes too, which
are forked in place of torchrun's. A line of input has a command. A line of output has its result.
"""

import contextlib
import errno
import gc
import importlib
import json
import multiprocessing
import os
import runpy
import signal
import sys
import tempfile
import traceback
from pathlib import Path

from megaferry.cli.output import quieten_dependencies

PRELOADED = (
    *("megaferry.cli", "megaferry.flows", "mlflow.store.tracking.sqlalchemy_store"),
    *("megaferry.training.backends.megatron.learner", "megaferry.training.backends.fsdp2.learner"),
    *("megaferry.validation.verification", "megaferry.validation.reports.pages", "peft"),
    *("transformers.models.llama.modeling_llama", "transformers.models.auto.tokenization_auto"),
    *("nvidia_resiliency_ext.attribution.straggler", "matplotlib.backends.backend_svg"),
)
CHANGES = ("os.rename", "os.mkdir", "os.remove", "os.rmdir")
SECONDS = 600


def upset(order, count):
    """Kill the command or fill its disk, just before its nth change to the watched folder."""

    def watch(event, args):
        writes = event == "open" and isinstance(args[2], int) and args[2] & os.O_CREAT
        if not (writes or event in CHANGES) or not str(args[0]).startswith(order["watched"]):
            return
        if event == "os.mkdir" and os.path.exists(args[0]):  # noqa: PTH110
            return
        with count.get_lock():
            count.value += 1
            is_due = count.value == order["at"]
        if is_due and order["ballast"]:
            fill(order["ballast"])
        elif is_due:
            os.killpg(0, signal.SIGKILL)

    sys.addaudithook(watch)


def fill(path):
    descriptor = os.open(path, os.O_WRONLY | os.O_CREAT)
    for size in (1 << 20, 1 << 12):
        try:
            while True:
                os.write(descriptor, bytes(size))
        except OSError as error:
            assert error.errno == errno.ENOSPC  # noqa: PT017


def serve_ranks(line):
    """Fork the ranks of each launch, from a process that has no threads yet."""
    for workspace, ranks, variables in iter(line.recv, None):
        os.environ.update(variables)
        store = Path(tempfile.mkdtemp(), "store")
        pids = [os.fork() or become_rank(workspace, rank, ranks, store) for rank in range(ranks)]
        line.send(pids)
        failed = False
        while pids:
            pid, status = os.wait()
            pids.remove(pid)
            failed |= bool(status)
            for other in pids if status else ():
                os.kill(other, signal.SIGKILL)
        line.send(int(failed))


def become_rank(workspace, rank, ranks, store):
    log = os.open(workspace / "ranks.log", os.O_WRONLY | os.O_APPEND)
    for stream in (1, 2):
        os.dup2(log, stream)
    places = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": ranks, "MEGAFERRY_RENDEZVOUS": store}
    os.environ.update({k: str(v) for k, v in places.items()}, GLOO_SOCKET_IFNAME="lo")
    sys.argv = ["rank", str(workspace)]
    try:
        runpy.run_module("megaferry.training.rank", run_name="__main__")
    except BaseException:
        os._exit(1)
    os._exit(0)


class ForkedRanks:
    """A `supervision.Running`."""

    command = ("forked",)

    def __init__(self, line, job):
        self._line, self._job, self._status = line, job, None

    def start(self):
        self._line.send((self._job.workspace, self._job.layout.ranks, dict(os.environ)))
        self._pids = self._line.recv()

    def poll(self):
        if self._status is None and self._line.poll():
            self._status = self._line.recv()
        return self._status

    def terminate(self, number=signal.SIGTERM):
        for pid in self._pids if self.poll() is None else ():
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, number)

    def kill(self):
        self.terminate(signal.SIGKILL)


def become_command(order, count, outputs):
    from megaferry.cli import main
    from megaferry.tasks import gathering
    from megaferry.tasks.preflight import training
    from megaferry.training.launch import isolated, placement

    os.setsid()
    signal.alarm(SECONDS)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    for stream, file in enumerate(outputs, 1):
        os.dup2(file.fileno(), stream)
    os.environ.update(order["environment"])
    sys.path[:0] = order["path"]
    exec(order["before"], {})
    upset(order, count)
    ours, theirs = multiprocessing.Pipe()
    if not os.fork():
        try:
            serve_ranks(theirs)
        finally:
            os._exit(0)
    placement.node_of = lambda job: ForkedRanks(ours, job)
    training.modules_to_preload = lambda _: ()
    gathering.isolated = lambda call, folder, **_: isolated.Called("", 0, folder, call())
    sys.argv = ["megaferry", *order["command"]]
    try:
        main()
    except SystemExit as ended:
        sys.stdout.flush()
        return ended.code or 0
    except BaseException:
        traceback.print_exc()
        return 99


def serve():
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    quieten_dependencies()
    for module in PRELOADED:
        with contextlib.suppress(ModuleNotFoundError):
            importlib.import_module(module)
    gc.freeze()
    for order in map(json.loads, sys.stdin):
        count = multiprocessing.Value("i", 0)
        with tempfile.TemporaryFile("w+") as out, tempfile.TemporaryFile("w+") as err:
            if not (pid := os.fork()):
                os._exit(become_command(order, count, (out, err)))
            status = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
            with contextlib.suppress(ProcessLookupError):
                os.killpg(pid, signal.SIGKILL)
            said = [file.seek(0) or file.read() for file in (out, err)]
        # Without its lock, which a killed process may hold.
        answers.write(json.dumps([count.get_obj().value, status, *said]) + "\n")
        answers.flush()


if __name__ == "__main__":
    serve()
