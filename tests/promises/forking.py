"""Import Megatron-Core once, then fork a process for each command, which saves ten seconds each.

A line of input lists processes to run together. A line of output has their exit statuses.
"""

import gc
import importlib
import json
import os
import runpy
import signal
import sys

PRELOADED = (
    "megaferry.bridge.model.spec",
    "transformers.models.auto.modeling_auto",
    "transformers.models.auto.tokenization_auto",
    "transformers.models.llama.modeling_llama",
    "pandera.pandas",
)
TIMEOUT_SECONDS = 900


def serve(answers):
    """Return only in a child, with what it is to run."""
    for line in sys.stdin:
        children = []
        for process in json.loads(line):
            if not (pid := os.fork()):
                return process
            children.append(pid)
        answers.write(json.dumps(wait_for(children)) + "\n")
        answers.flush()
    os._exit(0)


def wait_for(children):
    statuses = {}
    while len(statuses) < len(children):
        pid, status = os.wait()
        statuses[pid] = os.waitstatus_to_exitcode(status)
        if status:  # The other ranks would wait for this one.
            for other in set(children) - set(statuses):
                os.kill(other, signal.SIGKILL)
    return [statuses[pid] for pid in children]


def become(process):
    signal.alarm(TIMEOUT_SECONDS)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    for number, file in enumerate(process["outputs"], 1):
        os.dup2(os.open(file, os.O_WRONLY | os.O_CREAT), number)
    os.environ.update(process["environment"])
    sys.argv = process["command"]
    if sys.argv[0].endswith(".py"):
        runpy.run_path(sys.argv[0], run_name="__main__")
    else:
        runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)


if __name__ == "__main__":
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    for module in PRELOADED:
        importlib.import_module(module)
    gc.freeze()
    process = serve(answers)
    answers.close()
    become(process)
