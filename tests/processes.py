"""Start, await and end the processes of a test."""

import os
import shutil
import socket
import subprocess
import time
from contextlib import ExitStack, contextmanager
from pathlib import Path

import psutil
import pytest

from megaferry.common.processes import kill_tree


def assert_gone(processes):
    """Wait a moment for processes to end. One that nobody has reaped has ended too."""

    def alive(process):
        try:
            return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return False

    deadline = time.monotonic() + 10
    while (left := [p for p in processes if alive(p)]) and time.monotonic() < deadline:
        time.sleep(0.1)
    commands = [process.cmdline() for process in left]
    for process in left:
        process.kill()
    assert processes
    assert not commands


def until(condition, seconds=240):
    """Return the first result that is true."""
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "it did not happen in time"
        time.sleep(0.1)
    return result


def free_ports(count):
    with ExitStack() as held:
        servers = [held.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)]
        return [server.getsockname()[1] for server in servers]


@contextmanager
def own_network():
    """Move this thread, and all that it starts, to a network that has loopback alone.

    Slurm and torch's store listen on every interface.
    """
    if not shutil.which("ip") or subprocess.run(["unshare", "--net", "true"]).returncode:
        pytest.skip("needs iproute2, and the right to make a network namespace")
    with Path("/proc/thread-self/ns/net").open() as before:
        os.unshare(os.CLONE_NEWNET)
        try:
            subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
            # With 127.0.0.1 alone, glibc tells Slurm that there is no IPv4.
            subprocess.run(["ip", "address", "add", "127.0.0.2/8", "dev", "lo"], check=True)
            yield
        finally:
            os.setns(before, os.CLONE_NEWNET)


@contextmanager
def running(*command, **options):
    """Keep a process going, and end it with all that it started."""
    process = subprocess.Popen([*map(str, command)], **options)
    try:
        yield process
    finally:
        kill_tree(process, patience=20)
