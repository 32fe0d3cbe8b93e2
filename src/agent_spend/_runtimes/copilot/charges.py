"""Works out one send's cost from its requests and the session's billing checkpoints."""

from collections.abc import Iterator
from typing import Protocol

from agent_spend._contract.decoder import Host
from agent_spend._model.events import FREE, Charge, Ended, Event, SendInfo, SessionTotal, Unmetered
from agent_spend._runtimes.copilot.calls import Calls
from agent_spend._runtimes.copilot.wire import Checkpoint, Usage

# Bookmarks: whether the session's next checkpoint may hold spend that was never booked exactly.
GAP, _LEVEL = "gap", "level"
GITHUB = SendInfo(provider="github.copilot")
"""Told after the charges, because it also selects a price list, and GitHub's has models at $0."""
_UNNAMED = "subagent"


class Account(Protocol):
    """Where the facts go: a send, or a watched turn."""

    about: SendInfo
    has_evidence: bool

    def report(self, *facts: Event) -> None: ...

    def warn_cannot_stop(self, why: str) -> None: ...


class Charges:
    def __init__(self, send: Account, calls: Calls) -> None:
        self._send, self._calls = send, calls
        send.report(SendInfo(restarts=False))
        self.listed: dict[str, Usage] = {}
        """All its requests, by key."""
        self._requests = 0
        self._hosted = self._billed_by_github = self._has_total = False
        self._uncredited: dict[str, Usage] = {}
        """Since the last checkpoint: those that the next may cover, and that have no credits."""

    @property
    def lacks_requests(self) -> bool:
        return self._calls.answered > self._requests

    @property
    def _incomplete(self) -> bool:
        unknown = any(usage.tokens is None for usage in self._uncredited.values())
        return unknown or self.lacks_requests

    def add(self, usage: Usage) -> None:
        """A second copy of a request counts only if it says who charged for it."""
        send, known = self._send, self.listed.get(usage.key)
        # The store's copy, which can come first, says neither of these.
        if usage.partial:
            send.report(Unmetered("no_usage"))
        if usage.billing is not None:
            send.report(SendInfo(billing=usage.billing))
        if known is not None and (known.is_settled or not usage.is_settled):
            return
        if known is None and not usage.aside:
            self._requests += usage.requests
        self.listed[usage.key] = usage
        self._hosted |= usage.hosted
        self._billed_by_github |= usage.cost is not None
        send.report(SendInfo(model=send.about.model or usage.model))
        if usage.is_settled:
            self._uncredited.pop(usage.key, None)
            send.report(*charges_of(usage))
            if usage.cost is None and usage.tokens is None:
                send.report(Unmetered("no_usage"))
        else:
            self._uncredited[usage.key] = usage
            self._tell_for_now(usage)

    def _tell_for_now(self, usage: Usage) -> None:
        """On GitHub's models a checkpoint may come in below the list price, so wait for it."""
        for charge in charges_of(usage):
            basis = "in_total" if self._hosted else charge.basis
            self._send.report(charge._replace(basis=basis, final=False))
        if self._hosted:
            self._send.warn_cannot_stop("GitHub gives no credits for its requests, only a total")

    def disown_uncredited(self) -> None:
        """The requests without credits are known not to be GitHub's."""
        for usage in list(self._uncredited.values()):
            self.add(usage.on_own_key())

    def checkpoint(
        self,
        host: Host,
        checkpoint: Checkpoint,
        *,
        baseline_is_current: bool,
        start: int | None = None,
    ) -> None:
        """Let the checkpoint's growth replace what it covers. `start` is the total before the send.

        The ledger's baseline is stale if the session was used without us, so until it is known to
        be current, a full set of GitHub's charges per request is better evidence.
        """
        send = self._send
        if checkpoint.partial and self._incomplete:
            send.report(Unmetered("no_usage"))
        itemised = bool(self.listed) and not self._uncredited and not self._incomplete
        self._price_uncredited()
        if itemised and not baseline_is_current:
            send.report(SessionTotal(checkpoint.total, baseline_only=True))
        else:
            send.report(SessionTotal(checkpoint.total, start=start))
            if start is None and not self._has_total and self._follows_a_gap(host):
                send.report(Charge(cost=0, basis="estimated"))
        send.report(SendInfo(saved_state=_LEVEL))
        self._hosted = self._billed_by_github = self._has_total = True
        self._requests = self._calls.answered

    def end(self, ended: Ended, *, whole: bool) -> None:
        """`whole`: we saw the send to its end, so no request can have escaped us."""
        send, cut, incomplete = self._send, self._calls.cut, self._incomplete
        if incomplete or self._uncredited or not whole:
            send.report(SendInfo(saved_state=GAP))
        self._price_uncredited()
        if cut:
            send.report(Unmetered("cut_request"))
        if not whole:
            send.report(Unmetered("no_result"))
        if incomplete:
            send.report(Unmetered("no_usage"))
        elif whole and ended.outcome != "passed" and not cut and not send.has_evidence:
            send.report(FREE)
        if self._billed_by_github:
            send.report(GITHUB)
        send.report(ended)

    def _price_uncredited(self) -> None:
        for usage in self._uncredited.values():
            self._send.report(*charges_of(usage))
        self._uncredited = {}

    def _follows_a_gap(self, host: Host) -> bool:
        session = host.stored_session("copilot", self._send.about.session_id)
        return session is not None and session.saved_state == GAP


def charges_of(usage: Usage) -> Iterator[Charge]:
    """One, unless nothing is known of what it cost."""
    if usage.cost is not None or usage.tokens is not None:
        yield Charge(
            usage.key,
            usage.at_ns,
            usage.model,
            usage.tokens,
            usage.cost,
            agent=usage.agent_name or (_UNNAMED if usage.agent else None),
            covered=not usage.outside_total,
            summed=usage.requests > 1,
        )
