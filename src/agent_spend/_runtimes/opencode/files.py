"""Turns what OpenCode's database holds into the events of turns."""

import math
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from agent_spend import plugin
from agent_spend._runtimes.opencode import database
from agent_spend._runtimes.opencode.history import History, StoredTurn
from agent_spend._runtimes.opencode.messages import NS_PER_MS, Message
from agent_spend._runtimes.opencode.progress import RecordedSteps
from agent_spend.plugin import (
    FREE,
    FileEvent,
    InTurn,
    Location,
    Prompt,
    Report,
    SendInfo,
    Unmetered,
)

_ALL = "database"
"""The watcher's one group. Any other group is a main session's id."""
_SECONDS = 60
_SESSIONS_AT_ONCE = 50
"""In one transaction. A long one would keep OpenCode from emptying its log."""
_COARSE_NS = 2 * 10**9
"""A file that was written more recently than this can be written again, and show the same time."""
_STORED_WITHIN = 10_000
"""Milliseconds. A prompt that is stored later than this after a send's start is another send's."""


def session_files(env: Mapping[str, str]) -> list[plugin.SessionFiles]:
    return [_Files(path, path.with_name(f"{path.name}-wal")) for path in database.paths(env)]


class _Files(plugin.SessionFiles):
    """Describes one database, and its write-ahead log."""

    def is_session_file(self, path: str) -> bool:
        return path in map(str, self.roots)

    def group_of(self, path: Path) -> str:
        return _ALL

    def parser(self, group: str, since_ns: int) -> plugin.Parser:
        return _Parser(self.roots[0], group, since_ns // NS_PER_MS)

    def is_running(self, turn: plugin.Turn) -> bool | None:
        """Go by the log, which the last process to leave removes, unless it is killed."""
        return None if self.roots[1].exists() else False

    def paths_of(self, group: str, since_ns: int) -> Sequence[Path]:
        with suppress(OSError):
            if group == _ALL or database.read(self.roots[0], lambda it: it.tables_with(group)):
                return [path for path in self.roots if path.exists()]
        return []

    def recover(self, location: Location) -> Iterable[Report]:
        """Recover a live send, and say how far that has recorded its session."""
        if (options := location.options) is None:
            return super().recover(location)
        since, progress = options["since"], RecordedSteps(*options["progress"])
        _update(self.roots[0], [history := History(location.group, since)])
        prompts = history.prompt_times
        own = options["prompted"] or next((t for t in prompts if t <= since + _STORED_WITHIN), 0)
        until = next((at for at in prompts if at > own), math.inf)
        steps = [step for step in progress.due(history.steps()) if step.created < until]
        found: list[Report] = [step.info for step in steps[:1]]
        found += (it for step in steps and steps + history.title() for it in step.usages())
        # If there is a later send, it has saved its own progress.
        return [*found, progress.after(steps).info] if until == math.inf else found


def _update(path: Path, histories: list[History]) -> None:
    for history in database.read(path, lambda it: list(filter(it.fill, histories)), _SECONDS):
        history.mark_read()


class _Parser(plugin.Parser):
    def __init__(self, path: Path, group: str, since: int) -> None:
        self._path, self._group, self._since = path, group, since
        self._versions: list[tuple[int, int]] | None = None
        self._activity: dict[str, int] = {}
        self._sessions: dict[str, _Session] = {}

    def read(self, paths: Sequence[Path]) -> Iterator[FileEvent]:
        found = [path.stat() for path in paths if path.exists()]
        versions = [(status.st_size, status.st_mtime_ns) for status in found]
        if self._path not in paths or versions == self._versions:
            return
        is_young = any(abs(time.time_ns() - at_ns) < _COARSE_NS for _, at_ns in versions)
        keys = self._changed_sessions() if self._group == _ALL else [self._group]
        due = [self._sessions.setdefault(key, _Session(key)) for key in keys]
        for at in range(0, len(due), _SESSIONS_AT_ONCE):
            some = due[at : at + _SESSIONS_AT_ONCE]
            _update(self._path, [session.history for session in some])
            yield from (event for session in some for event in session.new_events())
        self._versions = None if is_young else versions

    def _changed_sessions(self) -> list[str]:
        before = self._activity
        now = self._activity = database.read(self._path, database.Database.activity, _SECONDS)
        due = {key for key, at in now.items() if self._since <= at != before.get(key)}
        due |= {key for key, session in self._sessions.items() if session.is_open} & now.keys()
        return sorted(due, key=now.__getitem__)


class _Session:
    """Follows a main session and its subagents. It holds only the turns that have not ended."""

    def __init__(self, session_id: str) -> None:
        self.history = History(session_id)
        self.is_open = False
        self._done: dict[str, int] = {}
        """The messages of ended turns that the next reading may give again, with their times."""
        self._prompts: dict[str, Message] = {}
        """Those of the open turns. Each stays a prompt, even if its parts later say otherwise."""
        self._busy_until = 0.0

    def new_events(self) -> Iterator[FileEvent]:
        history = self.history
        history.forget(self._done)
        history.messages |= self._prompts
        turns = history.turns(self._busy_until)
        for turn in turns:  # the core ignores a prompt or a request that it has already
            first, at_ns = turn.first, turn.created * NS_PER_MS
            unprompted = first.kind != "prompt" or first.session_id != history.session_id
            session_id, cwd = history.session_id, history.directory
            yield Prompt(first.id, at_ns, session_id, unprompted, cwd=cwd, overlaps=True)
            yield from (InTurn(first.id, it) for it in self._reports(turn, turn is turns[0]))
        self._move_on([it for it in turns if it.ended], [it for it in turns if not it.ended])

    def _reports(self, turn: StoredTurn, is_first: bool) -> Iterator[Report]:
        ended = turn.ended
        yield SendInfo(covered_later=False)
        yield next((step.info for step in turn.steps if step.model), SendInfo())
        title = self.history.title() if is_first and turn.stopped else []
        for step in self.history.take_new(turn.steps + title):
            yield from step.usages()
            yield from step.gaps() if step.completed or ended else ()
        if ended and ended.outcome == "died":
            yield Unmetered("no_result")
        elif ended and not turn.steps:
            yield FREE
        if ended:
            yield ended

    def _move_on(self, ended: list[StoredTurn], still_open: list[StoredTurn]) -> None:
        """Forget the ended turns. Read on from their last step, as a row can be written late."""
        history = self.history
        last = max([history.since, *(step.created for turn in ended for step in turn.steps)])
        history.since = min([last, *(turn.created for turn in still_open)])
        self._done |= {it.id: it.created for turn in ended for it in turn.messages}
        self._done = {key: at for key, at in self._done.items() if at >= history.since}
        self._prompts = {it.first.id: it.first for it in still_open if it.first not in it.steps}
        self._busy_until = max([self._busy_until, *(turn.until for turn in ended)])
        history.forget(self._done)
        history.mark_read()
        self.is_open = bool(still_open or history.running)
