"""Follows one group of session files, which is normally one session and its subagents."""

import time
from collections.abc import Collection, Iterator
from itertools import groupby
from operator import attrgetter
from pathlib import Path

from agent_spend._contract.files import SessionFiles, SessionLog, Turn
from agent_spend._sources.watch.files import Checkpoint
from agent_spend._sources.watch.others import TurnChain
from agent_spend._sources.watch.writer import FoundTurn, requests

_HOUR_NS = 3600 * 10**9
_SILENCE_NS = {False: -_HOUR_NS, None: _HOUR_NS, True: 12 * _HOUR_NS}
"""How long an unfinished turn may be silent, by whether a process has its session open."""
_LATE_LINES_NS = 600 * 10**9


class Group:
    """Reads a group's turns, and keeps those that are not yet done."""

    def __init__(
        self, runtime: str, source: SessionFiles, name: str, first_watch_ns: int, saved: Checkpoint
    ) -> None:
        self._runtime, self._source, self._name = runtime, source, name
        self._first_watch_ns = first_watch_ns
        self.done_ns = self._newest_ns = saved.done_ns
        """Every turn that began by this time is done."""
        self.state = saved.state
        """What the parser saved when all turns were last done."""
        self.active_ns = 0
        """The time of the latest event that it has read."""
        self.waiting: dict[tuple[str, str], FoundTurn] = {}
        """The turns that are not done, by session and id."""
        self._log: SessionLog | None = None
        self._chains: dict[tuple[str, str], TurnChain] = {}
        self._latest: dict[str, TurnChain] = {}

    @property
    def is_read(self) -> bool:
        return self._log is not None

    def start_over(self) -> None:
        self._log = self.state = None

    def read(self, paths: Collection[str], since_ns: int) -> Iterator[list[FoundTurn]]:
        """Bring `waiting` up to date, or raise `OSError`.

        This yields each session's turns that have ended, so that a long history is not held whole.
        """
        files = sorted(map(Path, paths))
        log = self._log or self._open(max(since_ns, self.done_ns - _LATE_LINES_NS))
        erased = set() if self._log else set(self.waiting.values())
        self._log = None  # a log whose read was cut short is not used again
        for turns in self._changed_turns(log, files, since_ns):
            erased.difference_update(turns)
            yield [found for found in turns if found.turn.ended]
        # A process writes a turn's end before it exits, so look again before giving a turn up.
        if abandoned := set(filter(self._seems_abandoned, self.waiting.values())):
            for turns in self._changed_turns(log, files, since_ns):
                abandoned.difference_update(turns)
        for found in erased | abandoned:
            found.last_reports = self._source.last_reports(found.turn)
        self._log = log

    def drop_done(self) -> None:
        self.waiting = {key: found for key, found in self.waiting.items() if not found.is_done}
        if self._log is not None:
            before = (found.turn.started_ns - 1 for found in self.waiting.values())
            self.done_ns = max(self.done_ns, min(self._newest_ns, time.time_ns(), *before))
            if not self.waiting:
                self.state = self._log.parser.save()

    def _open(self, since_ns: int) -> SessionLog:
        log = SessionLog(self._source, self._name, since_ns)
        if self.state is not None:
            log.parser.restore(self.state)
        return log

    def _changed_turns(
        self, log: SessionLog, files: list[Path], since_ns: int
    ) -> Iterator[list[FoundTurn]]:
        for _, turns in groupby(log.read(files), attrgetter("session_id")):
            changed = [it for it in map(self._found, turns) if it.turn.last_ns >= since_ns]
            self.waiting |= {(found.turn.session_id, found.turn.id): found for found in changed}
            self.active_ns = max([self.active_ns, *(found.turn.last_ns for found in changed)])
            yield changed

    def _found(self, turn: Turn) -> FoundTurn:
        self._newest_ns = max(self._newest_ns, turn.started_ns)
        chain, found = self._chain(turn), self.waiting.get((turn.session_id, turn.id))
        if found is None or found.is_done:
            is_new = found is None and turn.started_ns > self.done_ns
            return FoundTurn(self._runtime, turn, chain, self._first_watch_ns, is_new)
        if found.turn is not turn:  # the files were read again from their start
            found.turn, found.recorded = turn, None
        found.last_reports = ()
        return found

    def _chain(self, turn: Turn) -> TurnChain:
        key, latest = (turn.session_id, turn.id), self._latest.get(turn.session_id)
        if (chain := self._chains.get(key)) is None:
            chain = latest if latest and turn.unprompted else TurnChain(turn.typed, turn.started_ns)
            if latest is not None and chain is not latest:
                latest.next = chain
            self._chains[key] = self._latest[turn.session_id] = chain
        if not turn.unprompted:
            times = (request.at_ns for request in requests(turn.events))
            chain.opened_ns = min(times, default=turn.started_ns)
        return chain

    def _seems_abandoned(self, found: FoundTurn) -> bool:
        turn = found.turn
        if found.is_done or turn.ended:
            return False
        return time.time_ns() - turn.last_ns > _SILENCE_NS[self._source.is_running(turn)]
