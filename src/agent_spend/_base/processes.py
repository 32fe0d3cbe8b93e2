"""Answers questions about other processes, in the same way on Linux, macOS and Windows.

No function raises for a process that has ended or that belongs to another user. A process in
another container has a different id there, so nothing here is true of it.

psutil is imported late, because `agent-spend run` starts its agent before it needs any of this.
"""

from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar

if TYPE_CHECKING:
    from psutil import Process

T = TypeVar("T")

# Linux calculates a start time from the time of boot, which moves when the clock is corrected.
_SAME_START_SECONDS = 5.0


def is_alive(pid: int, started_at: float | None = None) -> bool:
    """Say whether a process is running. One that has exited but was not waited for is not.

    Ids are reused, so pass `started_at`, from `start_time`, if the id was saved some time ago.
    """
    import psutil

    try:
        process = psutil.Process(pid)
        if pid == 0 or process.status() == psutil.STATUS_ZOMBIE:
            return False
        return started_at is None or abs(process.create_time() - started_at) < _SAME_START_SECONDS
    except psutil.AccessDenied:
        return True
    except (psutil.Error, ValueError, OverflowError):
        return False


def start_time(pid: int) -> float | None:
    """Return when a process started, in seconds since 1970. It can be wrong by a second."""
    return _ask(pid, lambda it: it.create_time())


def ancestors(pid: int) -> list[int]:
    """Return the ids of a process's parent, its grandparent, and so on."""
    return [parent.pid for parent in _ask(pid, lambda it: it.parents()) or ()]


def descendants(pid: int) -> list[int]:
    """Return the ids of a process's children, their children, and so on, each after its parent."""
    return [child.pid for child in _ask(pid, lambda it: it.children(recursive=True)) or ()]


def are_children_suspended(pid: int) -> bool:
    """Say whether a process has children that are all suspended, as after Ctrl-Z."""
    return _ask(pid, lambda it: {child.status() for child in it.children()}) == {"stopped"}


def open_files(pid: int) -> list[Path]:
    """Return the regular files that a process has open, with symbolic links resolved."""
    return [Path(file.path) for file in _ask(pid, lambda it: it.open_files()) or ()]


def command_line(pid: int) -> list[str]:
    """Return a process's program and arguments."""
    return _ask(pid, lambda it: it.cmdline()) or []


def processes_named(part: str) -> list[int]:
    """Return the ids of the running processes that have `part` in their name, in lower case."""
    import psutil

    named = (it for it in psutil.process_iter(["name"]) if part in (it.info["name"] or "").lower())
    return [process.pid for process in named if is_alive(process.pid)]


def pid_namespace() -> str | None:
    """Name the container whose process ids this process sees, as `pid:[N]`. Only Linux has one."""
    import psutil

    with suppress(AttributeError, OSError):
        return str(Path(psutil.PROCFS_PATH, "self/ns/pid").readlink())
    return None


def _ask(pid: int, question: "Callable[[Process], T]") -> T | None:
    import psutil

    with suppress(psutil.Error, OSError, ValueError, OverflowError):
        return question(psutil.Process(pid))
    return None
