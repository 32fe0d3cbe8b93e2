"""Follows the messages between a client and one agent, and gives each prompt its cost.

The protocol gives only each session's running total, whose growth is shared between the prompts. A
runtime that knows more about its agent, or has a better source, says so in an `AgentProfile`.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from agent_spend import plugin
from agent_spend._runtimes.acp import NAME
from agent_spend.plugin import Ended, Host, OpenSend, SendInfo, SessionTotal, Unmetered, Usage
from agent_spend.plugin.tools import Json, Recent, count, items, obj, text, usd, warn_once

REOPENS = ("session/load", "session/resume")
_WORK = ("agent_message_chunk", "agent_thought_chunk", "tool_call", "tool_call_update", "plan")
_MAX_SESSIONS = 1000  # the ledger has the total of one that is forgotten
# The saved state says whether the ledger's total holds all that the session's sends have spent.
_BEHIND, _CURRENT = "behind", "current"


class Ending(NamedTuple):
    """Says how a prompt ended for the client."""

    ended: Ended
    answered: bool = False
    """The agent has finished with the prompt."""
    goes_on: bool = False
    """The agent may still be working on it."""
    used_tokens: bool = False


@dataclass(slots=True, eq=False)
class _Prompt:
    send: OpenSend
    session: "_Session"
    stop: Callable[[int], None]
    meter: plugin.SessionMeter | None = None
    """Set if the prompt is metered from the agent's own records, and not from its total."""
    has_total: bool = False
    """A total arrived while the agent was working on this prompt."""
    is_covered: bool | None = None
    """True after a total, False once the agent has worked since, and None before either."""
    is_merged: bool = False
    """It shared the agent with an earlier prompt, which took the cost."""
    is_flagged: bool = False


class _Session:
    """Holds one session's running total and its open prompts."""

    def __init__(self, host: Host, session_id: str | None) -> None:
        self._host, self.id = host, session_id
        self.model: str | None = None
        self.folder: str | None = None
        self.total: int | None = None
        self.listed = True
        """Its total is at list price, as agents work it out, and is not a provider's bill."""
        self.is_new = False
        self.has_context = False
        """The agent has said that there are tokens in the context window."""
        self.prompts: list[_Prompt] = []
        self._latest: OpenSend | None = None
        self._behind = False
        """An earlier prompt may have spent money that `total` does not hold yet."""
        self._from_ledger = False
        """The prompt under way starts from the ledger's total, and not from the agent's."""

    def inherit(self, parent: "_Session") -> None:
        total, behind = parent.total, parent._behind or bool(parent.prompts)
        if total is None and parent._latest is None:
            total, behind = (0, False) if parent.is_new else parent._load()
        if self.total is None and not behind:
            self.total = total

    def open(self, prompt: _Prompt) -> None:
        """Add a prompt. The first goes on from the ledger, unless the agent has given a total."""
        send = prompt.send
        if self._latest is None and self.is_new:
            self.total = self.total or 0
        elif self._latest is None:
            saved, behind = self._load()
            if self.total is None:
                self.total, self._behind, self._from_ledger = saved, behind, True
            elif behind and saved is not None and self.total > saved:
                self._report_unprompted(self.total, self.total - saved, send.started.agent_name)
        self._latest = send
        self.prompts.append(prompt)
        # This state stays if this process dies before the prompt has ended.
        send.report(SendInfo(covered_later=False, resumed=self.total != 0, saved_state=_BEHIND))

    def flag(self, reason: plugin.Reason) -> None:
        if self.prompts:
            self.prompts[0].is_flagged = True
            self.prompts[0].send.report(Unmetered(reason))

    def take_total(self, total: int, at_ns: int, *, restarts: bool) -> None:
        """Report a total's growth. With `restarts`, one that falls began again from zero."""
        before, self.total, growth = self.total, total, None
        if self._latest is None:  # inherited
            return
        if before is not None and (total >= before or restarts):
            growth = total - before if total >= before else total
        if growth and (self._behind or not self.prompts):
            # It cannot be split between the prompt that went unreported and this one.
            agent = self._latest.started.agent_name
            self._report_unprompted(total, growth, agent, self._latest, at_ns)
            growth = None
        self._behind = False
        self._from_ledger &= bool(self.prompts) and growth is not None
        if not self.prompts:
            return
        first, *later = self.prompts
        first.has_total = first.is_covered = True
        for prompt in later:
            prompt.is_merged = prompt.is_covered = True
        if growth and self._from_ledger:
            # The ledger subtracts, since it may yet close a dead process's send of this session.
            first.send.report(SendInfo(model=self.model), SessionTotal(total, listed=self.listed))
            return
        if growth is None:
            self.flag("no_baseline")
        self._report_growth(first.send, total, growth)

    def close(self, prompt: _Prompt, ending: Ending) -> None:
        self.prompts.remove(prompt)
        self._from_ledger &= not prompt.has_total
        send, passed = prompt.send, ending.ended.outcome == "passed"
        if not (ending.answered and (prompt.is_covered or (passed and prompt.has_total))):
            send.report(Unmetered("no_usage" if passed else "no_result"))
            self._behind |= ending.goes_on or passed or prompt.is_covered is False
        elif ending.ended.outcome == "cancelled":
            send.report(Unmetered("cut_request"))
        elif not (send.has_cost_report or prompt.is_flagged):
            # The total stood still. After tokens were used, that means the agent has no price.
            spent = ending.used_tokens or (self.has_context and not self.total)
            send.report(Unmetered("unpriced") if spent and not prompt.is_merged else plugin.FREE)
        if prompt.is_merged and self.total is not None:
            send.report(SessionTotal(self.total, baseline_only=True))
        state = _BEHIND if self._behind else _CURRENT
        send.report(SendInfo(model=send.info.model or self.model, saved_state=state), ending.ended)

    def _load(self) -> tuple[int | None, bool]:
        saved = self._host.stored_session(NAME, self.id)
        return (None, False) if saved is None else (saved.total, saved.saved_state == _BEHIND)

    def _report_growth(self, send: OpenSend, total: int, growth: int | None) -> None:
        if growth:
            source = "listed" if self.listed else "billed"
            send.report(Usage.of(cost=growth, model=self.model, cost_source=source))
        send.report(SessionTotal(total, baseline_only=True))

    def _report_unprompted(
        self, total: int, cost: int, agent: str | None, after: OpenSend | None = None, at: int = 0
    ) -> None:
        send = self._host.unprompted(NAME, self.id, after=after, agent_name=agent, started_ns=at)
        self._report_growth(send, total, cost)
        send.report(SendInfo(saved_state=_CURRENT), Ended("passed", None, at))


