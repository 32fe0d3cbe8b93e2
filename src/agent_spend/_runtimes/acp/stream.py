"""Follows the JSON-RPC messages between a client and one agent.

The protocol gives only a running total. A runtime that knows more about its agent, or has a better
source, says so in an `AgentProfile`.
"""

from collections.abc import Callable
from typing import NamedTuple

from agent_spend._runtimes.acp.session import Ending, Session
from agent_spend.plugin import (
    AgentProfile,
    Decoder,
    Ended,
    Exit,
    Host,
    OpenSend,
    SendInfo,
    SessionMeter,
    agent_profile,
)
from agent_spend.plugin.tools import Json, Recent, count, items, obj, text, usd, warn_once

_REOPENS = ("session/load", "session/resume")
SESSION_METHODS = (*_REOPENS, "session/new", "session/fork", "session/set_config_option")
_WORK = ("agent_message_chunk", "agent_thought_chunk", "tool_call", "tool_call_update", "plan")
_MAX_SESSIONS = 1000  # the ledger has the total of one that is forgotten


class _Open(NamedTuple):
    session: Session
    stop: Callable[[int], None]
    meter: SessionMeter | None
    """Set if the prompt is metered from the agent's own records, and not from its total."""


class ConnectionDecoder(Decoder):
    """Gives each message of one connection to its session."""

    def __init__(self, host: Host) -> None:
        self._host = host
        self._agent: str | None = None
        self._profile = AgentProfile(None)
        self._make_meter: Callable[[Host, str], SessionMeter] | None = None
        self._sessions: Recent[str, Session] = Recent(_MAX_SESSIONS)
        self._meters: Recent[str, SessionMeter] = Recent(_MAX_SESSIONS)
        self._open: dict[OpenSend, _Open] = {}

    def introduced(self, agent: str | None, version: str | None) -> None:
        self._agent, self._profile = agent, agent_profile(agent, version)

    def asking(self, method: str, params: Json) -> None:
        """Forget a session that is loaded again, as it may have been used elsewhere meanwhile."""
        if method in _REOPENS:
            self._sessions.pop(text(params.get("sessionId")) or "", None)

    async def answered(self, method: str, params: Json, result: Json) -> None:
        session = self._session(result.get("sessionId") or params.get("sessionId"))
        self._note_model(session, result)
        session.folder = text(params.get("cwd")) or session.folder
        is_whole_fork = method == "session/fork" and params.get("cursorId") is None
        start = self._profile.fork_start() if is_whole_fork else None
        if method == "session/new" or start == "zero":
            session.is_new = True
        elif start == "parent":
            session.inherit(self._session(params.get("sessionId")))
        if session.id and self._make_meter is None:
            self._make_meter = await self._host.in_thread(self._profile.find_meter, session.id)

    def prompted(self, send: OpenSend, stop: Callable[[int], None]) -> None:
        session, meter = self._session(send.about.session_id), None
        send.report(SendInfo(project=session.folder))
        if session.id and self._make_meter:
            meter = self._meters.get(session.id) or self._make_meter(self._host, session.id)
            self._meters.put(session.id, meter)
            meter.began(send)
            session.total = None
        else:
            session.open(send)
            if self._profile.cannot_stop:
                send.warn_cannot_stop(self._profile.cannot_stop)
        self._open[send] = _Open(session, stop, meter)

    def updated(self, params: Json, at_ns: int) -> None:
        session, update = self._session(params.get("sessionId")), obj(params.get("update"))
        kind = update.get("sessionUpdate")
        if kind in _WORK:
            session.worked()
            if self._profile.is_outside_total(update):
                session.flag("no_usage")
        elif kind == "usage_update":
            session.has_context = bool(count(update.get("used")))
            if update.get("cost") is not None:
                self._note_cost(session, obj(update["cost"]), at_ns)
        elif kind == "config_option_update":
            self._note_model(session, update)

    async def ended(self, send: OpenSend, ending: Ending) -> None:
        found = self._open.pop(send, None)
        if found and found.meter:
            await found.meter.ended(
                send, ending.ended, not ending.answered, found.session.total or 0
            )
        elif found:
            found.session.close(send, ending)

    async def poll(self) -> None:
        for meter in {found.meter for found in self._open.values() if found.meter}:
            await meter.poll()

    def stop(self, send: OpenSend, attempt: int) -> None:
        if send in self._open:
            self._open[send].stop(attempt)

    async def close(self, how: Exit) -> None:
        ending = Ending(Ended(how.outcome, how.error_type, how.at_ns), goes_on=True)
        for send in list(self._open):
            await self.ended(send, ending)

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
            session.take_total(total, at_ns, restarts=self._profile.total_restarts)

    def _note_model(self, session: Session, holder: Json) -> None:
        for option in map(obj, items(holder.get("configOptions"))):
            if option.get("category") == "model" and (model := text(option.get("currentValue"))):
                session.model = self._profile.model(model)
                session.listed = not model.startswith("github-copilot/")  # its bill is passed on
