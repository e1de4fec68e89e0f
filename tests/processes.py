"""Start, await and end the processes of a test."""

import socket
import subprocess
import time
from contextlib import ExitStack, contextmanager

import psutil

from megaferry.training.launcher import kill_tree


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
def running(*command, **options):
    """Keep a process going, and end it with all that it started."""
    process = subprocess.Popen([*map(str, command)], **options)
    try:
        yield process
    finally:
        kill_tree(process, patience=20)
