"""The decoder: follows the JSON-RPC messages between a client and one agent.

OpenCode's one total per prompt has no tokens, leaves out subagents and is lost in a kill. So where
its database is on this machine, its prompts are metered from there instead.
"""

import os
import sys
from collections.abc import Callable
from typing import NamedTuple

from agent_spend._base.guard import warn_once
from agent_spend._base.recent import Recent
from agent_spend._base.wire import Json, count, items, obj, text, usd
from agent_spend._contract.decoder import Decoder, Exit, Host, Send
from agent_spend._model.events import Ended
from agent_spend._runtimes.acp.ending import Ending
from agent_spend._runtimes.acp.session import Session
from agent_spend._runtimes.opencode import turns
from agent_spend._runtimes.opencode.history import Reach
from agent_spend._runtimes.opencode.storage import read_stored

_REOPENS = ("session/load", "session/resume")
SESSION_METHODS = (*_REOPENS, "session/new", "session/fork", "session/set_config_option")
_WORK = ("agent_message_chunk", "agent_thought_chunk", "tool_call", "tool_call_update", "plan")
_MAX_SESSIONS = 1000  # the ledger has the baseline of one that is forgotten


class _Open(NamedTuple):
    session: Session
    stop: Callable[[int], None]
    stored: turns.Turns | None
    """Set if the prompt is metered from OpenCode's database."""


class Conversation(Decoder):
    def __init__(self, host: Host) -> None:
        self._host = host
        self._agent: str | None = None
        self._major = "1"
        self._has_database = False
        self._sessions: Recent[str, Session] = Recent(_MAX_SESSIONS)
        self._turns: Recent[str, turns.Turns] = Recent(_MAX_SESSIONS)
        self._open: dict[Send, _Open] = {}

    # From the hooks

    def introduced(self, agent: str | None, version: str | None) -> None:
        self._agent, self._major = agent, (version or "1").partition(".")[0]

    def asking(self, method: str, params: Json) -> None:
        """A session that is loaded again may have been used elsewhere meanwhile."""
        if method in _REOPENS:
            self._sessions.pop(text(params.get("sessionId")) or "", None)

    async def answered(self, method: str, params: Json, result: Json) -> None:
        session = self._session(result.get("sessionId") or params.get("sessionId"))
        self._note_model(session, result)
        if method == "session/new":
            session.is_new = True
        elif method == "session/fork" and self._is_opencode and params.get("cursorId") is None:
            if self._major in ("0", "1"):
                session.inherit(self._session(params.get("sessionId")))
            else:  # OpenCode 2 starts a fork's total at zero
                session.is_new = self._major == "2"
        if session.id and self._is_opencode and not self._has_database:
            found = await self._host.in_thread(
                read_stored, os.environ, session.id, Reach(sys.maxsize)
            )
            self._has_database = found is not None

    def prompted(self, send: Send, stop: Callable[[int], None]) -> None:
        session, stored = self._session(send.about.session_id), None
        if session.id and self._has_database:
            stored = self._turns.get(session.id) or turns.Turns(self._host, session.id)
            self._turns.put(session.id, stored)
            stored.began(send, None)
            session.total = None
        else:
            session.open(send)
            if self._is_opencode:
                send.warn_cannot_stop(
                    "without its database, OpenCode reports only at a prompt's end"
                )
        self._open[send] = _Open(session, stop, stored)

    def updated(self, params: Json, at_ns: int) -> None:
        session, update = self._session(params.get("sessionId")), obj(params.get("update"))
        kind = update.get("sessionUpdate")
        if kind in _WORK:
            session.worked()
            called = obj(update.get("rawInput"))
            if self._is_opencode and (
                "subagent_type" in called or update.get("name") == "subagent"
            ):
                session.flag("no_usage")
        elif kind == "usage_update":
            session.has_context = bool(count(update.get("used")))
            if update.get("cost") is not None:
                self._note_cost(session, obj(update["cost"]), at_ns)
        elif kind == "config_option_update":
            self._note_model(session, update)

    async def ended(self, send: Send, ending: Ending) -> None:
        if (found := self._open.pop(send, None)) is None:
            return
        if found.stored is None:
            found.session.close(send, ending)
        else:
            left, total = not ending.answered, found.session.total or 0
            await found.stored.ended(send, turns.Ending(ending.ended, left, least_total=total))

    # From the engine

    async def poll(self) -> None:
        for stored in {found.stored for found in self._open.values() if found.stored}:
            await stored.poll()

    def stop(self, send: Send, attempt: int) -> None:
        if send in self._open:
            self._open[send].stop(attempt)

    async def close(self, how: Exit) -> None:
        ending = Ending(Ended(how.outcome, how.error_type, how.at_ns), goes_on=True)
        for send in list(self._open):
            await self.ended(send, ending)

    @property
    def _is_opencode(self) -> bool:
        """Its total leaves out subagents. OpenCode 1's carries over to a fork, and can fall."""
        return self._agent == "OpenCode"

    def _session(self, session_id: object) -> Session:
        if (key := text(session_id)) is None:
            return Session(self._host, None)
        in_use = (found.session for found in self._open.values() if found.session.id == key)
        session = self._sessions.get(key) or next(in_use, None) or Session(self._host, key)
        self._sessions.put(key, session)
        return session

    def _note_cost(self, session: Session, cost: Json, at_ns: int) -> None:
        total, currency = usd(cost.get("amount")), text(cost.get("currency"))
        if currency is not None and currency.upper() != "USD":
            session.flag("unpriced")
            message = "the ACP agent %r reports its cost in %r, not USD; its sends are unmetered"
            warn_once(("currency", self._agent), message, self._agent, currency)
        elif total is None or currency is None:
            session.flag("invalid")
        else:
            session.report(total, at_ns, restarts=not self._is_opencode)

    def _note_model(self, session: Session, holder: Json) -> None:
        for option in map(obj, items(holder.get("configOptions"))):
            if option.get("category") == "model" and (model := text(option.get("currentValue"))):
                session.model = (self._is_opencode and model.partition("/")[2]) or model
                session.listed = not model.startswith("github-copilot/")  # its bill is passed on
