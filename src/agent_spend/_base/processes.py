"""Answers questions about other processes, in the same way on Linux, macOS and Windows.

No function raises for a process that has ended or that belongs to another user. A process in
another container has a different id there, so nothing here is true of it.

psutil is imported late, because `agent-spend run` starts its agent before it needs any of this.
"""

from contextlib import suppress
from pathlib import Path

# Linux calculates a start time from the time of boot, which moves when the clock is corrected.
_SAME_START_SECONDS = 5.0


def is_alive(pid: int, started_at: float | None = None) -> bool:
    """Says whether a process is running. One that has exited but was not waited for is not.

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
    """Returns when a process started, in seconds since 1970. It can be wrong by a second."""
    import psutil

    with suppress(psutil.Error, ValueError, OverflowError):
        return psutil.Process(pid).create_time()
    return None


def ancestors(pid: int) -> list[int]:
    """Returns the ids of a process's parent, its grandparent, and so on."""
    import psutil

    with suppress(psutil.Error, ValueError, OverflowError):
        return [parent.pid for parent in psutil.Process(pid).parents()]
    return []


def descendants(pid: int) -> list[int]:
    """Returns the ids of a process's children, their children, and so on, each after its parent."""
    import psutil

    with suppress(psutil.Error, ValueError, OverflowError):
        return [child.pid for child in psutil.Process(pid).children(recursive=True)]
    return []


def are_children_suspended(pid: int) -> bool:
    """Says whether a process has children that are all suspended, as after Ctrl-Z."""
    import psutil

    with suppress(psutil.Error, ValueError, OverflowError):
        states = {child.status() for child in psutil.Process(pid).children()}
        return states == {psutil.STATUS_STOPPED}
    return False


def processes_named(part: str) -> list[int]:
    """Returns the ids of the running processes that have `part` in their name, in lower case."""
    import psutil

    named = (it for it in psutil.process_iter(["name"]) if part in (it.info["name"] or "").lower())
    return [process.pid for process in named if is_alive(process.pid)]


def open_files(pid: int) -> list[Path]:
    """Returns the regular files that a process has open, with symbolic links resolved."""
    import psutil

    with suppress(psutil.Error, OSError, ValueError, OverflowError):
        return [Path(file.path) for file in psutil.Process(pid).open_files()]
    return []


def command_line(pid: int) -> list[str]:
    """Returns a process's program and arguments."""
    import psutil

    with suppress(psutil.Error, OSError, ValueError, OverflowError):
        return psutil.Process(pid).cmdline()
    return []


def pid_namespace() -> str | None:
    """Names the container whose process ids this process sees, as `pid:[N]`. Only Linux has one."""
    import psutil

    with suppress(AttributeError, OSError):
        return str(Path(psutil.PROCFS_PATH, "self/ns/pid").readlink())
    return None
