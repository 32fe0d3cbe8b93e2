"""Lists the session files in one folder, and finds those that have changed since they were read.

For each file the ledger keeps only a digest of its path, size and time, so it holds no path.
"""

import hashlib
import os
import socket
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from heapq import nlargest
from itertools import chain
from pathlib import Path
from typing import NamedTuple

from agent_spend._base.file_readers import decode
from agent_spend._base.folders import walk
from agent_spend._contract.files import SessionFiles
from agent_spend._ledger.entries import is_watched
from agent_spend._ledger.store import Store
from agent_spend._sources import registry
from agent_spend._sources.watch.reader import warn_unreadable

_POLLED = 50
_AFTER_SEND_NS = 10 * 10**9
"""An agent may write to its session file for this long after a send, as it exits."""
_BEFORE_END_NS = 3600 * 10**9
"""A send may go on for this long after the last write, as when a slow tool is stopped."""


class Checkpoint(NamedTuple):
    """Says how much of a group of files is recorded. Its JSON is part of the ledger's format."""

    since_ns: int = 0
    """Earlier turns were left out."""
    done_ns: int = 0
    """Every turn that began by this time is done."""
    digests: tuple[str, ...] = ()
    """They describe the files as they were when all their turns were done."""
    state: str | None = None
    """What their parser saved then."""


class File(NamedTuple):
    group: str
    inode: int
    size: int
    modified_ns: int


class FileIndex:
    """Keeps the size and time of each session file, and the groups that must be read."""

    def __init__(self, source: SessionFiles, checkpoints: Mapping[str, Checkpoint]) -> None:
        self._source = source
        self._unchanged = {it: name for name, saved in checkpoints.items() for it in saved.digests}
        self._latest: list[str] = []
        self.known: dict[str, File] = {}
        self.groups: defaultdict[str, set[str]] = defaultdict(set)
        self.changed: set[str] = set()
        """The groups that must be read."""
        self.rewritten: set[str] = set()
        """Those of them in which a file was replaced, cut or deleted."""

    def scan(self) -> None:
        gone = set(self.known)
        for root in self._source.roots:
            for path in self._walk(str(root)):
                gone.discard(path)
                self._check(path)
        for path in gone:
            self._forget(path)
        self._unchanged = {}
        self._latest = nlargest(_POLLED, self.known, lambda path: self.known[path].modified_ns)

    def notice(self, path: str) -> None:
        """Check a path that has changed. It may be a folder, or belong to another runtime."""
        if any(Path(path).is_relative_to(root) for root in self._source.roots):
            for found in self._walk(path):
                self._check(found)

    def poll(self, groups: Iterable[str]) -> None:
        """Check the files of these groups, and the latest ones, without waiting for an event.

        macOS reports no change while a file that is held open grows.
        """
        for path in {*self._latest, *(it for name in groups for it in self.groups.get(name, ()))}:
            self._check(path)

    def size(self, group: str) -> int:
        return sum(self.known[path].size for path in self.groups[group])

    def modified_ns(self, group: str) -> int:
        return max((self.known[path].modified_ns for path in self.groups[group]), default=0)

    def holds(self, group: str, session_id: str | None) -> bool:
        """Return whether a group has a session. An agent may keep all sessions in one database."""
        if session_id is None or len(self.groups) > 1:
            return session_id == group
        return bool(self._source.paths_of(session_id, 0))

    def digests(self, group: str) -> tuple[str, ...]:
        return tuple(sorted(_digest(path, self.known[path]) for path in self.groups[group]))

    def _walk(self, top: str) -> Iterator[str]:
        return walk(top, self._source.is_session_file, warn_unreadable)

    def _check(self, path: str) -> None:
        before = self.known.get(path)
        try:
            status = os.stat(path)  # noqa: PTH116 - pathlib would double the time of a scan
            file = File("", status.st_ino, status.st_size, status.st_mtime_ns)
            if before is not None and before[1:] == file[1:]:
                return
            unchanged = self._unchanged.get(_digest(path, file)) if self._unchanged else None
            if before is not None and (before.inode != file.inode or before.size > file.size):
                self._forget(path)
                before = None
            if not unchanged:
                Path(path).open("rb").close()  # an unreadable file must not block its group
            group = unchanged or (before.group if before else self._source.group_of(Path(path)))
        except OSError as error:
            warn_unreadable(error)
            self._forget(path)
            return
        if group is not None:
            self.known[path] = file._replace(group=group)
            self.groups[group].add(path)
            if not unchanged:
                self.changed.add(group)

    def _forget(self, path: str) -> None:
        with suppress(KeyError):
            group = self.known.pop(path).group
            self.groups[group].discard(path)
            self.changed.add(group)
            self.rewritten.add(group)


def ledger_name(store: Store, source: SessionFiles) -> str:
    """Return the name under which the ledger has a folder's checkpoints."""
    # On a shared ledger, many machines have a folder with the same path.
    where = f"{socket.gethostname() if store.remote else ''}:{source.roots[0]}"
    return hashlib.sha256(os.fsencode(where)).hexdigest()[:24]


def checkpoints_in(texts: Mapping[str, str]) -> dict[str, Checkpoint]:
    """Decode checkpoints. The group of a damaged one is read again from its start."""
    return {name: decode(text, Checkpoint) or Checkpoint() for name, text in texts.items()}


def has_unread(store: Store, env: Mapping[str, str]) -> bool:
    """Return whether a session file has changed since it was recorded. It writes nothing."""
    # A group with an open turn has no digests. Its send's row is as new as the last read.
    sends = store.open_sends()
    read_ns = max((it.row.ended_ns for it in sends if is_watched(it.send_id)), default=0)
    under_way = [it.row for it in sends if not is_watched(it.send_id)]
    for _, source in registry.session_files(env):
        kept = store.checkpoints(ledger_name(store, source))
        files = FileIndex(source, checkpoints_in(kept))
        files.scan()
        for name in files.changed:
            at_ns = files.modified_ns(name)
            # `run` and an SDK's hooks leave no checkpoint, but a send that ended about then.
            ended = store.history(at_ns - _AFTER_SEND_NS, at_ns + _BEFORE_END_NS)
            rows = chain(under_way, (it for it in ended if not is_watched(it.send_id)))
            if at_ns > read_ns and not any(files.holds(name, it.session_id) for it in rows):
                return True
    return False


def _digest(path: str, file: File) -> str:
    described = os.fsencode(f"{path}\0{file.size}\0{file.modified_ns}")
    return hashlib.blake2b(described, digest_size=8).hexdigest()
