"""The `megaferry` command with small shards, killed just before its nth change to the disk."""

import os
import resource
import signal
import sys

from megaferry.bridge.convert import shards
from megaferry.cli import main

shards._LEAST_SHARD_BYTES = 100_000
if most := os.environ.get("DISK_BYTES"):
    # No file can grow past this, which is how a full disk looks to a writer.
    resource.setrlimit(resource.RLIMIT_FSIZE, (int(most), int(most)))
left = int(os.environ.get("KILL_AT", "0"))


def count_down(event, args):
    global left
    creates = event == "open" and isinstance(args[2], int) and args[2] & os.O_CREAT
    if creates or event in ("os.rename", "os.mkdir", "os.remove", "os.rmdir"):
        left -= 1
        if left == 0:
            os.kill(os.getpid(), signal.SIGKILL)


sys.dont_write_bytecode = True
sys.addaudithook(count_down)
main()
