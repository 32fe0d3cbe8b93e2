"""Lets a process tell `watch` that it meters a send which the ledger does not show yet.

Writing a send to the ledger can take any time: the process may be slow or paused, or the ledger
locked. Meanwhile the agent writes its session files, and a watcher would record the turn without
the process's labels. So before the agent gets the prompt, the process leaves a notice, which is a
small file. The watcher leaves alone the turns that a notice may cover.

The files are in a folder beside the ledger, or beside the default ledger if Redis is used. Only a
watcher makes that folder, so nothing is written where no watcher runs.
"""

# `run` loads this before its agent starts, and pathlib is slow to import.
# ruff: noqa: PTH101, PTH102, PTH103, PTH108, PTH112, PTH116, PTH120, PTH123, PTH208

import os
import time
from collections.abc import Iterator
from contextlib import suppress
from functools import lru_cache
from typing import NamedTuple

from agent_spend._base import ledger_location, processes
from agent_spend._base.forks import between_forks

_OTHER_CONTAINER_NS = 600 * 10**9
"""How long a notice counts if we cannot see whether its process is alive."""


class Notice:
    """Leaves a notice until `withdraw` is called or the process dies. It never raises."""

    def __init__(
        self, runtime: str, session_id: str | None, started_ns: int, *, interactive: bool = False
    ) -> None:
        folder = _folder(os.environ.get(ledger_location.SETTING, ""))
        self.is_posted, self.interactive = False, interactive
        if folder is not None and os.access(folder, os.W_OK):
            self._path = f"{folder}/{os.urandom(8).hex()}"
            process = f"{_container()}\n{os.getpid()}\n{time.time_ns()}"
            self._text = f"{process}\n{started_ns}\n{interactive:d}\n{runtime}\n{session_id or ''}"
            self._post()

    def renew(self, recorded_until_ns: int) -> None:
        """Say that the ledger shows all of the UI's turns that began before this time."""
        if self.is_posted:
            with suppress(OSError):
                os.utime(self._path, ns=(recorded_until_ns, recorded_until_ns))

    def withdraw(self) -> None:
        if self.is_posted:
            with suppress(OSError):  # Windows refuses while a watcher reads it
                with suppress(FileNotFoundError):
                    os.unlink(self._path)
                self.is_posted = False

    def _post(self) -> None:
        with suppress(OSError), open(self._path, "xb") as file:
            self.is_posted = True
            file.write(self._text.encode(errors="replace"))


class Posted(NamedTuple):
    """A notice, as a watcher reads it."""

    pid: int | None
    """None if the process is in another container."""
    runtime: str
    session_id: str | None
    started_ns: int
    interactive: bool
    recorded_until_ns: int


def read_notices() -> Iterator[Posted]:
    """Yield the notices of live processes, and delete the others. It also makes the folder."""
    if (folder := _folder(os.environ.get(ledger_location.SETTING, ""))) is None:
        return
    with suppress(OSError):
        if not os.path.isdir(folder):
            os.makedirs(os.path.dirname(folder), 0o700, exist_ok=True)
            os.mkdir(folder)
            os.chmod(folder, os.stat(os.path.dirname(folder)).st_mode)  # for all the ledger's users
        for name in os.listdir(folder):
            with suppress(OSError, ValueError):  # it has just gone, or is not written yet
                if posted := _read(f"{folder}/{name}"):
                    yield posted
                else:
                    os.unlink(f"{folder}/{name}")


def _read(path: str) -> Posted | None:
    with open(path, encoding="utf-8") as file:
        container, *numbers, runtime, session_id = file.read().split("\n", 6)
        renewed_ns = os.fstat(file.fileno()).st_mtime_ns
    pid, posted_ns, started_ns, interactive = map(int, numbers)
    if is_here := container == _container():
        # A process that started after the notice was written has reused the id.
        is_alive = (
            processes.is_alive(pid) and (processes.start_time(pid) or 0) < posted_ns / 1e9 + 5
        )
    else:
        is_alive = time.time_ns() - renewed_ns < _OTHER_CONTAINER_NS
    if not is_alive:
        return None
    own_pid = pid if is_here else None
    return Posted(own_pid, runtime, session_id or None, started_ns, bool(interactive), renewed_ns)


@lru_cache(maxsize=1)
@between_forks()  # finding the default ledger imports a library
def _folder(setting: str) -> str | None:
    kind, path = ledger_location.locate(setting)
    if kind == "server":
        path = ledger_location.locate("").where
    return None if kind == "memory" else f"{os.path.realpath(path)}-notices"


def _container() -> str:
    """Identify this container by its root folder. Process ids have a meaning only inside one."""
    root = os.stat(os.environ.get("SYSTEMROOT", "/"))
    return f"{root.st_dev}:{root.st_ino}"
