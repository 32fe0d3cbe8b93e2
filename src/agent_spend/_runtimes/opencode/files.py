"""Turns what OpenCode's database holds into the events of turns."""

import math
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from operator import itemgetter
from pathlib import Path

from agent_spend._runtimes.opencode import database
from agent_spend._runtimes.opencode.history import History, Idle, Progress, UserMessage, Window
from agent_spend._runtimes.opencode.messages import NS_PER_MS, Step, ended_by
from agent_spend.plugin import (
    FREE,
    Ended,
    FileEvent,
    InTurn,
    Location,
    Parser,
    Prompt,
    Report,
    SendInfo,
    SessionFiles,
    Subagent,
    Turn,
    Unmetered,
)

_ALL = "database"
"""The watcher's one group. Any other group is a main session's id."""
_SECONDS = 60
_SESSIONS_AT_ONCE = 50
"""In one transaction. A long one would keep OpenCode from emptying its log."""
_COARSE_NS = 2 * 10**9
"""A file that was written more recently than this can be written again, and show the same time."""
_HANDOVER = 2000
"""Milliseconds after a step in which OpenCode takes up a prompt that has been waiting."""
_STORED_WITHIN = 10_000
"""Milliseconds. A prompt that is stored later than this after a send's start is another send's."""

Events = Iterator[FileEvent]


def session_files(env: Mapping[str, str]) -> list[SessionFiles]:
    return [_Files(path, path.with_name(f"{path.name}-wal")) for path in database.paths(env)]


