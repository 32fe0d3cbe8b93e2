"""Takes one folder from its files to the books, and keeps the watcher's place in the ledger."""

import hashlib
import json
import os
import socket
import time
from collections.abc import Iterator

from agent_spend._base.guard import log_fault
from agent_spend._contract.files import SessionFiles
from agent_spend._engine.turns import Found
from agent_spend._ledger.store import Store
from agent_spend._sources.watch.clerk import TURNS_AT_ONCE, Clerk
from agent_spend._sources.watch.files import Files, Place, warn_unreadable
from agent_spend._sources.watch.group import Group

_FIRST_WATCH = ""  # its name among the places
_KEEP_READER_NS = 600 * 10**9


class Watched:
    """Its methods raise `StoreError`, and can then be called again."""

    def __init__(self, runtime: str, folder: SessionFiles, clerk: Clerk, since_ns: int) -> None:
        self.runtime, self.folder = runtime, folder
        self._clerk, self._since_ns = clerk, since_ns
        self._name, kept = clerk.with_store(self._open)
        self._first_watch_ns = int(kept.pop(_FIRST_WATCH))
        places = ((name, Place.of(text)) for name, text in kept.items())
        self._places = {name: place for name, place in places if place.since_ns <= since_ns}
        self._groups: dict[str, Group] = {}
        """Those that were active of late, or that have a turn to settle."""
        self.failed: set[str] = set()
        """The groups on which the runtime's parser raised an error."""
        self._unsaved: set[str] = set()
        self.files = Files(folder, self._places)
        self.files.scan()
        self.files.changed |= kept.keys() - self.files.groups.keys()

    def notice(self, paths: set[str] | None) -> None:
        """Find out which files have changed. `paths` are those with events, or None for all."""
        if paths is None:
            self.files.scan()
        for path in paths or ():
            self.files.notice(path)
        self.files.poll(self._groups)

    def catch_up(self) -> Iterator[int]:
        """Book what is new, the oldest files first. Yields the size of each group that it reads."""
        due = self.files.changed | {name for name, it in self._groups.items() if it.unsettled}
        ended: list[Found] = []
        for name in sorted(due, key=self.files.modified_ns):
            for turns in self._read(name):
                ended += turns
                if len(ended) >= TURNS_AT_ONCE:
                    self._clerk.book(ended)
                    ended = []
            yield self.files.size(name)
            if len(self._unsaved) >= TURNS_AT_ONCE:
                self._settle()
                ended = []
        self._settle()

    def _open(self, store: Store) -> tuple[str, dict[str, str]]:
        """On a shared ledger, many machines have a folder of the same name."""
        where = f"{socket.gethostname() if store.remote else ''}:{self.folder.roots[0]}"
        name = hashlib.sha256(os.fsencode(where)).hexdigest()[:24]
        if _FIRST_WATCH not in (kept := store.places(name)):
            store.keep_places(name, {_FIRST_WATCH: str(time.time_ns())}, only_new=True)
            kept = store.places(name)
        return name, kept

    def _read(self, name: str) -> Iterator[list[Found]]:
        files = self.files
        if (group := self._groups.get(name)) is None:
            place = self._places.get(name, Place(0, 0, []))
            group = Group(self.runtime, self.folder, name, self._first_watch_ns, place)
            self._groups[name] = group
        if name in files.rewritten:
            files.rewritten.remove(name)
            group.start_over()
        paths = files.groups[name] if files.modified_ns(name) >= self._since_ns else ()
        try:
            yield from group.read(paths, self._since_ns)
            self.failed.discard(name)
        except OSError as error:
            warn_unreadable(error)
        except Exception as fault:  # one strange file must not cost the others
            log_fault(type(self.folder), fault)
            self.failed.add(name)
        files.changed.discard(name)
        self._unsaved.add(name)

    def _settle(self) -> None:
        groups = {name: self._groups[name] for name in self._unsaved}
        self._clerk.book([found for it in groups.values() for found in it.unsettled.values()])
        moved: dict[str, Place | None] = {}
        for name, group in groups.items():
            group.drop_settled()
            digests = self.files.digests(name) if group.is_read and not group.unsettled else []
            place = Place(self._since_ns, group.settled_ns, digests, group.state)
            if place != self._places.get(name):
                moved[name] = place if self.files.groups[name] else None
        if moved:
            texts = {name: place and json.dumps(place) for name, place in moved.items()}
            self._clerk.with_store(lambda store: store.keep_places(self._name, texts))
        self._places |= {name: place for name, place in moved.items() if place}
        self._unsaved.clear()
        stale_ns = time.time_ns() - _KEEP_READER_NS
        self._groups = {
            name: group
            for name, group in self._groups.items()
            if group.unsettled or group.active_ns > stale_ns
        }
