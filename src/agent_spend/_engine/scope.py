"""Keeps the labels, phases and budgets that apply, in the OpenTelemetry context."""

import os
import re
from collections.abc import Callable, Mapping
from functools import cache
from typing import NamedTuple, Protocol

from opentelemetry.baggage import get_baggage
from opentelemetry.context import Context, create_key, set_value

from agent_spend._base.forks import between_forks
from agent_spend._base.guard import warn_once
from agent_spend._base.labels import check_label, parse_labels
from agent_spend._engine.block_budgets import BlockBudget
from agent_spend._engine.groups import NestedSums, PhaseSums
from agent_spend._engine.preflight import configured_rules
from agent_spend._model.budgets import Rule
from agent_spend._model.record import Labels, Origin
from agent_spend._model.refusal import BudgetExceeded

_KEY = create_key("agent_spend.scope")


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
