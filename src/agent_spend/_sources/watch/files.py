"""Knows the session files in one folder, and which of them have changed since they were booked.

What the ledger keeps of a file is a digest of its path, size and time, so it holds no path.
"""

import hashlib
import json
import os
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from heapq import nlargest
from pathlib import Path
from typing import NamedTuple

from agent_spend._base.folders import walk
from agent_spend._base.guard import warn_once
from agent_spend._contract.files import SessionFiles

_POLLED = 50


class Place(NamedTuple):
    """How far a group of files is booked. Its JSON is part of the ledger's format."""

    since_ns: int
    """Earlier turns were left out."""
    settled_ns: int
    digests: list[str]
    """Of the files as they were when all their turns were settled."""
    state: str | None = None
    """What their parser saved then."""

    @classmethod
    def of(cls, text: str) -> "Place":
        try:
            since_ns, settled_ns, digests, *state = json.loads(text)
            return cls(int(since_ns), int(settled_ns), list(map(str, digests)), *state)
        except (ValueError, TypeError):
            return cls(0, 0, [])


class File(NamedTuple):
    group: str
    inode: int
    size: int
    modified_ns: int


class Files:
    def __init__(self, folder: SessionFiles, places: Mapping[str, Place]) -> None:
        self._folder = folder
        self._booked = {it: name for name, place in places.items() for it in place.digests}
        self._latest: list[str] = []
        self.known: dict[str, File] = {}
        self.groups: defaultdict[str, set[str]] = defaultdict(set)
        self.changed: set[str] = set()
        """The groups that have to be read..."""
        self.rewritten: set[str] = set()
        """...and those of them in which a file has not merely grown."""

    def scan(self) -> None:
        gone = set(self.known)
        for root in self._folder.roots:
            for path in self._walk(str(root)):
                gone.discard(path)
                self._look(path)
        for path in gone:
            self._forget(path)
        self._booked = {}
        self._latest = nlargest(_POLLED, self.known, lambda path: self.known[path].modified_ns)

    def notice(self, path: str) -> None:
        """Something has happened at a path, which may be a folder's or another runtime's."""
        if any(Path(path).is_relative_to(root) for root in self._folder.roots):
            for found in self._walk(path):
                self._look(found)

    def poll(self, groups: Iterable[str]) -> None:
        """Check the files of these groups, and the latest ones, without waiting for an event.

        macOS reports no change while a file that is held open grows.
        """
        for path in {*self._latest, *(it for name in groups for it in self.groups.get(name, ()))}:
            self._look(path)

    def size(self, group: str) -> int:
        return sum(self.known[path].size for path in self.groups[group])

    def modified_ns(self, group: str) -> int:
        return max((self.known[path].modified_ns for path in self.groups[group]), default=0)

    def digests(self, group: str) -> list[str]:
        return sorted(_digest(path, self.known[path]) for path in self.groups[group])

    def _walk(self, top: str) -> Iterator[str]:
        return walk(top, self._folder.is_session_file, warn_unreadable)

    def _look(self, path: str) -> None:
        before = self.known.get(path)
        try:
            status = os.stat(path)  # noqa: PTH116 - pathlib would double the time of a scan
            file = File("", status.st_ino, status.st_size, status.st_mtime_ns)
            if before is not None and before[1:] == file[1:]:
                return
            booked = self._booked.get(_digest(path, file)) if self._booked else None
            if before is not None and (before.inode != file.inode or before.size > file.size):
                self._forget(path)
                before = None
            if not booked:
                Path(path).open("rb").close()  # so that its group is read without it, if need be
            group = booked or (before.group if before else self._folder.group_of(Path(path)))
        except OSError as error:
            warn_unreadable(error)
            self._forget(path)
            return
        if group is not None:
            self.known[path] = file._replace(group=group)
            self.groups[group].add(path)
            if not booked:
                self.changed.add(group)

    def _forget(self, path: str) -> None:
        with suppress(KeyError):
            group = self.known.pop(path).group
            self.groups[group].discard(path)
            self.changed.add(group)
            self.rewritten.add(group)


def warn_unreadable(error: OSError) -> None:
    """A file that has gone is no news: runtimes move and delete theirs."""
    if not isinstance(error, FileNotFoundError):
        message = "cannot read %r (%s); its spend, and that of any like it, is left out for now"
        warn_once("unreadable", message, error.filename, error.strerror)


def _digest(path: str, file: File) -> str:
    described = os.fsencode(f"{path}\0{file.size}\0{file.modified_ns}")
    return hashlib.blake2b(described, digest_size=8).hexdigest()
