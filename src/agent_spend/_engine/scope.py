"""Keeps what applies to the sends in a block: its labels, phases and budgets, and their sums.

A `Scope` lives in the OpenTelemetry context, so it outlives its block in contexts that were copied
there. Only the worker changes the sums.
"""

import os
import re
import time
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import cache
from typing import NamedTuple, Protocol

from opentelemetry.baggage import get_baggage
from opentelemetry.context import Context, attach, create_key, set_value

from agent_spend._base.finalisers import in_collection, restore
from agent_spend._base.forks import between_forks
from agent_spend._base.guard import logger, warn_once
from agent_spend._base.labels import check_label, parse_labels
from agent_spend._base.values import dollars
from agent_spend._model.budgets import BudgetExceeded, Rule, is_exempt, money
from agent_spend._model.record import Billing, Labels, Origin, Record, Tokens
from agent_spend._model.settings import configured_rules

_logger = logger()
"""Made now, so that no thread of a program imports `logging` during a fork."""
_KEY = create_key("agent_spend.scope")


class NestedSums:
    """Adds up the cost of the sends inside an adapter's send, at any depth."""

    def __init__(self, *, certain: bool) -> None:
        self.certain = certain
        """The adapter has said that its reports include them."""
        self.closed = False
        self.open: set[str] = set()
        """The ids of those that are still open."""
        self.costs: Counter[tuple[str, str | None]] = Counter()
        """Of those that have ended, by runtime and session."""

    def close(self, record: Record) -> None:
        """Take the record of the adapter's own send, and warn if its cost is in doubt."""
        self.closed = True
        if record.reason == "nested":
            warn_once(
                ("nested", record.runtime),
                "a send of %r has other sends inside it, whose cost was taken off its own; pass"
                " includes_nested=True or False to say whether its reports include them",
                record.runtime,
            )


class PhaseSums:
    """Adds up a phase's sends, also those of the phases inside it."""

    def __init__(self, name: str, labels: Labels, depth: int) -> None:
        self.name, self.labels, self.depth = name, labels, depth
        self.open: set[str] = set()
        self.sends = self.metered = self.own_cost = 0
        self.cost: int | None = None
        self.tokens = Tokens()
        self.last_send_died = False
        self.outcome: str | None = None
        self.count_late: Callable[[int], None] | None = None
        """Set once it has ended: takes the cost of a send that outlived it."""

    @property
    def known_cost(self) -> int | None:
        """The cost, or None if there were sends and no cost is known."""
        return self.cost if self.sends else self.cost or 0

    def add(self, record: Record, *, innermost: bool) -> None:
        if not record.unprompted:
            self.metered += record.reason is None
            self.last_send_died = record.outcome == "died"
        if record.tokens is not None:
            self.tokens = self.tokens.plus(record.tokens)
        if record.cost is not None:
            self.cost = (self.cost or 0) + record.cost
            if innermost and self.count_late is None:
                self.own_cost += record.cost
            elif innermost and self.count_late is not None:
                self.count_late(record.cost)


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
        """Return what an open send counts for."""
        return 0 if is_exempt(so_far.billing, self.limits.charged_only) else so_far.cost or 0

    def add(self, record: Record) -> None:
        if not is_exempt(record.billing, self.limits.charged_only):
            self.cost += max(record.cost or 0, self.limits.assumed if record.reason else 0)

    def used_up(self, billing: Billing | None) -> BudgetExceeded | None:
        """Return the error to raise if the limit of cost or of time has been reached."""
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
        """Return why another send must not start. A budget that only warns does so here."""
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


class _Ending(Protocol):
    ended: bool


class Scope(NamedTuple):
    """Holds what applies to the sends that start in one context."""

    labels: Labels = ()
    phases: tuple[PhaseSums, ...] = ()
    """Outermost first, as are the next two."""
    block_budgets: tuple[BlockBudget, ...] = ()
    nested_sums: tuple[NestedSums, ...] = ()
    rules: tuple[Rule, ...] = ()
    """The budgets that are shared through the ledger, and those on each send."""
    interrupt: Callable[[BudgetExceeded, int], bool] | None = None
    """Stops the CLI process that makes these sends. The worker calls it, with the attempt.
    False if there is no process to stop."""
    pid: Callable[[], int | None] | None = None
    """Gives that process's id, while it runs."""
    origin: Origin = "hook"
    adapters: tuple[_Ending, ...] = ()
    """The sends of the user's own `send` blocks and wrapped calls around this context."""
    baggage_keys: tuple[str, ...] = ()
    """The baggage that becomes labels. Callers write it, so the program's own labels win."""

    def with_labels(self, labels: Mapping[str, str]) -> "Scope":
        keys = tuple(key for key in self.baggage_keys if key not in labels)
        return self._replace(labels=_merged(self.labels, labels), baggage_keys=keys)

    @property
    def is_inside_adapter(self) -> bool:
        return any(not send.ended for send in self.adapters)

    @property
    def has_budgets(self) -> bool:
        return bool(self.rules or self.block_budgets)

    @property
    def stops(self) -> bool:
        return any(r.stop for r in self.rules) or any(a.limits.stop for a in self.block_budgets)


def scope_of(context: Context) -> Scope:
    """Return a context's scope, with the labels that its baggage gives."""
    found = context.get(_KEY)
    scope = found if isinstance(found, Scope) else root_scope()
    if not scope.baggage_keys:
        return scope
    values = {key: get_baggage(key, context) for key in scope.baggage_keys}
    labels = {key: check_label(key, str(it)) for key, it in values.items() if it not in (None, "")}
    return scope._replace(labels=_merged(scope.labels, labels))


def with_scope(context: Context, scope: Scope) -> Context:
    return set_value(_KEY, scope, context)


@contextmanager
def attached(context: Context) -> Iterator[None]:
    """Make a context current in the block, unless the garbage collector is running the block."""
    token = None if in_collection() else attach(context)
    try:
        yield
    finally:
        if token is not None:
            restore(token)


@cache
@between_forks()
def root_scope() -> Scope:
    """Return the scope outside every block, which comes from the settings."""
    labels = parse_labels(os.environ.get("AGENT_SPEND_LABELS", ""))
    return Scope(rules=configured_rules(), baggage_keys=_baggage_keys()).with_labels(labels)


def _baggage_keys() -> tuple[str, ...]:
    keys = []
    for key in re.findall(r"""[^\s,;"']+""", os.environ.get("AGENT_SPEND_BAGGAGE", "")):
        try:
            check_label(key, "")
            keys.append(key)
        except ValueError as error:
            warn_once(("baggage", key), "a key of AGENT_SPEND_BAGGAGE is ignored: %s", error)
    return tuple(keys)


def _merged(labels: Labels, more: Mapping[str, str]) -> Labels:
    return tuple(sorted({**dict(labels), **more}.items()))
