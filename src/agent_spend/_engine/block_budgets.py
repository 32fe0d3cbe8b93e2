"""Keeps a budget for one block of one process, which needs no ledger."""

import time
from typing import NamedTuple

from agent_spend._base.guard import logger
from agent_spend._base.values import dollars
from agent_spend._model.billing import is_exempt
from agent_spend._model.budgets import money
from agent_spend._model.record import Billing, Record
from agent_spend._model.refusal import BudgetExceeded

_logger = logger()
"""Made now, so that no thread of a program imports `logging` during a fork."""


class BlockLimits(NamedTuple):
    sends: float
    cost: float
    seconds: float
    warn_only: bool
    assumed: int
    stop: bool
    charged_only: bool = False


class BlockBudget:
    """Counts a block's sends against its limits. Only the worker changes it."""

    def __init__(self, limits: BlockLimits) -> None:
        self.limits = limits
        self.sends = 0
        self.cost = 0
        """Of its sends that have ended, and of the open ones so far."""
        self._started = time.monotonic()
        self._warned = False

    def held(self, so_far: Record) -> int:
        """Returns what an open send counts for."""
        return 0 if is_exempt(so_far.billing, self.limits.charged_only) else so_far.cost or 0

    def add(self, record: Record) -> None:
        if not is_exempt(record.billing, self.limits.charged_only):
            self.cost += max(record.cost or 0, self.limits.assumed if record.reason else 0)

    def used_up(self, billing: Billing | None) -> BudgetExceeded | None:
        """Returns the error to raise if the limit of cost or of time has been reached."""
        limits = self.limits
        if self.cost >= limits.cost and not is_exempt(billing, limits.charged_only):
            return BudgetExceeded(
                f"the budget of {money(limits.cost)} is used up: {money(self.cost)} spent",
                budget=f"max_cost_usd={money(limits.cost)}",
                spent_usd=dollars(self.cost),
                limit_usd=dollars(round(limits.cost)),
            )
        if time.monotonic() - self._started >= limits.seconds:
            message = f"the budget of {limits.seconds:g} s is used up"
            return BudgetExceeded(message, "seconds", budget=f"max_seconds={limits.seconds:g}")
        return None

    def refusal(self, billing: Billing | None) -> BudgetExceeded | None:
        """Returns why another send must not start. A budget that only warns does so here."""
        if found := self.used_up(billing):
            refusal = found
        elif self.sends >= self.limits.sends:
            message = f"the budget of {self.limits.sends:.0f} sends is used up"
            refusal = BudgetExceeded(message, "sends", budget=f"max_sends={self.limits.sends:.0f}")
        else:
            return None
        if not self.limits.warn_only:
            return refusal
        if not self._warned:
            self._warned = True
            _logger.warning("agent-spend: %s; it only warns", str(refusal))
        return None
