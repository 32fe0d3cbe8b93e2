"""Holds sends to their budgets: refuses one before it starts, or says that it must be stopped."""

from collections.abc import Iterable, Iterator

from agent_spend._engine import shared_budgets
from agent_spend._engine.books import Books
from agent_spend._engine.outlet import Outlet
from agent_spend._engine.scope import Scope
from agent_spend._engine.send import Send
from agent_spend._model import billing
from agent_spend._model.budgets import Rule, Share, money
from agent_spend._model.record import Billing
from agent_spend._model.refusal import BudgetExceeded
from agent_spend._model.shares import shares


class Admission:
    """One send's request to start, and the worker's answer."""

    def __init__(
        self, scope: Scope, runtime: str, session_id: str | None, *, refusable: bool, sends: int = 1
    ) -> None:
        self.scope, self.runtime, self.session_id = scope, runtime, session_id
        self.refusable, self.sends = refusable, sends
        self.refusal: BudgetExceeded | None = None
        if refusable and any(rule.fail_closed and not rule.warn_only for rule in scope.rules):
            # It stands if the worker gives no answer.
            self.refusal = BudgetExceeded("a budget that fails closed could not be checked")

    def raise_refusal(self) -> None:
        if self.refusal is not None:
            raise self.refusal


class Limits:
    def __init__(self, books: Books) -> None:
        self._books = books
        self._warned: shared_budgets.Warned = set()

    def admit(self, asked: Admission, outlet: Outlet) -> None:
        """Count a new send against every budget, or refuse it and count it in none."""
        self._books.write_all()
        scope, refusal = asked.scope, None
        if wanted := list(shares(scope.rules, asked.runtime, asked.session_id, scope.labels)):
            uses = shared_budgets.read(
                self._books.journal.ledger, wanted, admitting=asked.refusable
            )
            outlet.watch_budgets(uses)
            if asked.refusable and (message := shared_budgets.refusal(uses, self._warned)):
                refusal = BudgetExceeded(message)
        for allowance in scope.allowances if asked.refusable else ():
            refusal = refusal or allowance.refusal(billing.configured())
        if refusal is None:
            for allowance in scope.allowances:
                allowance.sends += asked.sends
        asked.refusal = refusal

    def next_request(self, send: Send) -> BudgetExceeded | None:
        """Return why an open send must make no more requests, if a budget is used up."""
        self._books.write_all()
        uses = shared_budgets.read(self._books.journal.ledger, send.shares(), admitting=True)
        if message := shared_budgets.refusal(uses, self._warned):
            return BudgetExceeded(message)
        for allowance in send.scope.allowances:
            if not allowance.limits.warn_only and (found := allowance.used_up(_billing(send))):
                return found[1]
        return next((refusal for _, refusal in _own_limits(send)), None)

    def overdrawn(self, sends: Iterable[Send]) -> Iterator[tuple[Send, str, BudgetExceeded]]:
        """Each of the sends that a budget stops, with that budget's name and what to raise."""
        under = {send: [s for s in send.shares() if _stops(s.rule, send)] for send in sends}
        wanted = list({share: None for found in under.values() for share in found})
        uses = shared_budgets.read(self._books.journal.ledger, wanted) if wanted else []
        used_up = {use.share: message for use in uses if (message := use.used_up)}
        for send, found in under.items():
            reasons = [
                *_own_limits(send),
                *((s.rule.spelled(), BudgetExceeded(used_up[s])) for s in found if s in used_up),
            ]
            if reasons:
                yield send, *reasons[0]


def _billing(send: Send) -> Billing | None:
    return send.about.billing or send.started.billing


def _stops(rule: Rule, send: Send) -> bool:
    return rule.stop and not billing.is_exempt(_billing(send), rule.charged_only)


def _own_limits(send: Send) -> Iterator[tuple[str, BudgetExceeded]]:
    # A request counts here even if the ledger has it under another send.
    cost = ((send.record and send.record.cost) or 0) + send.cost_of(send.taken)
    for rule in send.scope.rules:
        if rule.kind == "send" and _stops(rule, send) and cost >= rule.limit:
            yield rule.spelled(), BudgetExceeded(f"{Share(rule)} is used up: {money(cost)} spent")
    for allowance in send.scope.allowances:
        if allowance.limits.stop and (found := allowance.used_up(_billing(send))):
            yield found
