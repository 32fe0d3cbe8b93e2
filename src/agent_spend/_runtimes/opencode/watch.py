"""Follows one database for `agent-spend watch`."""

import time
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path

from agent_spend._contract.files import Turn
from agent_spend._model.events import FREE, Ended, Event, SendInfo, Unmetered
from agent_spend._runtimes.opencode import storage
from agent_spend._runtimes.opencode.charges import about, charges, gaps
from agent_spend._runtimes.opencode.history import History, Reach
from agent_spend._runtimes.opencode.paths import log_of
from agent_spend._runtimes.opencode.steps import ABORTED
from agent_spend._runtimes.opencode.stretches import End, Stretch, turns

_SECONDS = 60.0
_SESSIONS_AT_ONCE = 50
"""In one transaction. A long one would keep OpenCode from emptying its log."""
_REMEMBER_MS = 86_400_000
_COARSE_NS = 2 * 10**9
"""A file that was written less long ago can be written again, and show the same time."""


class Follower:
    def __init__(self, path: Path, since_ns: int) -> None:
        self._path, self._since = path, since_ns // 10**6
        self._versions: list[tuple[int, int]] | None = None
        self._activity: dict[str, int] = {}
        self._recent: dict[str, _Session] = {}

    def read(self, paths: Sequence[Path]) -> Iterator[Turn]:
        if self._path not in paths or not self._has_changed(paths):
            return
        activity = storage.read(self._path, storage.Database.activity, _SECONDS)
        due = {key for key, at in activity.items() if self._since <= at != self._activity.get(key)}
        due |= {key for key, session in self._recent.items() if session.is_open} & activity.keys()
        ordered, stale = sorted(due, key=activity.__getitem__), time.time() * 1000 - _REMEMBER_MS
        for at in range(0, len(ordered), _SESSIONS_AT_ONCE):
            read = partial(self._histories, ordered[at : at + _SESSIONS_AT_ONCE])
            for history in storage.read(self._path, read, _SECONDS):
                session = self._recent.pop(history.session_id, None) or _Session()
                yield from session.grown(history)
                if activity[history.session_id] > stale:
                    self._recent[history.session_id] = session
        self._activity = activity
        self._recent = {k: it for k, it in self._recent.items() if activity.get(k, 0) > stale}

    def is_at_work(self, turn: Turn) -> bool | None:
        """The last process to leave removes the log, unless it is killed."""
        return None if log_of(self._path).exists() else False

    def _has_changed(self, paths: Sequence[Path]) -> bool:
        before, found = self._versions, [path.stat() for path in paths if path.exists()]
        versions = [(status.st_size, status.st_mtime_ns) for status in found]
        is_young = any(abs(time.time_ns() - at_ns) < _COARSE_NS for _, at_ns in versions)
        self._versions = None if is_young else versions
        return versions != before

    def _histories(self, session_ids: list[str], database: storage.Database) -> list[History]:
        known = self._recent
        reaches = {key: Reach(known[key].since if key in known else 0) for key in session_ids}
        return list(filter(None, map(database.history, reaches, reaches.values())))


class _Session:
    """What has been read of one main session, so that only its end need be read again."""

    def __init__(self) -> None:
        self._history = History("")
        self._turns: dict[str, tuple[Turn, set[object]]] = {}
        self.since = 0
        self.is_open = False

    def grown(self, history: History) -> Iterator[Turn]:
        history = self._history = history.after(self._history)
        found = turns(history)
        unended = [stretch for stretch in found if stretch.end is None]
        running = (s.created for it in unended for s in it.all_steps if s.completed is None)
        last = max((step.created for step in history.steps), default=0)
        # A step's row can be written a while after the time that it bears.
        self.since = min([last, *running, *(_latest(it) for it in _members(unended))])
        self.is_open = bool(unended) or any(
            step.completed is None for step in history.steps if step.created == last
        )
        following = [*(stretch.started for stretch in found[1:]), None]
        for stretch, until in zip(found, following, strict=False):
            if stretch.id not in self._turns:
                turn = Turn(stretch.id, history.session_id, stretch.started * 10**6)
                turn.unprompted, turn.cwd = not stretch.prompted, history.directory
                self._turns[stretch.id] = turn, set()
            turn, told = self._turns[stretch.id]
            if not turn.ended:
                count = len(turn.events)
                for fact in _facts(history, stretch, until, is_first=stretch is found[0]):
                    if (name := getattr(fact, "key", None) or (type(fact), fact)) not in told:
                        told.add(name)
                        turn.events.append(fact)
                if len(turn.events) > count:
                    yield turn


def _members(stretches: list[Stretch]) -> list[Stretch]:
    return [it for stretch in stretches for it in (stretch, *stretch.children) if not it.own_end]


def _latest(stretch: Stretch) -> int:
    return stretch.steps[-1].created if stretch.steps else stretch.started


def _facts(
    history: History, stretch: Stretch, until: int | None, *, is_first: bool
) -> Iterator[Event]:
    yield SendInfo(covered_later=False)
    steps, end = stretch.all_steps, stretch.end
    yield from map(about, [step for step in steps if step.model][:1])
    for step in [*steps, *(history.title(0) if end and is_first else ())]:
        yield from charges(step)
    if end is None:
        return
    if end.died:
        yield Unmetered("no_result")
    if any(stretch.started <= at < (until or at + 1) for at in history.damaged):
        yield Unmetered("invalid")
    for step in steps:
        yield from gaps(step)
    yield from _ending(end, has_steps=bool(steps))


def _ending(end: End, *, has_steps: bool) -> Iterator[Event]:
    at_ns = end.at * 10**6
    if end.died:
        yield Ended("died", None, at_ns)
        return
    if not has_steps:
        yield FREE
    if end.error == ABORTED:
        yield Ended("cancelled", None, at_ns)
    else:
        yield Ended("failed" if end.error else "passed", end.error, at_ns)
