"""Shares the growth of one session's running total between its prompts."""

from dataclasses import dataclass
from typing import NamedTuple

from agent_spend._runtimes.acp import NAME
from agent_spend.plugin import (
    FREE,
    Ended,
    Host,
    OpenSend,
    Reason,
    SendInfo,
    SessionTotal,
    Unmetered,
    Usage,
)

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


@dataclass(slots=True)
class _Prompt:
    send: OpenSend
    own_total: bool = False
    """A total arrived while the agent was working on this prompt."""
    covered: bool = False
    """A total arrived, and the agent has done nothing for this prompt since."""
    worked: bool = False
    merged: bool = False
    """It shared the agent with an earlier prompt, which took the cost."""
    flagged: bool = False


class Session:
    """Holds one session's running total and its open prompts."""

    def __init__(self, host: Host, session_id: str | None) -> None:
        self.id = session_id
        self.model: str | None = None
        self.folder: str | None = None
        self.total: int | None = None
        self.listed = True
        """Its total is at list price, as agents work it out, and is not a provider's bill."""
        self.is_new = False
        self.has_context = False
        """The agent has said that there are tokens in the context window."""
        self._host = host
        self._prompts: list[_Prompt] = []
        self._latest: OpenSend | None = None
        self._behind = False
        """An earlier prompt may have spent money that `total` does not hold yet."""
        self._from_ledger = False
        """The prompt under way starts from the ledger's total, and not from the agent's."""

    def inherit(self, parent: "Session") -> None:
        total, behind = parent.total, parent._behind or bool(parent._prompts)
        if total is None and parent._latest is None:
            total, behind = (0, False) if parent.is_new else parent._load()
        if self.total is None and not behind:
            self.total = total

    def open(self, send: OpenSend) -> None:
        if self._latest is None:
            self._resume(send)
        self._latest = send
        self._prompts.append(_Prompt(send))
        # This state stays if this process dies before the prompt has ended.
        send.report(SendInfo(covered_later=False, resumed=self.total != 0, saved_state=_BEHIND))

    def worked(self) -> None:
        if self._prompts:
            self._prompts[0].worked, self._prompts[0].covered = True, False

    def flag(self, reason: Reason) -> None:
        if self._prompts:
            self._prompts[0].flagged = True
            self._prompts[0].send.report(Unmetered(reason))

    def take_total(self, total: int, at_ns: int, *, restarts: bool) -> None:
        """Report a total's growth. With `restarts`, one that falls began again from zero."""
        before, self.total = self.total, total
        if self._latest is None:  # inherited
            return
        growth = None
        if before is not None and (total >= before or restarts):
            growth = total - before if total >= before else total
        if (self._behind and growth) or not self._prompts:
            # It cannot be split between the prompt that went unreported and this one.
            self._report_unprompted(growth, self._latest.started.agent_name, self._latest, at_ns)
            growth = None
        for prompt in self._prompts:
            prompt.covered = True
            prompt.merged = prompt.merged or prompt is not self._prompts[0]
        if self._prompts:
            self._report_growth(self._prompts[0], total, growth)
        self._behind = False
        self._from_ledger &= bool(self._prompts) and growth is not None

    def close(self, send: OpenSend, ending: Ending) -> None:
        [prompt] = [prompt for prompt in self._prompts if prompt.send is send]
        self._prompts.remove(prompt)
        self._from_ledger &= not prompt.own_total
        outcome = ending.ended.outcome
        passed = outcome == "passed"
        if not (ending.answered and (prompt.covered or (passed and prompt.own_total))):
            send.report(Unmetered("no_usage" if passed else "no_result"))
            self._behind |= ending.goes_on or passed or (prompt.worked and not prompt.covered)
        elif outcome == "cancelled":
            send.report(Unmetered("cut_request"))
        elif not (send.has_evidence or prompt.flagged):
            # The total stood still. After tokens were used, that means the agent has no price.
            spent = ending.used_tokens or (self.has_context and not self.total)
            send.report(Unmetered("unpriced") if spent and not prompt.merged else FREE)
        if prompt.merged and self.total is not None:
            send.report(SessionTotal(self.total, baseline_only=True))
        saved_state = _BEHIND if self._behind else _CURRENT
        send.report(
            SendInfo(model=send.about.model or self.model, saved_state=saved_state), ending.ended
        )

    def _load(self) -> tuple[int | None, bool]:
        saved = self._host.stored_session(NAME, self.id)
        return (None, False) if saved is None else (saved.total, saved.saved_state == _BEHIND)

    def _resume(self, send: OpenSend) -> None:
        """Go on from where the ledger left off, unless the agent has said where it stands."""
        if self.is_new:
            self.total = self.total or 0
            return
        saved, behind = self._load()
        if self.total is None:
            self.total, self._behind, self._from_ledger = saved, behind, True
        elif behind and saved is not None and self.total > saved:
            self._report_unprompted(self.total - saved, send.started.agent_name)

    def _report_growth(self, prompt: _Prompt, total: int, growth: int | None) -> None:
        send, prompt.own_total = prompt.send, True
        if growth is None:
            self.flag("no_baseline")
        elif growth and self._from_ledger:
            # The ledger subtracts, since it may yet close a dead process's send of this session.
            send.report(SendInfo(model=self.model), SessionTotal(total, listed=self.listed))
            return
        elif growth:
            send.report(self._spent(growth))
        send.report(SessionTotal(total, baseline_only=True))

    def _spent(self, cost: int) -> Usage:
        source = "listed" if self.listed else "billed"
        return Usage.of(cost=cost, model=self.model, cost_source=source)

    def _report_unprompted(
        self, cost: int | None, agent: str | None, after: OpenSend | None = None, at_ns: int = 0
    ) -> None:
        if cost and self.total is not None:
            send = self._host.unprompted(
                NAME, self.id, after=after, agent_name=agent, started_ns=at_ns
            )
            send.report(self._spent(cost), SessionTotal(self.total, baseline_only=True))
            send.report(SendInfo(saved_state=_CURRENT), Ended("passed", None, at_ns))