class ConnectionDecoder(plugin.Decoder):
    """Gives each message of one connection to its session."""

    def __init__(self, host: Host) -> None:
        self._host = host
        self._agent: str | None = None
        self._profile = plugin.AgentProfile(None)
        self._make_meter: Callable[[Host, str], plugin.SessionMeter] | None = None
        self._sessions: Recent[str, _Session] = Recent(_MAX_SESSIONS)
        self._meters: Recent[str, plugin.SessionMeter] = Recent(_MAX_SESSIONS)
        self._open: dict[OpenSend, _Prompt] = {}

    def introduced(self, agent: str | None, version: str | None) -> None:
        self._agent, self._profile = agent, plugin.agent_profile(agent, version)

    def reopening(self, session_id: str) -> None:
        """Forget a session that is loaded again, as it may have been used elsewhere meanwhile."""
        self._sessions.pop(session_id, None)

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
        session = self._session(send.info.session_id)
        prompt = self._open[send] = _Prompt(send, session, stop)
        send.report(SendInfo(project=session.folder))
        if session.id and self._make_meter:
            prompt.meter = self._meters.get(session.id) or self._make_meter(self._host, session.id)
            self._meters.put(session.id, prompt.meter)
            prompt.meter.began(send)
            session.total = None
        else:
            session.open(prompt)
            if self._profile.cannot_stop:
                send.warn_cannot_stop(self._profile.cannot_stop)

    def updated(self, params: Json, at_ns: int) -> None:
        session, update = self._session(params.get("sessionId")), obj(params.get("update"))
        kind = update.get("sessionUpdate")
        if kind in _WORK and session.prompts:
            session.prompts[0].is_covered = False
            if self._profile.is_outside_total(update):
                session.flag("no_usage")
        elif kind == "usage_update":
            session.has_context = bool(count(update.get("used")))
            if update.get("cost") is not None:
                self._note_cost(session, obj(update["cost"]), at_ns)
        elif kind == "config_option_update":
            self._note_model(session, update)

    async def ended(self, send: OpenSend, ending: Ending) -> None:
        prompt = self._open.pop(send, None)
        if prompt and prompt.meter:
            total = prompt.session.total or 0
            await prompt.meter.ended(send, ending.ended, not ending.answered, total)
        elif prompt:
            prompt.session.close(prompt, ending)

    async def poll(self) -> None:
        for meter in {prompt.meter for prompt in self._open.values() if prompt.meter}:
            await meter.poll()

    def stop(self, send: OpenSend, attempt: int) -> None:
        if send in self._open:
            self._open[send].stop(attempt)

    async def close(self, how: plugin.Exit) -> None:
        ending = Ending(Ended(how.outcome, how.error_type, how.at_ns), goes_on=True)
        for send in list(self._open):
            await self.ended(send, ending)

    def _session(self, session_id: object) -> _Session:
        if (key := text(session_id)) is None:
            return _Session(self._host, None)
        in_use = (prompt.session for prompt in self._open.values() if prompt.session.id == key)
        session = self._sessions.get(key) or next(in_use, None) or _Session(self._host, key)
        self._sessions.put(key, session)
        return session

    def _note_cost(self, session: _Session, cost: Json, at_ns: int) -> None:
        total, currency = usd(cost.get("amount")), text(cost.get("currency"))
        if currency is not None and currency.upper() != "USD":
            session.flag("unpriced")
            message = "the ACP agent %r reports its cost in %r, not USD; its sends are unmetered"
            warn_once(("currency", self._agent), message, self._agent, currency)
        elif total is None or currency is None:
            session.flag("invalid")
        else:
            session.take_total(total, at_ns, restarts=self._profile.total_restarts)

    def _note_model(self, session: _Session, holder: Json) -> None:
        for option in map(obj, items(holder.get("configOptions"))):
            if option.get("category") == "model" and (model := text(option.get("currentValue"))):
                session.model = self._profile.model(model)
                session.listed = not model.startswith("github-copilot/")  # its bill is passed on
