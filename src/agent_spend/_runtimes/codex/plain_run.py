"""Meters a headless run that prints no JSON, from the rollouts alone.

Nothing that we see names its thread. While it runs, its process holds the thread's lock. Once it
has ended, a turn is its own if that alone fits: it began in the run's folder while the run lasted,
and no process has its thread any more.
"""

import os
from pathlib import Path

from agent_spend._base.guard import warn_once
from agent_spend._contract.decoder import Exit, Host, Send
from agent_spend._model.events import Ended, SendInfo, Unmetered
from agent_spend._runtimes.codex import rollout_paths as paths
from agent_spend._runtimes.codex.command import CommandLine
from agent_spend._runtimes.codex.exec_run import ExecRun
from agent_spend._runtimes.codex.home import codex_home, held_by, is_open
from agent_spend._runtimes.codex.recorded_turn import RecordedTurn
from agent_spend._runtimes.codex.rollout import Rollout
from agent_spend._runtimes.codex.rollouts import Found
from agent_spend._runtimes.codex.settings import settings_of
from agent_spend._runtimes.codex.trail import Trail
from agent_spend._runtimes.codex.unheard import Unheard

_HINT = "add --json after `codex exec`"
_ANY_AGE_MS = 10**12
_POLLS_TO_START = 75  # under a budget that stops sends, there are about five a second


class PlainRun(ExecRun):
    """If a wrapper has asked for JSON after all, and a `LineReader` is fed it, that counts."""

    def __init__(self, host: Host, line: CommandLine) -> None:
        super().__init__(host, line)
        self._own: _OwnTurn | None = None
        self._blind_polls = 0

    async def poll(self) -> None:
        if self._output.thread_id is not None or self._send.ended:
            await super().poll()
            return
        if self._own is None:
            await self._search()
        await self._follow()

    async def close(self, how: Exit) -> None:
        if self._output.thread_id is None and not self._send.ended:
            await (self._follow() if how.is_ours else self._finish(how))
        await super().close(how)

    async def _search(self) -> None:
        pid, launch = self._send.pid, self._line.own
        threads = await self._host.in_thread(held_by, _home(self._line), pid) if pid else None
        if threads:
            self._own = await self._host.in_thread(_under_way, self._line, threads)
        self._blind_polls += self._own is None
        if threads is None or launch.has("--ephemeral") or self._blind_polls > _POLLS_TO_START:
            self._send.warn_cannot_stop(_HINT)

    async def _follow(self, until_ns: int | None = None) -> None:
        if self._own and (found := await self._host.in_thread(self._own.rollouts.read, True)):
            self._own.report(self._send, found, until_ns)

    async def _finish(self, how: Exit) -> None:
        send, line = self._send, self._line
        if self._own is None:
            self._own = await self._host.in_thread(_only_one, line, how)
        elif not line.direct:  # a script may have run Codex again, or another run has overlapped
            fitting = await self._host.in_thread(_fitting, line, how) or ()
            if any(turn.root != self._own.first.root for turn in fitting):
                send.warn_cannot_stop(_HINT)
                send.report(Unmetered("no_usage"))
        await self._follow(how.at_ns)
        if self._own and (unheard := self._own.unheard).parts:
            send.report(*unheard.closing(), unheard.saved_state())
            send.report(Ended(unheard.outcome, unheard.parts[0].error_type, how.at_ns))
        elif not how.code:  # a run that fails prints no total in JSON either
            warn_once(("hint", _HINT), "this command prints nothing to meter; %s", _HINT)


class _OwnTurn:
    """The run's turn, and those that it leads to. Making one reads Codex's settings."""

    def __init__(self, line: CommandLine, first: RecordedTurn) -> None:
        self.first = first
        self._trail = _trail(line, first.thread)
        self.rollouts = self._trail.rollouts()
        self.unheard = Unheard([], settings_of(line, at_home=True).tier)

    def report(self, send: Send, found: Found, until_ns: int | None) -> None:
        goals = (it for it in found.own if it.trigger == "goal" and it.id > self.first.id)
        later = (it.root for it in goals if until_ns is None or it.started_ns <= until_ns)
        trail = self._trail._replace(roots=(self.first.root, *later))
        if parts := trail.turns_in(found):
            self.unheard.parts = parts
            send.report(SendInfo(session_id=trail.thread), *self.unheard.news())
            send.report(trail._replace(left_out=tuple(sorted(self.unheard.left_out))).about)


def _home(line: CommandLine) -> Path:
    return codex_home(line.own.env, line.own.cwd)


def _trail(line: CommandLine, thread: str) -> Trail:
    return Trail(str(_home(line)), thread, line.own.started_ns // 10**6)


def _under_way(line: CommandLine, threads: list[str]) -> _OwnTurn | None:
    """Codex lets one process at a time write to a thread. Some of these may be subagents'."""
    turns = [
        turn
        for thread in threads
        for turn in _trail(line, thread).rollouts().read(others=False).own
        if _is_asked(turn, line) and turn.ending is None and not turn.overtaken
    ]
    return _OwnTurn(line, turns[0]) if len(turns) == 1 else None


def _only_one(line: CommandLine, how: Exit) -> _OwnTurn | None:
    turns = [] if line.own.has("--ephemeral") else _fitting(line, how)
    return _OwnTurn(line, turns[0]) if len(turns) == 1 else None


def _fitting(line: CommandLine, how: Exit) -> list[RecordedTurn]:
    home, since_ms = _home(line), line.own.started_ns // 10**6
    folder = os.path.realpath(Path(line.own.cwd, line.folder))
    return [
        turn
        for path in paths.changed(home, _ANY_AGE_MS, since_ms)
        for turn in Rollout(home, path, paths.header(path), since_ms).read()
        if _is_asked(turn, line)
        and (paths.created_ms(turn.root) or 0) <= how.at_ns // 10**6
        and (how.code != 0 or (turn.completed and not turn.failed))
        and os.path.realpath(turn.cwd or os.sep) == folder
        and not is_open(home, turn.thread)
    ]


def _is_asked(turn: RecordedTurn, line: CommandLine) -> bool:
    """A headless run began it, since this one's launch."""
    return (
        turn.agent is None
        and turn.trigger in (None, "exec")
        and (paths.created_ms(turn.root) or 0) >= line.own.started_ns // 10**6
        and line.thread_after("resume") in (None, turn.thread)
    )
