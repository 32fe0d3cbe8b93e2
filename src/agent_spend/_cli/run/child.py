"""Starts the child with the environment, descriptors and signal state that `run` was given."""

import os
import signal
import stat
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import NamedTuple

from agent_spend._contract.runtime import Launch, Plan

_NOT_PASSED_ON = "SIGKILL SIGSTOP SIGSEGV SIGBUS SIGFPE SIGILL SIGTRAP SIGSYS SIGPIPE SIGXFSZ"

PASSED_ON = signal.valid_signals() - {getattr(signal, name) for name in _NOT_PASSED_ON.split()}
"""These signals are blocked in every thread of ours, and the main one waits for them."""


class Inherited(NamedTuple):
    closed_streams: list[int]
    blocked_signals: Iterable[int]


class Child(NamedTuple):
    pid: int
    stdin: int | None
    stdout: int | None
    """Our ends of its pipes. None where it has the caller's own descriptor."""
    merged: bool
    """Its stderr goes into the pipe of its stdout."""


def own_environment() -> dict[str, str]:
    """Python adds LC_CTYPE to its environment under the C locale. The child is not to see that."""
    env = dict(os.environ)
    if "LC_CTYPE" in env:
        with suppress(OSError), open("/proc/self/environ", "rb") as file:  # noqa: PTH123
            given = dict(os.fsdecode(e).partition("=")[::2] for e in file.read().split(b"\0"))
            env["LC_CTYPE"] = given.get("LC_CTYPE", "")
            if "LC_CTYPE" not in given:
                del env["LC_CTYPE"]
    return env


@contextmanager
def taking_over() -> Iterator[Inherited]:
    """Comes before anything that may start a thread or open a file, such as a budget's check."""
    blocked = signal.pthread_sigmask(signal.SIG_BLOCK, PASSED_ON)
    try:
        yield Inherited(_fill_closed_streams(), blocked)
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, blocked)


def start(launch: Launch, plan: Plan | None, inherited: Inherited) -> Child:
    """Raises `OSError` if the command cannot be run. A stream gets a pipe only if it is read."""
    closed = inherited.closed_streams
    theirs: dict[int, int] = {}
    stdin = stdout = None
    if plan and plan.reads_input and 0 not in closed:
        theirs[0], stdin = os.pipe()
    if plan and plan.reads_output and not plan.hint and 1 not in closed:
        stdout, theirs[1] = os.pipe()
        # After `2>&1`, only one pipe for both keeps their bytes in order.
        if os.path.sameopenfile(1, 2) and not stat.S_ISCHR(os.fstat(1).st_mode):
            theirs[2] = theirs[1]
    pid = _fork_and_exec(launch, theirs, inherited.blocked_signals)
    for descriptor in {*theirs.values()}:
        os.close(descriptor)
    return Child(pid, stdin, stdout, 2 in theirs)


def release(stream: int) -> None:
    """Let go of stdin or stdout, so that the other side notices when the child does."""
    null = os.open(os.devnull, os.O_RDWR)
    os.dup2(null, stream)
    os.close(null)


def release_inherited() -> None:
    """Close what the caller passed beside the three streams. Our own are not inheritable."""
    with suppress(OSError):
        for descriptor in map(int, os.listdir("/dev/fd")):  # noqa: PTH208
            with suppress(OSError):
                if descriptor > 2 and os.get_inheritable(descriptor):
                    os.close(descriptor)


def _fill_closed_streams() -> list[int]:
    """Keeps our own files off descriptors 0 to 2. In the child they are closed again."""
    closed = []
    while (descriptor := os.open(os.devnull, os.O_RDWR)) <= 2:
        closed.append(descriptor)
    os.close(descriptor)
    return closed


def _fork_and_exec(launch: Launch, streams: dict[int, int], mask: Iterable[int]) -> int:
    """By hand, since neither `subprocess` nor `posix_spawn` can hand on an ignored SIGCHLD."""
    failure, report = os.pipe()
    on_child = signal.signal(signal.SIGCHLD, lambda *_: None)  # if ignored, no status is kept
    pid = os.fork()
    if pid == 0:
        try:
            for stream, descriptor in streams.items():
                os.dup2(descriptor, stream)
            signal.signal(signal.SIGCHLD, on_child)
            _undo_python_signals()
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)
            os.execvpe(launch.args[0], list(launch.args), launch.env)
        except OSError as error:
            os.write(report, b"%d" % (error.errno or 0))
        finally:
            os._exit(127)
    os.close(report)
    errno = os.read(failure, 16)
    os.close(failure)
    if errno:
        os.waitpid(pid, 0)
        raise OSError(int(errno), os.strerror(int(errno)))
    return pid


def _undo_python_signals() -> None:
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)
    signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        signal.signal(signal.SIGINT, signal.SIG_DFL)
