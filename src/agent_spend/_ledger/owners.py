"""Shows which owners of a SQLite ledger are alive: each holds a lock on a file beside it.

The system releases the lock when its process dies, and shows it across containers.
"""

import os
import stat
import sys
from contextlib import suppress
from pathlib import Path
from weakref import WeakSet, finalize


class _Lock:
    """An open file that is locked until this object is released or dropped."""

    def __init__(self, path: Path) -> None:
        from filelock import lock_descriptor  # it is slow to import, and readers do not need it

        self.descriptor = os.open(path, os.O_RDWR | os.O_CREAT, 0o600)
        self.release = finalize(self, os.close, self.descriptor)
        self.release.atexit = False  # exit handlers still write
        _held.add(self)
        with suppress(OSError):  # the folder decides who may read it
            path.chmod(0o644)
        lock_descriptor(self.descriptor, poll_interval=0.001)


_held: WeakSet[_Lock] = WeakSet()


def _release_in_child() -> None:
    """Close a forked child's copies, which would keep the locks after the parent has died."""
    for lock in list(_held):
        lock.release()


if sys.platform != "win32":
    os.register_at_fork(after_in_child=_release_in_child)


class Owners:
    """Shows with file locks which owners are alive. Its methods raise `OSError`."""

    def __init__(self, ledger: Path) -> None:
        self._ledger = ledger
        self._locks: dict[str, _Lock] = {}

    @property
    def _folder(self) -> Path:
        return Path(f"{self._ledger.resolve()}-owners")

    def keep_alive(self, owner: str) -> None:
        # Another process may have deleted the file before it was locked.
        while not _is_held(self._locks.get(owner)):
            self._make_folder()
            self._locks[owner] = _Lock(self._folder / owner)

    def release_all(self) -> None:
        for owner in list(self._locks):
            self.release(owner)

    def release(self, owner: str) -> None:
        if lock := self._locks.pop(owner, None):
            lock.release()
            with suppress(OSError):
                (self._folder / owner).unlink()

    def alive(self) -> set[str]:
        """Return the owners that are alive, and delete the files of the others."""
        try:
            return {path.name for path in self._folder.iterdir() if _is_alive(path)}
        except FileNotFoundError:
            return set()

    def _make_folder(self) -> None:
        """Make the folder so that whoever may use the ledger may use it, even if root is first."""
        folder, ledger = self._folder, self._ledger.stat()
        with suppress(FileExistsError):
            folder.mkdir(0o700)
            if sys.platform != "win32":
                with suppress(OSError):
                    os.chown(folder, ledger.st_uid if os.geteuid() == 0 else -1, ledger.st_gid)
        mode = stat.S_IMODE(ledger.st_mode) & 0o666
        with suppress(OSError):  # it is another user's
            folder.chmod(mode | (mode & 0o444) >> 2 | stat.S_ISGID)


def _is_held(lock: _Lock | None) -> bool:
    return lock is not None and lock.release.alive and os.fstat(lock.descriptor).st_nlink > 0


def _is_alive(path: Path) -> bool:
    from filelock import lock_descriptor

    try:
        with path.open("rb") as file:
            if not lock_descriptor(file.fileno(), blocking=False):
                return True
            if sys.platform != "win32":
                with suppress(OSError):
                    path.unlink()  # under the lock, so that an owner that is starting notices
    except FileNotFoundError:
        return False
    except OSError:  # there is no way to know
        return True
    if sys.platform == "win32":
        with suppress(OSError):
            path.unlink()  # Windows refuses while anyone has the file open
    return False
