"""Decodes a run that prints no events. The journal's take their place, once the run is found."""

from pathlib import Path

from agent_spend._base.guard import warn_once
from agent_spend._base.json_lines import Tail
from agent_spend._base.wire import Json, obj, text
from agent_spend._contract.decoder import Exit, Send
from agent_spend._model.events import SendInfo, Unmetered
from agent_spend._model.record import Outcome
from agent_spend._runtimes.copilot import search, wire
from agent_spend._runtimes.copilot.cli import CliDecoder
from agent_spend._runtimes.copilot.journal import Run

_MARKERS = (b'"session.', b'"assistant.', b'"user.message"', b'"abort"')
_BULKY = ("content", "transformedContent", "toolRequests", "reasoningOpaque", "encryptedContent")
_NOT_FOUND = "its run was not found in the session files"
_PATIENT_POLLS = 200  # under a budget that stops sends, half a minute


class _Events:
    """One run's events, up to its exit or to another process's opening."""

    def __init__(self, run: Run) -> None:
        self._run, self._tail = run, Tail(run.path)
        self._begun = self._over = False

    def read(self) -> list[Json]:
        found = []
        for event in () if self._over else self._tail.read(*_MARKERS):
            kind, is_first = event.get("type"), event.get("id") == self._run.id
            self._begun |= is_first
            if self._begun:
                data = {key: it for key, it in obj(event.get("data")).items() if key not in _BULKY}
                found.append(event | {"data": data})
                self._over = kind == "session.shutdown" or (kind in wire.OPENINGS and not is_first)
                if self._over:
                    break
        return found


class PlainDecoder(CliDecoder):
    _events: _Events | None = None
    _searches = 0

    def prompted(self, send: Send, message: Json | None, at_ns: int) -> None:
        super().prompted(send, message, at_ns)
        if not self._flags.prompt:
            send.warn_cannot_stop("it was not given -p or --output-format json")

    def received(self, message: Json, at_ns: int) -> None:
        """What looks like an event is the agent's answer."""

    async def poll(self) -> None:
        if self._open and self._events is None and self._flags.prompt:
            wanted = self._home, self._launch, self._flags
            self._choose(await self._host.in_thread(search.while_running, *wanted) or [])
            self._searches += 1
            if self._events is None and self._searches == _PATIENT_POLLS:
                self._send.warn_cannot_stop(_NOT_FOUND)
        await super().poll()

    async def close(self, how: Exit) -> None:
        if self._open and self._events is None and self._flags.prompt:
            wanted = self._home, self._launch, self._flags, how.at_ns
            self._choose(runs := await self._host.in_thread(search.once_ended, *wanted) or [])
            if self._events is None:
                self._send.warn_cannot_stop(_NOT_FOUND)
                _explain(self._home, ambiguous=bool(runs), own_key=self._own_key)
        if self._open and self._events is None:
            self._send.report(Unmetered("no_usage"))
        await super().close(how)

    def _choose(self, runs: list[Run]) -> None:
        if len(runs) == 1:
            self._events, self._ids = _Events(runs[0]), {runs[0].id}
            self._send.report(SendInfo(session_id=runs[0].session_id))

    async def _read(self, *, last: bool) -> None:
        """The steps first, so that no reply is seen before its request."""
        if self._events is not None:
            for event in await self._host.in_thread(self._events.read) or ():
                self._journalled(event)
            await super()._read(last=last)

    async def _add_unlisted(self) -> None:
        """The store's rows of a session that the command names may be another run's."""
        if self._events is not None:
            await super()._add_unlisted()

    def _journalled(self, event: Json) -> None:
        kind, data, agent = text(event.get("type")), event["data"], text(event.get("agentId"))
        self._calls.see_in_journal(kind, data, agent)
        if agent is not None:
            return
        self._main_agent_event(kind, data, event)
        if kind == "session.shutdown":
            self._result = {}
        elif kind in wire.OPENINGS and data.get("alreadyInUse") is True:
            self._send.report(Unmetered("no_usage"))  # two processes write the lines that follow

    def _outcome(self, exit_code: int | None) -> Outcome:
        return "passed" if exit_code == 0 and not self._aborted else super()._outcome(exit_code)


def _explain(home: Path, *, ambiguous: bool, own_key: bool) -> None:
    """Without the files, JSON output has a cost only on GitHub's models."""
    if ambiguous:
        why = "it cannot be told from another with the same prompt; add --output-format json"
    else:
        remedy = "" if own_key else ", or add --output-format json"
        why = f"it was not found in {home}; set COPILOT_HOME if its files are elsewhere{remedy}"
    warn_once(("plain", "copilot", why), "this run of copilot is not metered: %s", why)
