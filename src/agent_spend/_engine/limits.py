"""Applies budgets to sends: refuses one before it starts, or says that it must be stopped."""

from collections.abc import Iterable, Iterator
from itertools import islice

from agent_spend._engine import shared_budgets
from agent_spend._engine.output import Output
from agent_spend._engine.recorder import Recorder
from agent_spend._engine.scope import Scope
from agent_spend._engine.send import Send
from agent_spend._engine.shared_budgets import Use
from agent_spend._model import billing
from agent_spend._model.budgets import Rule, Share
from agent_spend._model.record import Billing, Record
from agent_spend._model.refusal import BudgetExceeded
from agent_spend._model.shares import shares

_IDLE_AT_ONCE = 50
"""Sends that have not changed take turns, so that a check costs the same however many are open."""


class Admission:
    """One send's request to start, and the worker's answer."""

    def __init__(
        self, scope: Scope, runtime: str, session_id: str | None, *, refusable: bool, sends: int = 1
    ) -> None:
        self.scope, self.runtime, self.session_id = scope, runtime, session_id
        self.refusable, self.sends = refusable, sends
        self.refusal: BudgetExceeded | None = None
        strict = (rule for rule in scope.rules if rule.fail_closed and not rule.warn_only)
        if refusable and (rule := next(strict, None)):
            # It stands if the worker gives no answer.
            message = "a budget that fails closed could not be checked"
            self.refusal = BudgetExceeded(message, budget=rule.spelled())

    def raise_refusal(self) -> None:
        if self.refusal is not None:
            raise self.refusal


class Limits:
    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self._warned: shared_budgets.Warned = set()
        self._checked: dict[Send, Record | None] = {}
        """Each running send's record when its shared budgets were last read, oldest first."""

    def admit(self, asked: Admission, output: Output) -> None:
        """Counts a new send against every budget, or refuses it and counts it in none."""
        self._recorder.write_all()
        scope, refusal = asked.scope, None
        if wanted := list(shares(scope.rules, asked.runtime, asked.session_id, scope.labels)):
            ledger = self._recorder.writer.ledger
            uses = shared_budgets.read(ledger, wanted, admitting=asked.refusable)
            output.counters.watch_budgets(uses)
            self._recorder.webhook.note(lambda: wanted)
            refusal = shared_budgets.refusal(uses, self._warned) if asked.refusable else None
        for allowance in scope.allowances if asked.refusable else ():
            refusal = refusal or allowance.refusal(billing.configured())
        if refusal is None:
            for allowance in scope.allowances:
                allowance.sends += asked.sends
        asked.refusal = refusal

    def next_request(self, send: Send) -> BudgetExceeded | None:
        """Returns why an open send must make no more requests, if a budget is used up."""
        self._recorder.write_all()
        uses = shared_budgets.read(self._recorder.writer.ledger, send.shares(), admitting=True)
        refusal = shared_budgets.refusal(uses, self._warned)
        for allowance in send.scope.allowances:
            if not allowance.limits.warn_only:
                refusal = refusal or allowance.used_up(_billing(send))
        return refusal or next(_own_limits(send), None)

    def overdrawn(self, sends: Iterable[Send]) -> Iterator[tuple[Send, str, BudgetExceeded]]:
        """Yields each of the sends that a budget stops, with its name and the error to raise."""
        running = dict.fromkeys(sends)
        idle = {it: was for it, was in self._checked.items() if it in running and it.record is was}
        due = [*(send for send in running if send not in idle), *islice(idle, _IDLE_AT_ONCE)]
        under = {send: [it for it in send.shares() if _stops(it.rule, send)] for send in due}
        self._checked = {it: was for it, was in idle.items() if it not in under}
        self._checked |= {send: send.record for send in due}
        wanted = list({share: None for found in under.values() for share in found})
        uses = shared_budgets.read(self._recorder.writer.ledger, wanted) if wanted else []
        used_up = {use.share: use for use in uses if use.is_used_up}
        for send in running:
            shared = (used_up[it].exceeded() for it in under.get(send, ()) if it in used_up)
            if refusal := next(_own_limits(send), None) or next(shared, None):
                yield send, str(refusal.budget), refusal


def _billing(send: Send) -> Billing | None:
    return send.about.billing or send.started.billing


def _stops(rule: Rule, send: Send) -> bool:
    return rule.stop and not billing.is_exempt(_billing(send), rule.charged_only)


def _own_limits(send: Send) -> Iterator[BudgetExceeded]:
    """Yields an error for each limit that stops the send and needs no ledger."""
    for rule in send.scope.rules:
        if rule.kind == "send" and _stops(rule, send):
            # A request counts here even if the ledger has it under another send.
            cost = ((send.record and send.record.cost) or 0) + send.cost_of(send.taken)
            if cost >= rule.limit:
                yield Use(Share(rule), "", cost, certain=True).exceeded()
    for allowance in send.scope.allowances:
        if allowance.limits.stop and (found := allowance.used_up(_billing(send))):
            yield found
