"""Follows the files that are read together, as a rule those of one session and its subagents."""

import time
from collections.abc import Collection, Iterator
from itertools import groupby
from operator import attrgetter
from pathlib import Path
from typing import Any

from agent_spend._contract.files import SessionFiles, SessionLog, Turn
from agent_spend._engine.others import Round
from agent_spend._engine.turns import Found, requests
from agent_spend._sources.watch.files import Place

_HOUR_NS = 3600 * 10**9
_SILENCE_NS = {False: -_HOUR_NS, None: _HOUR_NS, True: 12 * _HOUR_NS}
"""How long an unfinished turn may be silent, by whether a process has its session open."""
_LATE_LINES_NS = 600 * 10**9


class Group:
    def __init__(
        self, runtime: str, folder: SessionFiles, name: str, first_watch_ns: int, place: Place
    ) -> None:
        self._runtime, self._folder, self._name = runtime, folder, name
        self._first_watch_ns = first_watch_ns
        self.settled_ns = self._newest_ns = place.settled_ns
        """Every turn that began by then is settled."""
        self.state = place.state
        """What the parser saved when all turns were last settled."""
        self.active_ns = 0
        """When the last thing happened that it has read."""
        self.unsettled: dict[tuple[str, str], Found] = {}
        """By session and id."""
        self._reader: Any = None
        self._rounds: dict[tuple[str, str], Round] = {}
        self._latest: dict[str, Round] = {}

    @property
    def is_read(self) -> bool:
        return self._reader is not None

    def start_over(self) -> None:
        self._reader = self.state = None

    def read(self, paths: Collection[str], since_ns: int) -> Iterator[list[Found]]:
        """Brings `unsettled` up to date. It yields each session's turns that have ended, so that
        a long history need not be held whole. Raises `OSError`."""
        files = sorted(map(Path, paths))
        earliest_ns = max(since_ns, self.settled_ns - _LATE_LINES_NS)
        reader = self._reader or self._open(earliest_ns)
        erased = set() if self._reader else set(self.unsettled.values())
        self._reader = None  # one that was cut short is not used again
        for turns in self._news(reader, files, since_ns):
            erased.difference_update(turns)
            yield [found for found in turns if found.turn.ended]
        # A process writes a turn's end before it goes, so look again before giving one up.
        if doubtful := {it for it in self.unsettled.values() if self._seems_abandoned(it, reader)}:
            for turns in self._news(reader, files, since_ns):
                doubtful.difference_update(turns)
        for found in erased | doubtful:
            old = not isinstance(self._folder, SessionFiles)  # OLD
            last = (SessionFiles() if old else self._folder).last_reports(found.turn)
            found.last_reports = last
        self._reader = reader

    def drop_settled(self) -> None:
        self.unsettled = {key: found for key, found in self.unsettled.items() if not found.settled}
        if self.is_read:
            waiting = (found.turn.started_ns - 1 for found in self.unsettled.values())
            self.settled_ns = max(self.settled_ns, min(self._newest_ns, time.time_ns(), *waiting))
            if not self.unsettled and isinstance(self._reader, SessionLog):  # OLD
                self.state = self._reader.parser.save()

    def _open(self, since_ns: int) -> Any:
        if not isinstance(self._folder, SessionFiles):  # OLD
            return self._folder.reader(self._name, since_ns)
        log = SessionLog(self._folder, self._name, since_ns)
        if self.state is not None:
            log.parser.restore(self.state)
        return log

    def _news(self, reader: SessionLog, files: list[Path], since_ns: int) -> Iterator[list[Found]]:
        for _, turns in groupby(reader.read(files) if files else (), attrgetter("session_id")):
            news = [found for found in map(self._found, turns) if found.last_ns >= since_ns]
            self.unsettled |= {(found.turn.session_id, found.turn.id): found for found in news}
            self.active_ns = max([self.active_ns, *(found.last_ns for found in news)])
            yield news

    def _found(self, turn: Turn) -> Found:
        self._newest_ns = max(self._newest_ns, turn.started_ns)
        turns, found = self._round(turn), self.unsettled.get((turn.session_id, turn.id))
        if found is None or found.settled:
            is_new = found is None and turn.started_ns > self.settled_ns
            return Found(self._runtime, turn, turns, self._first_watch_ns, is_new)
        if found.turn is not turn:
            found.turn, found.told = turn, None
        found.last_reports = ()
        return found

    def _round(self, turn: Turn) -> Round:
        key, latest = (turn.session_id, turn.id), self._latest.get(turn.session_id)
        if (found := self._rounds.get(key)) is None:
            found = latest if latest and turn.unprompted else Round(turn.typed, turn.started_ns)
            if latest is not None and found is not latest:
                latest.next = found
            self._rounds[key] = self._latest[turn.session_id] = found
        if not turn.unprompted:
            found.opened_ns = min(
                (it.at_ns for it in requests(turn.events)), default=turn.started_ns
            )
        return found

    def _seems_abandoned(self, found: Found, reader: Any) -> bool:
        if found.settled or found.turn.ended:
            return False
        is_running = getattr(reader, "is_at_work", None) or self._folder.is_running  # OLD
        return time.time_ns() - found.last_ns > _SILENCE_NS[is_running(found.turn)]
