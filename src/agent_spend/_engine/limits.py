"""Applies budgets to sends: refuses one before it starts, or says that it must be stopped."""

from collections.abc import Callable, Iterable, Iterator
from itertools import islice

from agent_spend._base.guard import attempt
from agent_spend._engine import shared_budgets
from agent_spend._engine.output import Output
from agent_spend._engine.recorder import Recorder
from agent_spend._engine.scope import Scope
from agent_spend._engine.send import TrackedSend
from agent_spend._engine.shared_budgets import BudgetUse
from agent_spend._model.budgets import Budget, BudgetExceeded, Rule, budgets_for, is_exempt
from agent_spend._model.record import Billing, Record
from agent_spend._model.settings import configured_billing

_IDLE_AT_ONCE = 50
"""Sends that have not changed take turns, so that a check costs the same however many are open."""


class BudgetCheck:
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
            self.refusal = BudgetExceeded(message, budget=rule.as_setting())

    def budgets(self) -> list[Budget]:
        return list(budgets_for(self.scope.rules, self.runtime, self.session_id, self.scope.labels))

    def raise_refusal(self) -> None:
        if self.refusal is not None:
            raise self.refusal


Decide = Callable[[BudgetCheck, list[BudgetUse]], None]


class Limits:
    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self._warned: shared_budgets.Warned = set()
        self._waiting: list[tuple[BudgetCheck, Output, Decide]] = []
        self._checked: dict[TrackedSend, Record | None] = {}
        """Each running send's record when its shared budgets were last read, oldest first."""

    def check(self, asked: BudgetCheck, output: Output, decide: Decide) -> None:
        """Have `decide` answer a check at the end of the worker's batch."""
        self._waiting.append((asked, output, decide))

    def answer(self) -> None:
        """Answer all the checks that wait, with one write and one read of the ledger."""
        waiting, self._waiting = self._waiting, []
        if not waiting:
            return
        self._recorder.write_spent()
        under = {asked: asked.budgets() for asked, _, _ in waiting}
        wanted = list({budget: None for found in under.values() for budget in found})
        uses = {}
        if wanted:
            ledger, admitting = self._recorder.writer.ledger, any(it.refusable for it in under)
            uses = {
                it.budget: it for it in shared_budgets.read(ledger, wanted, admitting=admitting)
            }
            self._recorder.webhook.note(lambda: wanted)
        for asked, output, decide in waiting:
            own = [uses[budget] for budget in under[asked]]
            output.counters.watch_budgets(own)
            attempt(decide, asked, own)

    def admit(self, asked: BudgetCheck, uses: list[BudgetUse]) -> None:
        """Count a new send against every budget, or refuse it and count it in none."""
        refusal = shared_budgets.refusal(uses, self._warned) if asked.refusable else None
        for block in asked.scope.block_budgets if asked.refusable else ():
            refusal = refusal or block.refusal(configured_billing())
        if refusal is None:
            for block in asked.scope.block_budgets:
                block.sends += asked.sends
        asked.refusal = refusal

    def next_request(self, send: TrackedSend, uses: list[BudgetUse]) -> BudgetExceeded | None:
        """Return why an open send must make no more requests, if a budget is used up."""
        refusal = shared_budgets.refusal(uses, self._warned)
        for block in send.scope.block_budgets:
            if not block.limits.warn_only:
                refusal = refusal or block.used_up(_billing(send))
        return refusal or next(_own_limits(send), None)

    def over_limit(
        self, sends: Iterable[TrackedSend]
    ) -> Iterator[tuple[TrackedSend, str, BudgetExceeded]]:
        """Yield each of the sends that a budget stops, with its name and the error to raise."""
        running = dict.fromkeys(sends)
        idle = {it: was for it, was in self._checked.items() if it in running and it.record is was}
        due = [*(send for send in running if send not in idle), *islice(idle, _IDLE_AT_ONCE)]
        under = {send: [it for it in send.budgets() if _stops(it.rule, send)] for send in due}
        self._checked = {it: was for it, was in idle.items() if it not in under}
        self._checked |= {send: send.record for send in due}
        wanted = list({budget: None for found in under.values() for budget in found})
        uses = shared_budgets.read(self._recorder.writer.ledger, wanted) if wanted else []
        used_up = {use.budget: use for use in uses if use.is_used_up}
        for send in running:
            shared = (used_up[it].exceeded() for it in under.get(send, ()) if it in used_up)
            if refusal := next(_own_limits(send), None) or next(shared, None):
                yield send, str(refusal.budget), refusal


def _billing(send: TrackedSend) -> Billing | None:
    return send.info.billing or send.started.billing


def _stops(rule: Rule, send: TrackedSend) -> bool:
    return rule.stop and not is_exempt(_billing(send), rule.charged_only)


def _own_limits(send: TrackedSend) -> Iterator[BudgetExceeded]:
    """Yield an error for each limit that stops the send and needs no ledger."""
    for rule in send.scope.rules:
        if rule.kind == "send" and _stops(rule, send):
            # A request counts here even if the ledger has it under another send.
            cost = ((send.record and send.record.cost) or 0) + send.cost_of(send.taken)
            if cost >= rule.limit:
                yield BudgetUse(Budget(rule), "", cost, certain=True).exceeded()
    for block in send.scope.block_budgets:
        if block.limits.stop and (found := block.used_up(_billing(send))):
            yield found
