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


def folders_that_have(box, prompt):
    """Name the folders in the sandbox's home, or beside it, that hold a copy of a prompt."""
    files = (
        path for path in box.home.parent.rglob("*") if path.is_file() and not path.is_symlink()
    )
    copies = (path for path in files if prompt.encode() in path.read_bytes())
    tops = (box.home, box.home.parent)
    return {it.relative_to(next(filter(it.is_relative_to, tops))).parts[0] for it in copies}


def freeze(process, sink):
    """Suspend a process once its ledger knows what has arrived, which would else count twice."""
    exports = len(sink.requests["metrics"])
    sink.wait_for(lambda: len(sink.requests["metrics"]) >= exports + 3)
    process.send_signal(signal.SIGSTOP)
