"""Works out one send's cost from its requests, and whether any request is missing."""

from collections.abc import Callable

from agent_spend._runtimes.copilot.messages import CopilotEvent, CopilotUsage
from agent_spend.plugin import FREE, Ended, Report, SendInfo, Unmetered
from agent_spend.plugin.tools import count, is_listed, quote

AFTER_GAP = SendInfo(saved_state="gap")
"""The session's next checkpoint may include spend that was never recorded exactly."""
GITHUB = SendInfo(provider="github.copilot")
"""It follows the requests, because it also selects a price list that has models at $0."""
NO_USAGE = Unmetered("no_usage")
_ANY_SERVER = "openai"
"""Copilot names no seller. To the price list, this name means any server with OpenAI's API."""


class SendMeter:
    """Compares one send's model calls with its requests. Each agent makes one call at a time."""

    def __init__(self, report: Callable[[Report], None]) -> None:
        self.report = report
        self.ending = Ended("passed")
        self.requests: dict[str | None, CopilotUsage] = {}
        self.uncredited: dict[str | None, CopilotUsage] = {}
        """The requests without credits, which the next checkpoint may include."""
        self.answered = 0
        self._steps = 0
        """How many of the answered calls the requests, or a checkpoint, account for."""
        self._calling: set[str | None] = set()
        self._about_to_call: set[str | None] = set()
        self._was_cut = self._is_hosted = self._has_total = False

    @property
    def has_cut_call(self) -> bool:
        """Whether a call broke off, or is still running, so that its price is unknown."""
        return self._was_cut or bool(self._calling)

    @property
    def missing_steps(self) -> int:
        """How many answered calls have no request."""
        return max(0, self.answered - self._steps)

    @property
    def awaits_credits(self) -> bool:
        """Whether dollars that count towards a limit will show only in a checkpoint."""
        return self._is_hosted and bool(self.uncredited)

    @property
    def _is_incomplete(self) -> bool:
        return bool(self.missing_steps) or any(not it.tokens for it in self.uncredited.values())

    def count_call(self, event: CopilotEvent) -> None:
        """Follow an agent's call. Any event but the two that announce it can show its end first.

        CLI 1.0.80 has no `model.call_finished`, and no CLI prints `assistant.usage`.
        """
        kind, agent = event.type, event.agent
        self._about_to_call.discard(agent)
        if kind == "assistant.turn_start":
            self._about_to_call.add(agent)
        elif kind == "model.call_start":
            self._was_cut |= agent in self._calling
            self._calling.add(agent)
        elif agent in self._calling:
            self._calling.remove(agent)
            if kind == "model.call_failure":  # a request that is refused is not charged
                self._was_cut |= (count(event.data.get("statusCode")) or 0) < 400
            elif event.data.get("outcome") in ("cancelled", "error"):
                self._was_cut = True
            else:
                self.answered += 1

    def note_outcome(self, event: CopilotEvent) -> None:
        """Take an event of the main agent, which can go on after an error."""
        outcome = self.ending.outcome
        if event.type == "abort":
            self.ending = Ended("cancelled")
            self._was_cut |= bool(self._about_to_call)  # CLI 1.0.80 can announce a call late
        elif event.type == "session.error" and outcome != "cancelled":
            self.ending = Ended("failed", event.error_type)
        elif event.type in ("assistant.turn_start", "model.call_start") and outcome == "failed":
            self.ending = Ended("passed")

    def add(self, request: CopilotUsage) -> None:
        """Report a request. A second copy counts only if it says who charged for it."""
        key, known = request.request_id, self.requests.get(request.request_id)
        # The store's copy, which can come first, says neither of these.
        if request.is_subtotal:
            self.report(NO_USAGE)
        if request.own_key:  # credits say nothing, as they may be past the plan's allowance
            self.report(SendInfo(billing="api"))
        if known is not None and (known.has_final_cost or not request.has_final_cost):
            return
        if _may_have_another_seller(request):
            request = request.replace(provider=_ANY_SERVER)  # so its price is flagged as a guess
        self._steps += request.steps if known is None else 0
        self.requests[key] = request
        self._is_hosted |= request.cost is not None or request.own_key is False
        if request.has_final_cost:
            self.uncredited.pop(key, None)
            is_known = request.tokens or request.cost is not None
            self.report(request.replace(is_final=True) if is_known else NO_USAGE)
        else:
            self.uncredited[key] = request
            # On GitHub's models a checkpoint may come in below the list price, so wait for it.
            source = "in_total" if self._is_hosted else "billed"
            if request.tokens:
                self.report(request.replace(is_final=False, cost_source=source))

    def assume_own_key(self) -> None:
        """Note that the requests without credits are not GitHub's."""
        for request in list(self.uncredited.values()):
            self.add(request.outside_total())

    def end(self, ended: Ended, *, whole: bool) -> None:
        """End the send. `whole` says that we saw all of it, so that no call can have escaped us."""
        cut, incomplete = self.has_cut_call, self._is_incomplete
        if incomplete or self.uncredited or not whole:
            self.report(AFTER_GAP)
        self._estimate_uncredited()
        if cut:
            self.report(Unmetered("cut_request"))
        if not whole:
            self.report(Unmetered("no_result"))
        if incomplete:
            self.report(NO_USAGE)
        elif whole and ended.outcome != "passed" and not (cut or self.requests or self._has_total):
            self.report(FREE)
        if self._has_total or any(it.cost is not None for it in self.requests.values()):
            self.report(GITHUB)
        self.report(ended)

    def _estimate_uncredited(self) -> None:
        for request in self.uncredited.values():
            if request.tokens:
                self.report(request.replace(is_final=True, cost_source="billed"))
        self.uncredited = {}


def _may_have_another_seller(request: CopilotUsage) -> bool:
    """Say whether a request is for an open model, which may even run on the user's machine."""
    is_priced_by_us = request.cost is None and request.model and is_listed(request.model)
    return bool(is_priced_by_us) and quote(request, _ANY_SERVER).guessed
