"""Finds the project and branch of a working folder. It reads Git's files, and starts no program."""

import os
import time
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

from agent_spend._base.values import MAX_TEXT

_REMEMBER_SECONDS = 10


class Checkout(NamedTuple):
    project: str | None = None
    """The main folder of the Git repository, such as `~/work/api`, or else the folder itself."""
    branch: str | None = None

    @property
    def name(self) -> str | None:
        """The project's name for a label, which leaves the machine and so holds no path."""
        return self.project and (self.project.rpartition("/")[2] or self.project)


def working_folder() -> str | None:
    """Return the process's folder, or None if it has been deleted."""
    try:
        return os.getcwd()  # noqa: PTH109 - pathlib is slower
    except OSError:
        return None


def checkout_of(folder: str | None, at_ns: int | None = None) -> Checkout:
    """Describe a folder, which need not exist any more. "." is the process's own. It never raises.

    With `at_ns`, the branch is given only if it has not been switched since that time.
    """
    project = branch = None
    with suppress(OSError, ValueError, RuntimeError):
        if folder := working_folder() if folder == "." else folder:
            project, head = _repository(folder, time.monotonic() // _REMEMBER_SECONDS)
            if head and (found := head.stat()) and (at_ns is None or found.st_mtime_ns <= at_ns):
                branch = _branch(head, found.st_mtime_ns, found.st_ino)
    # A repository in Git's reftable format has only this placeholder in the file.
    return Checkout(project, None if branch == ".invalid" else branch)


@lru_cache(maxsize=1024)
def _repository(folder: str, _period: float) -> tuple[str, Path | None]:
    """Return a folder's project, and the file that names its branch."""
    if not Path(folder).anchor:  # it is relative, or from another kind of system
        return _spelled(folder.replace("\\", "/").rstrip("/")), None
    start = Path(folder).resolve()
    for root in start, *start.parents:
        with suppress(OSError):
            git = root / ".git"
            if git.is_file():  # a linked worktree, or a submodule
                git = (root / (_value(git, "gitdir: ") or "")).resolve()
            elif not (git / "HEAD").is_file():
                continue
            if git.parent.name == "worktrees":
                shared = git.parent.parent
                root = shared.parent if shared.name in (".git", ".bare") else shared
            # A folder that is gone may have been a worktree, on a branch of its own.
            return _from_home(root), git / "HEAD" if start.exists() else None
    return _from_home(start), None


@lru_cache(maxsize=64)
def _branch(head: Path, *_version: int) -> str | None:
    return _value(head, "ref: refs/heads/")


def _value(file: Path, prefix: str) -> str | None:
    with file.open("rb", buffering=0) as opened:
        line = opened.read(4096).decode(errors="replace").strip()
    return line.removeprefix(prefix) if line.startswith(prefix) else None


def _from_home(path: Path) -> str:
    """Leave out the home folder, so that people who share a ledger also share their projects."""
    with suppress(ValueError, RuntimeError):
        if (home := Path.home().resolve()).name:
            path = "~" / path.relative_to(home)
    return _spelled(path.as_posix())


def _spelled(path: str) -> str:
    return path.removesuffix(".git")[-MAX_TEXT:].encode(errors="replace").decode()
