"""`budget`: refuses the next send once a limit is reached."""

import math
import os
import threading
import time
from typing import Literal

from opentelemetry.context import get_current

from agent_spend._accounting.record import Record
from agent_spend._calls import Activity
from agent_spend._scopes.block import Block
from agent_spend._scopes.scope import Scope, scope_of, with_scope
from agent_spend._wire import NANOS_PER_USD, dollars

Limit = Literal["sends", "cost", "seconds"]

_lock = threading.RLock()


class BudgetExceeded(Exception):
    """A budget refused a send, which never reached the runtime. `limit` says what ran out."""

    def __init__(self, message: str, limit: Limit = "cost") -> None:
        super().__init__(message)
        self.limit = limit


class Budget(Activity):
    """One entry into a `budget` block."""

    def __init__(self, max_sends: float, max_cost: float, max_seconds: float) -> None:
        self._max_sends, self._max_cost, self._max_seconds = max_sends, max_cost, max_seconds
        self._sends = self._cost = 0
        self._started = time.monotonic()
        context = get_current()
        scope = scope_of(context)
        super().__init__(with_scope(context, scope._replace(budgets=(*scope.budgets, self))))

    def _check(self) -> None:
        if self._cost >= self._max_cost:
            limit, spent = self._max_cost / NANOS_PER_USD, dollars(self._cost)
            raise BudgetExceeded(f"the budget of ${limit:g} is used up: ${spent:g} spent", "cost")
        if time.monotonic() - self._started >= self._max_seconds:
            raise BudgetExceeded(f"the budget of {self._max_seconds:g} s is used up", "seconds")
        if self._sends >= self._max_sends:
            raise BudgetExceeded(f"the budget of {self._max_sends:g} sends is used up", "sends")


class budget(Block[Budget]):
    """Limits the sends inside. Once a limit is reached, the next send raises `BudgetExceeded`.

    A send that is under way is never stopped. Nested budgets all apply.
    """

    def __init__(
        self,
        *,
        max_sends: int | None = None,
        max_cost_usd: float | None = None,
        max_seconds: float | None = None,
    ) -> None:
        super().__init__()
        if max_sends is None and max_cost_usd is None and max_seconds is None:
            raise ValueError("a budget needs max_sends, max_cost_usd or max_seconds")
        if isinstance(max_sends, float):
            raise TypeError(f"max_sends must be a whole number, not {max_sends!r}")
        self._max_sends = _limit("max_sends", max_sends)
        self._max_cost = round(_limit("max_cost_usd", max_cost_usd) * NANOS_PER_USD, 0)
        self._max_seconds = _limit("max_seconds", max_seconds)

    def _start(self) -> Budget:
        return Budget(self._max_sends, self._max_cost, self._max_seconds)


def _limit(name: str, value: object) -> float:
    if value is None:
        return math.inf
    if isinstance(value, bool) or not hasattr(value, "__float__"):
        raise TypeError(f"{name} must be a number, not {value!r}")
    if not float(value) >= 0:
        raise ValueError(f"{name} must be zero or more, not {value!r}")
    return float(value)


def admit(scope: Scope, runtime: str, session_id: str | None, *, refusable: bool) -> None:
    """Count a new send against every budget, or raise `BudgetExceeded` and count it in none."""
    if scope.budgets:
        with _lock:
            if refusable:
                for entered in scope.budgets:
                    entered._check()
            for entered in scope.budgets:
                entered._sends += 1


def charge(scope: Scope, record: Record) -> None:
    if scope.budgets and record.cost:
        with _lock:
            for entered in scope.budgets:
                entered._cost += record.cost


def _after_fork() -> None:
    global _lock
    _lock = threading.RLock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
