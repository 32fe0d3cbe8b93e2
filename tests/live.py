"""For tests that run a real CLI."""

import os
import signal
import time
from pathlib import Path


def wait_until(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def kill_the_cli(run, name, number=signal.SIGKILL):
    """Not `agent-spend run` itself, which must live to report."""
    children = Path(f"/proc/{run.pid}/task").glob("*/children")
    pids = [pid for listing in children for pid in listing.read_text().split()]
    [pid] = [pid for pid in pids if Path(f"/proc/{pid}/exe").resolve().name == name]
    os.kill(int(pid), number)
