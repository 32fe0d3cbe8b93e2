"""Meters a command from its session files alone: one that prints plain text, or opens a UI."""

import os
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress

from agent_spend._base.values import Json
from agent_spend._contract.decoder import Exit, Host, LineDecoder, OpenSend
from agent_spend._contract.files import SessionFiles, SessionLog, Turn
from agent_spend._contract.runtime import Launch
from agent_spend._model.events import Ended, Location, SendInfo, Unmetered
from agent_spend._model.record import Outcome
from agent_spend._model.usage import FREE, Report

_SEARCHES_BEFORE_WARNING = 200
_NOT_FOUND = "its session was not found in the session files"


class FileDecoder(LineDecoder):
    """Puts every turn that a command starts on the command's one send.

    Replace `find_groups` if the runtime has a surer way to find the command's session.
    """

    knows_groups = False
    """All that `find_groups` names are the command's, so several are no reason for doubt."""

    def __init__(
        self,
        host: Host,
        launch: Launch,
        files: Sequence[SessionFiles],
        *,
        settings: Collection[str] = ("HOME", "USERPROFILE"),
        session_id: str | None = None,
        interactive: bool = False,
    ) -> None:
        """`settings` names the variables that lead to the files. They are stored in the ledger for
        recovery, so none may be a secret. An `interactive` command may start any number of turns,
        in several sessions."""
        self.host, self.launch, self.files = host, launch, files
        self.session_id, self.interactive = session_id, interactive
        self.turns: dict[Turn, int] = {}
        """The command's turns, each with the number of its events that the send has."""
        self._env: Mapping[str, str] = {k: launch.env[k] for k in settings if k in launch.env}
        self._logs: dict[str, SessionLog] = {}
        self._candidates: dict[str, tuple[SessionLog, list[Turn]]] = {}
        self._searches = 0

    def find_groups(self, pid: int | None) -> Collection[str] | None:
        """Name the groups of files that may be the command's, or return None if nothing shows.

        This runs on another thread. `pid` is None once the command has exited.
        """
        if self.session_id and not self.interactive:
            return [self.session_id]
        cwd = os.path.realpath(self.launch.cwd)
        turns = {k: [it for it in v if not it.unprompted] for k, v in self.new_turns().items()}
        here = {
            group: found
            for group, found in turns.items()
            if any(os.path.realpath(it.cwd or cwd) == cwd and self.may_be_own(it) for it in found)
        }
        hashes = set(map(hash, self.launch.args))
        asked = [group for group, found in here.items() if found[0].text_hash in hashes]
        others = (group for group, found in here.items() if found[0].text_hash is not None)
        # A turn whose text is unknown, or was piped in, is taken only when there is no better one.
        unknown = here.keys() - set(others if pid and not self.interactive else ())
        return asked or unknown or None

    def may_be_own(self, turn: Turn) -> bool:
        """Say whether the command can have started a turn that began in its folder."""
        return True

    def prompted(self, send: OpenSend, message: Json | None, at_ns: int) -> None:
        self.send = send

    def received(self, message: Json, at_ns: int) -> None:
        """Ignore the output, in which anything that looks like JSON is the agent's answer."""

    async def poll(self) -> None:
        if self.send.ended:
            return
        if self.interactive or not self._logs:
            await self._search(self.send.pid)
        await self._read()
        self._searches += not (self._logs or self.interactive)
        if self._searches == _SEARCHES_BEFORE_WARNING:
            self.send.warn_cannot_stop(_NOT_FOUND)

    async def close(self, how: Exit) -> None:
        if self.send.ended:
            return
        is_sure = await self._search(self.send.pid)
        await self._read()
        found = is_sure and bool(self.turns or self.interactive)
        self.send.report(*self.last_reports(how, found=found))
        if not how.is_ours:
            self.send.report(self.ending(how))

    def take(self, reports: Sequence[Report]) -> None:
        """Put what is new in the files on the send."""
        self.send.report(*reports)

    def is_own(self, turn: Turn) -> bool:
        """Say whether a turn in one of the command's groups is the command's."""
        return turn.started_ns >= self.launch.started_ns

    def last_reports(self, how: Exit, *, found: bool) -> Sequence[Report]:
        """Say what is missing, once the command has exited and its files are read."""
        if not found:
            self.send.warn_cannot_stop(_NOT_FOUND)
            return [Unmetered("no_usage")]
        if not self.turns:
            return [FREE]
        return [] if all(turn.ended for turn in self.turns) else [Unmetered("no_result")]

    def ending(self, how: Exit) -> Ended:
        """Say how the command ended, by its exit code and its last prompted turn."""
        last = [turn for turn in self.turns if not turn.unprompted][-1:]
        ended = last[0].ended if last and not self.interactive else None
        if ended and (ended.outcome != "passed" or not how.code):
            return ended._replace(at_ns=how.at_ns)
        killed = how.code is None or how.code < 0
        outcome: Outcome = "died" if killed else "failed" if how.code else "passed"
        return Ended(outcome, None, how.at_ns)

    async def _search(self, pid: int | None) -> bool:
        """Follow the group that has turned up. Return False if several fit the command."""
        groups = await self.host.in_thread(self.find_groups, pid) or ()
        new = [group for group in groups if group not in self._logs]
        is_extra = new and self._logs and not self.interactive
        if (len(new) > 1 or is_extra) and not self.knows_groups:
            return False
        for group in new:
            if (log := await self.host.in_thread(self._open, group)) is not None:
                self._logs[group] = log
        return True

    def _open(self, group: str) -> SessionLog | None:
        since_ns = self.launch.started_ns
        files = next((it for it in self.files if it.paths_of(group, since_ns)), None)
        return None if files is None else SessionLog(files, group, since_ns)

    def new_turns(self) -> dict[str, list[Turn]]:
        """Return the turns that have begun since the launch, by group."""
        since_ns = self.launch.started_ns
        for files in self.files:
            for group, paths in files.changed_since(since_ns).items():
                if group not in self._candidates:
                    self._candidates[group] = SessionLog(files, group, since_ns), []
                log, turns = self._candidates[group]
                with suppress(OSError):
                    new = [turn for turn in log.read(sorted(paths)) if turn not in turns]
                    turns += [it for it in new if it.started_ns >= since_ns]
        return {group: turns for group, (_, turns) in self._candidates.items() if turns}

    async def _read(self) -> None:
        since_ns = self.launch.started_ns
        for group, log in self._logs.items():
            for turn in await self.host.in_thread(log.try_read) or ():
                if turn not in self.turns and not self.is_own(turn):
                    continue
                if turn not in self.turns:
                    location = Location(self._env, group, since_ns, turn.started_ns)
                    session_id = self.send.info.session_id or turn.session_id
                    info = SendInfo(session_id, location=location)
                    self.send.report(info._replace(project=turn.cwd, branch=turn.branch))
                events = turn.events[self.turns.get(turn, 0) :]
                self.turns[turn] = len(turn.events)
                self.take([event for event in events if not isinstance(event, Ended)])