class _Files(SessionFiles):
    """Describes one database, and its write-ahead log."""

    def is_session_file(self, path: str) -> bool:
        return path in map(str, self.roots)

    def group_of(self, path: Path) -> str:
        return _ALL

    def parser(self, group: str, since_ns: int) -> Parser:
        return _Parser(self.roots[0], group, since_ns // NS_PER_MS)

    def is_running(self, turn: Turn) -> bool | None:
        """Go by the log, which the last process to leave removes, unless it is killed."""
        return None if self.roots[1].exists() else False

    def paths_of(self, group: str, since_ns: int) -> Sequence[Path]:
        with suppress(OSError):
            if group == _ALL or database.read(self.roots[0], lambda it: it.has(group)):
                return [path for path in self.roots if path.exists()]
        return []

    def recover(self, location: Location) -> Iterable[Report]:
        """Go by time where the send did, because OpenCode merges prompts that overlap."""
        if (options := location.options) is None:
            return super().recover(location)
        since, progress = options["since"], Progress(*options["progress"])
        [history] = _histories({location.group: since}, self.roots[0]) or [History("")]
        prompts = history.prompt_times
        own = options["prompted"] or next((t for t in prompts if t <= since + _STORED_WITHIN), 0)
        until = next((at for at in prompts if at > own), math.inf)
        steps = [step for step in progress.due(history.since(since)) if step.created < until]
        found: list[Report] = [step.info for step in steps[:1]]
        found += (it for step in steps and steps + history.title(since) for it in step.usages())
        # If there is a later send, it has saved its own progress.
        return [*found, progress.after(steps, progress.owed).info] if until == math.inf else found


def _histories(starts: Mapping[str, int], path: Path) -> list[History]:
    def read(found: database.Database) -> list[History]:
        return list(filter(None, map(found.history, starts, map(Window, starts.values()))))

    return database.read(path, read, _SECONDS)


class _Parser(Parser):
    def __init__(self, path: Path, group: str, since: int) -> None:
        self._path, self._group, self._since = path, group, since
        self._versions: list[tuple[int, int]] | None = None
        self._activity: dict[str, int] = {}
        self._sessions: dict[str, _Session] = {}

    def read(self, paths: Sequence[Path]) -> Events:
        before, found = self._versions, [path.stat() for path in paths if path.exists()]
        versions = [(status.st_size, status.st_mtime_ns) for status in found]
        if self._path not in paths or versions == before:
            return
        is_young = any(abs(time.time_ns() - at_ns) < _COARSE_NS for _, at_ns in versions)
        due = self._changed_sessions() if self._group == _ALL else [self._group]
        sessions = self._sessions
        for at in range(0, len(due), _SESSIONS_AT_ONCE):
            some = due[at : at + _SESSIONS_AT_ONCE]
            starts = {key: sessions.setdefault(key, _Session(key)).since for key in some}
            for history in _histories(starts, self._path):
                yield from sessions[history.session_id].events(history)
        self._versions = None if is_young else versions

    def _changed_sessions(self) -> list[str]:
        before = self._activity
        now = self._activity = database.read(self._path, database.Database.activity, _SECONDS)
        due = {key for key, at in now.items() if self._since <= at != before.get(key)}
        due |= {key for key, session in self._sessions.items() if session.is_open} & now.keys()
        return sorted(due, key=now.__getitem__)


@dataclass(eq=False)
class _Turn:
    id: str
    owner: str
    """The session that started it. Any other that works on it is a subagent."""
    has_model: bool = False
    has_subagents: bool = False
    detaches: bool = False
    has_stopped: bool = False
    """Its owner has finished with it."""

    def events(self, *reports: Report | Subagent) -> Events:
        return map(partial(InTurn, self.id), reports)


@dataclass
class _Agent:
    """The main session, or one subagent's."""

    id: str
    turn: _Turn | None = None
    started: int = 0
    last: Step | None = None
    running: dict[str, Step] = field(default_factory=dict)
    queue: list[UserMessage] = field(default_factory=list)
    """The prompts that came during the turn."""
    busy_until: int = 0
    compacting: bool = False


class _Session:
    """Follows a main session and its subagents, whose rows change while their steps run."""

    def __init__(self, session_id: str) -> None:
        self.since, self.is_open = 0, False
        self._main = _Agent(session_id)
        self._agents = {session_id: self._main}
        self._seen: dict[object, int] = {}
        self._awaited: _Turn | None = None
        """A turn whose background subagent has yet to begin."""
        self._history = History(session_id)
        self._is_first, self._has_damage = True, False

    def events(self, history: History) -> Events:
        """Yield what is new, in the order in which it happened."""
        self._history, steps = history, history.steps
        timeline = [
            *(((it.created, 0), self._take_prompt(it)) for it in history.prompts),
            *(((at, 1), self._take_damage(at)) for at in history.damaged),
            *(((it.created, 2, it.created), self._take_step(it)) for it in steps),
            *(((max(it.created, it.paid_at), 2, it.created), self._finish(it)) for it in steps),
            *(((it.created, 3), self._take_idle(it)) for it in history.idles),
        ]
        for _, events in sorted(timeline, key=itemgetter(0)):
            yield from events
        busy = [agent for agent in self._agents.values() if agent.turn]
        latest = max((step.created for step in steps), default=self.since)
        self.is_open = bool(busy) or any(not s.completed and s.created == latest for s in steps)
        if not self._is_first:  # the title is found by reading the first turn whole
            # A row can be written a while after the time that it bears.
            starts = [agent.last.created if agent.last else agent.started for agent in busy]
            self.since = min(
                [latest, *starts, *(s.created for a in busy for s in a.running.values())]
            )
        self._seen = {key: at for key, at in self._seen.items() if at >= self.since}
        self._agents = {agent.id: agent for agent in (self._main, *busy)}
        self._history = History(self._main.id)

    def _is_new(self, key: object, at: int) -> bool:
        is_new = key not in self._seen
        self._seen[key] = at
        return is_new

    def _agent(self, session_id: str) -> _Agent:
        return self._agents.setdefault(session_id, _Agent(session_id))

    def _take_prompt(self, prompt: UserMessage) -> Events:
        agent = self._agent(prompt.session_id)
        if self._is_new(prompt, prompt.created):  # also if its parts now show it to be automatic
            agent.queue = [other for other in agent.queue if other.id != prompt.id]
            agent.compacting = prompt.automatic
            if not (prompt.automatic or agent.turn):
                yield from self._start(agent, prompt.id, prompt.created)
            elif not prompt.automatic and agent.turn and agent.turn.owner == agent.id:
                agent.queue.append(prompt)

    def _take_damage(self, at: int) -> Events:
        if self._is_new(at, at):
            self._has_damage = self._main.turn is None  # then it belongs to the next turn
            yield from self._main.turn.events(Unmetered("invalid")) if self._main.turn else ()

    def _take_step(self, step: Step) -> Events:
        agent = self._agent(step.session_id)
        # A shell command that a person types asks no model. Until a step starts, it looks so too.
        is_work = agent.turn or step.starts or step.requests or step.error
        if is_work and self._is_new(step.id, step.created):
            yield from self._take_queue(agent)
            if agent.turn is None:
                yield from self._start(agent, step.id, step.created, unprompted=True)
            agent.last = agent.running[step.id] = step
        if (turn := agent.turn) and step.id in agent.running:
            agent.running[step.id] = step
            agent.last = step if agent.last and agent.last.id == step.id else agent.last
            yield from turn.events(*[step.info] * (not turn.has_model), *step.usages())
            turn.has_model |= step.model is not None
            turn.detaches |= step.detaches

    def _finish(self, step: Step) -> Events:
        agent = self._agent(step.session_id)
        if (turn := agent.turn) and step.completed and agent.running.pop(step.id, None):
            yield from turn.events(*step.gaps())
            agent.busy_until = max(agent.busy_until, step.completed)
            goes_on = agent.compacting and step.is_summary and step.error is None
            if (step.is_last and not goes_on) or (turn.has_stopped and not turn.detaches):
                yield from self._end(agent, ended_by(step.error, step.completed * NS_PER_MS))

    def _take_idle(self, idle: Idle) -> Events:
        agent = self._agent(idle.session_id)
        if self._is_new(idle, idle.created):
            yield from self._take_queue(agent)
            error = idle.error or (agent.last.error if agent.last else None)
            yield from self._end(agent, ended_by(error, idle.created * NS_PER_MS))

    def _take_queue(self, agent: _Agent) -> Events:
        """End the turns before the latest prompt. Each was merged into the next, or has died."""
        while agent.queue:
            lost = agent.last is not None and agent.last.cut and agent.last.error is None
            died = lost or agent.queue[0].created > agent.busy_until + _HANDOVER
            at = agent.last.paid_at if agent.last else agent.started
            yield from self._end(agent, Ended("died" if died else "passed", None, at * NS_PER_MS))

    def _start(self, agent: _Agent, turn_id: str, at: int, *, unprompted: bool = False) -> Events:
        is_main = agent is self._main
        joined = None if is_main else self._awaited or self._main.turn
        turn = agent.turn = joined or _Turn(turn_id, agent.id)
        agent.last, agent.started, agent.busy_until = None, at, max(agent.busy_until, at)
        if joined:
            turn.has_subagents, self._awaited = True, None
            yield from turn.events(Subagent(agent.id, True), Subagent(turn.id, False))
            return
        unprompted |= not is_main  # such as a subagent that a person has prompted
        cwd = self._history.directory
        yield Prompt(turn.id, at * NS_PER_MS, self._main.id, unprompted, cwd=cwd, overlaps=True)
        yield from turn.events(SendInfo(covered_later=False))
        yield from turn.events(*[Unmetered("invalid")] * self._has_damage)
        self._has_damage = False

    def _end(self, agent: _Agent, ended: Ended) -> Events:
        """End an agent's work on its turn, and take up the prompt that waits."""
        if (turn := agent.turn) is None:
            return
        yield from turn.events(*(gap for step in agent.running.values() for gap in step.gaps()))
        agent.turn, agent.running = None, {}
        if turn.owner != agent.id:
            yield from turn.events(Subagent(agent.id, False, ended.at_ns))
            return
        turn.has_stopped, died = True, ended.outcome == "died"
        for other in self._agents.values():
            if other.turn is turn and (died or not (turn.detaches or other.running)):
                yield from self._end(other, ended)
        for title in self._history.title(0) if self._is_first else ():
            yield from turn.events(*title.usages())
        self._is_first = False
        if died:
            yield from turn.events(Unmetered("no_result"))
        elif turn.detaches and not turn.has_subagents:
            self._awaited = turn
            yield from turn.events(Subagent(turn.id, True))
        elif agent.last is None:
            yield from turn.events(FREE)
        yield from turn.events(ended)
        if agent.queue:
            prompt = agent.queue.pop(0)
            yield from self._start(agent, prompt.id, prompt.created)
