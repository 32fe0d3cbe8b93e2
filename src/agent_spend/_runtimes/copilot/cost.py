"""Works out one send's cost from its requests and the session's checkpoints, and if it is whole."""

from collections.abc import Callable

from agent_spend._runtimes.copilot.messages import Checkpoint, Event, Request
from agent_spend.plugin import FREE, Ended, Host, OpenSend, SendInfo, SessionTotal, Unmetered, Usage
from agent_spend.plugin.tools import count, is_listed, quote

AFTER_GAP = SendInfo(saved_state="gap")
"""The session's next checkpoint may include spend that was never recorded exactly."""
GITHUB = SendInfo(provider="github.copilot")
"""It follows the requests, because it also selects a price list that has models at $0."""
NO_CREDITS = "GitHub gives no credits for its requests, only a total"
_ANY_SERVER = "openai"
"""Copilot names no seller. To the price list, this name means any server with OpenAI's API."""
_MAX_AGENTS = 1000
_CALL_ENDS = ("model.call_failure", "model.call_finished", "assistant.usage", "assistant.message")
CALL_EVENTS = frozenset({"assistant.turn_start", "model.call_start", *_CALL_ENDS})


class CallCounter:
    """Counts a send's model calls. Each agent makes one at a time.

    Any event can be the first to show a call's end: CLI 1.0.80 has no `model.call_finished`, and
    no CLI prints `assistant.usage`.
    """

    def __init__(self) -> None:
        self.answered = 0
        self._cut = False
        self._waiting: set[str | None] = set()
        self._about_to_call: set[str | None] = set()

    @property
    def cut(self) -> bool:
        """Whether a call broke off, or is still running, so that its price is unknown."""
        return self._cut or bool(self._waiting)

    def abort(self) -> None:
        """Note an abort. CLI 1.0.80 can announce a call late, and never if it is aborted."""
        self._cut |= bool(self._about_to_call)

    def see(self, event: Event) -> None:
        kind, agent = event.type, event.agent
        self._about_to_call.discard(agent)
        if kind == "assistant.turn_start":
            if len(self._about_to_call) < _MAX_AGENTS:
                self._about_to_call.add(agent)
        elif kind == "model.call_start":
            if agent in self._waiting or len(self._waiting) >= _MAX_AGENTS:
                self._cut = True
            else:
                self._waiting.add(agent)
        elif agent in self._waiting:
            self._waiting.remove(agent)
            if kind == "model.call_failure":  # a request that is refused is not charged
                self._cut |= (count(event.data.get("statusCode")) or 0) < 400
            elif event.data.get("outcome") in ("cancelled", "error"):
                self._cut = True
            else:
                self.answered += 1


class Cost:
    """Reports one send's requests, and at its end what is missing."""

    def __init__(self, report: Callable[..., None]) -> None:
        self._report = report
        report(SendInfo(restarts=False))
        self.calls = CallCounter()
        self.requests: dict[str | None, Request] = {}
        self.uncredited: dict[str | None, Request] = {}
        """Those without credits, which the next checkpoint may include."""
        self._steps = 0
        self._is_hosted = self._has_credits = self._has_total = False

    @property
    def missing_steps(self) -> int:
        """How many answered calls have no request."""
        return max(0, self.calls.answered - self._steps)

    @property
    def awaits_credits(self) -> bool:
        """Whether dollars that count towards a limit will show only in a checkpoint."""
        return self._is_hosted and bool(self.uncredited)

    @property
    def is_itemised(self) -> bool:
        """Whether each call has a request whose cost is final."""
        return bool(self.requests) and not self.uncredited and not self.missing_steps

    @property
    def _is_incomplete(self) -> bool:
        return bool(self.missing_steps) or any(not it.tokens for it in self.uncredited.values())

    def add(self, request: Request) -> None:
        """Report a request. A second copy counts only if it says who charged for it."""
        key, known = request.request_id, self.requests.get(request.request_id)
        # The store's copy, which can come first, says neither of these.
        if request.is_subtotal:
            self._report(Unmetered("no_usage"))
        if request.billing is not None:
            self._report(SendInfo(billing=request.billing))
        if known is not None and (known.is_settled or not request.is_settled):
            return
        if request.agent and not request.subagent:
            request = request.replace(subagent="subagent")
        if _may_have_another_seller(request):
            request = request.replace(provider=_ANY_SERVER)  # so its price is flagged as a guess
        self._steps += request.steps if known is None else 0
        self.requests[key] = request
        self._is_hosted |= request.is_hosted
        self._has_credits |= request.cost is not None
        if request.is_settled:
            self.uncredited.pop(key, None)
            is_known = request.tokens or request.cost is not None
            self._report(request.replace(is_final=True) if is_known else Unmetered("no_usage"))
        else:
            self.uncredited[key] = request
            # On GitHub's models a checkpoint may come in below the list price, so wait for it.
            source = "in_total" if self._is_hosted else "billed"
            if request.tokens:
                self._report(request.replace(is_final=False, cost_source=source))

    def assume_own_key(self) -> None:
        """Note that the requests without credits are not GitHub's."""
        for request in list(self.uncredited.values()):
            self.add(request.on_own_key())

    def add_total(
        self, host: Host, send: OpenSend, checkpoint: Checkpoint, *, baseline_is_current: bool
    ) -> None:
        """Let the growth of the session's total, over the ledger's baseline, replace the requests.

        That baseline is stale if the session was used without us. So until it is known to be
        current, GitHub's credits for each request are better evidence.
        """
        if checkpoint.is_subtotal and self._is_incomplete:
            send.report(Unmetered("no_usage"))
        baseline_only = self.is_itemised and not baseline_is_current
        self._estimate_uncredited()
        send.report(SessionTotal(checkpoint.total, baseline_only))
        if not (baseline_only or self._has_total):
            session = host.stored_session("copilot", send.about.session_id)
            if session is not None and session.saved_state == AFTER_GAP.saved_state:
                send.report(Usage(cost_usd=0, cost_source="estimated"))
        send.report(SendInfo(saved_state="level"))
        self._is_hosted = self._has_credits = self._has_total = True
        self._steps = self.calls.answered

    def end(self, ended: Ended, *, whole: bool) -> None:
        """End the send. `whole` says that we saw all of it, so that no call can have escaped us."""
        cut, incomplete = self.calls.cut, self._is_incomplete
        if incomplete or self.uncredited or not whole:
            self._report(AFTER_GAP)
        self._estimate_uncredited()
        if cut:
            self._report(Unmetered("cut_request"))
        if not whole:
            self._report(Unmetered("no_result"))
        if incomplete:
            self._report(Unmetered("no_usage"))
        elif whole and ended.outcome != "passed" and not (cut or self.requests or self._has_total):
            self._report(FREE)
        if self._has_credits:
            self._report(GITHUB)
        self._report(ended)

    def _estimate_uncredited(self) -> None:
        for request in self.uncredited.values():
            if request.tokens:
                self._report(request.replace(is_final=True, cost_source="billed"))
        self.uncredited = {}


def _may_have_another_seller(request: Request) -> bool:
    """Say whether a request is for an open model, which may even run on the user's machine."""
    is_priced_by_us = request.cost is None and request.model and is_listed(request.model)
    return bool(is_priced_by_us) and quote(request, _ANY_SERVER).guessed
