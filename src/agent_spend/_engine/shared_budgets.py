"""Checks shared budgets against the ledger's totals, which every process adds to."""

from collections.abc import Iterable, Sequence
from contextlib import closing
from datetime import UTC, datetime
from functools import lru_cache
from typing import NamedTuple

from agent_spend._base.guard import logger, warn_once
from agent_spend._base.values import dollars
from agent_spend._ledger import open_store
from agent_spend._ledger.entries import Account
from agent_spend._ledger.ledger import Ledger
from agent_spend._ledger.posting import Selection, Snapshot, Unpriced
from agent_spend._ledger.totals import (
    BILLINGS,
    BudgetScope,
    Cell,
    account_scope,
    label_scope,
    session_account,
)
from agent_spend._model.budgets import (
    Budget,
    BudgetExceeded,
    assumed_account,
    is_exempt,
    key_account,
    money,
)
from agent_spend._model.settings import configured_billing

_MAX_WARNED = 10_000

Warned = set[tuple[str, int]]
"""Kept apart from `warn_once`, whose room is limited: each period brings new names."""


class BudgetUse(NamedTuple):
    """How much of a budget is spent, open sends included."""

    budget: Budget
    account: str
    """Names the budget and its period."""
    spent: int
    certain: bool
    """False if `spent` is only what this process knows."""
    unpriced: Sequence[Unpriced] = ()
    """For a budget that fails closed: the models whose requests in this period had no price."""

    @property
    def is_used_up(self) -> bool:
        return self.spent >= self.budget.rule.limit

    def exceeded(self, problem: str | None = None) -> BudgetExceeded:
        """Return the error for a budget that is used up, or that has another `problem`."""
        budget, rule = self.budget, self.budget.rule
        return BudgetExceeded(
            f"{budget} {problem or f'is used up: {money(self.spent)} spent'}",
            budget=rule.as_setting(),
            spent_usd=None if problem else dollars(self.spent),
            limit_usd=dollars(rule.limit),
            resets_at=datetime.fromtimestamp(budget.period()[1], UTC) if rule.per else None,
        )


def accounts(budgets: Iterable[Budget]) -> tuple[Account, ...]:
    """Return the accounts that a send under these budgets adds to, besides the usual totals."""
    found = (it for budget in budgets for it in (_keyed(budget), _assumed(budget)) if it)
    by_assumed = sorted(found, key=lambda account: account.assumed)
    return tuple({account.name: account for account in by_assumed}.values())


def read(ledger: Ledger, budgets: Sequence[Budget], *, admitting: bool = False) -> list[BudgetUse]:
    """Read the use of budgets in one call to the store.

    When `admitting`, a budget that fails closed is certain only if the store also takes a write.
    """
    if not budgets:
        return []
    strict = [budget for budget in budgets if admitting and budget.rule.fail_closed]
    wanted = wanted_for(budgets)._replace(unpriced=tuple(map(_scope, strict)))
    snapshot, certain = ledger.read(wanted, prove=bool(strict))
    return [use_in(snapshot, budget, certain=certain) for budget in budgets]


def read_once(budgets: Sequence[Budget], *, admitting: bool) -> list[BudgetUse]:
    """Open the ledger, `read` and close it, for a command that has no engine."""
    with closing(Ledger(open_store())) as ledger:
        return read(ledger, budgets, admitting=admitting)


def after(ledger: Ledger, budgets: Sequence[Budget]) -> list[BudgetUse]:
    """Return the use of the budgets that a send has just added to, without asking the store."""
    snapshot = ledger.last_known(wanted_for(budgets)) if budgets else Snapshot()
    return [use_in(snapshot, budget, certain=False) for budget in budgets]


def wanted_for(budgets: Iterable[Budget]) -> Selection:
    cells, sessions = set[Cell](), set()
    for budget in budgets:
        cells.update(_cells(budget, _start(budget)))
        if budget.session:
            sessions.add(budget.session)
    return Selection(sessions=tuple(sessions), totals=tuple(cells))


def use_in(snapshot: Snapshot, budget: Budget, *, certain: bool) -> BudgetUse:
    """Work out a budget's use from a snapshot that was read with `wanted_for`."""
    start, charged_only = _start(budget), budget.rule.charged_only
    rows = filter(None, map(snapshot.totals.get, _cells(budget, start)))
    spent = sum(row.cost + row.open + row.extra for row in rows)
    if budget.session and (session := snapshot.sessions.get(budget.session)):
        spent += session.spent - session.subscription * charged_only
    models = snapshot.unpriced.get(_scope(budget), ()) if snapshot.unpriced else ()
    unpriced = [
        it for it in models if it.hour >= start and not (charged_only and it.on_subscription)
    ]
    return BudgetUse(budget, budget.account(), max(0, spent), certain, unpriced)


def refusal(uses: Iterable[BudgetUse], warned: Warned) -> BudgetExceeded | None:
    """Return why the next send must not start, or None. Budgets that only warn do so here.

    The runtime has yet to say how the send is billed, so that goes by the setting.
    """
    for use in uses:
        rule = use.budget.rule
        if rule.charged_only and is_exempt(configured_billing(), rule.charged_only):
            continue
        is_strict = rule.fail_closed and not rule.warn_only
        if use.is_used_up:
            if not rule.warn_only:
                return use.exceeded()
            _warn(use, warned)
        elif not use.certain:
            if is_strict:
                return use.exceeded("cannot be checked, because the ledger is unavailable")
            message = "the ledger is unavailable; shared budgets go by what this process knows"
            warn_once("budgets", message)
        elif is_strict and (model := _still_unpriced(use.unpriced)):
            return use.exceeded(
                f"cannot be checked: the model {model!r:.80} has no price;"
                " add it to the file that AGENT_SPEND_PRICES names"
            )
    return None


def _still_unpriced(models: Iterable[Unpriced]) -> str | None:
    for it in models:
        from agent_spend._pricing.prices import has_price  # the price list is slow to load

        if not has_price(it.model, it.provider, it.tier):
            return it.model
    return None


def _start(budget: Budget) -> int:
    return budget.period()[0] if budget.rule.per else 0


@lru_cache(maxsize=4096)
def _cells(budget: Budget, start: int) -> list[Cell]:
    rule, assumed = budget.rule, _assumed(budget)
    scopes = [_scope(budget), *([account_scope(assumed.name)] if assumed else ())]
    kinds = [kind for kind in BILLINGS if not is_exempt(kind, rule.charged_only)]
    return [cell for it in scopes for kind in kinds for cell in it.cells(rule.per, start, kind)]


def _scope(budget: Budget) -> BudgetScope:
    if budget.rule.kind == "label":
        return label_scope(budget.rule.key, budget.subject)
    account = session_account(*budget.session) if budget.session else _keyed(budget)
    return account_scope(account.name) if account else BudgetScope()


def _keyed(budget: Budget) -> Account | None:
    rule = budget.rule
    return Account(key_account(rule.key, rule.per), rule.per) if rule.kind == "key" else None


def _assumed(budget: Budget) -> Account | None:
    rule = budget.rule
    if not rule.assumed:
        return None
    name = assumed_account(rule.kind, rule.key, rule.per, budget.subject)
    return Account(name, rule.per, rule.assumed)


def _warn(use: BudgetUse, warned: Warned) -> None:
    if (topic := (use.account, use.budget.rule.limit)) not in warned:
        if len(warned) >= _MAX_WARNED:
            warned.clear()
        warned.add(topic)
        logger().warning("agent-spend: %s; it only warns", str(use.exceeded()))
