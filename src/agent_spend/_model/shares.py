"""Decides which budgets a send falls under, and warns of those that nearly apply."""

from collections.abc import Iterator, Sequence

from agent_spend._base.guard import warn_once
from agent_spend._model.budget_misses import misses
from agent_spend._model.budgets import Rule, Share
from agent_spend._model.record import Labels


def shares(
    rules: Sequence[Rule], runtime: str, session_id: str | None, labels: Labels
) -> Iterator[Share]:
    """Yields the budgets that a send falls under. A rule for one value replaces that for each.

    A limit on each send is not among them, because it needs no ledger.
    """
    values = dict(labels)
    for miss in misses(rules, values):
        warn_once(("budget miss", miss.rule, miss.cause), "%s", str(miss))
    particular = {(r.key, r.per) for r in rules if r.value and r.value == values.get(r.key)}
    for rule in rules:
        if rule.kind == "session":
            if session_id:
                yield Share(rule, f"{runtime}/{session_id}", (runtime, session_id))
        elif rule.kind in ("key", "total"):
            yield Share(rule)
        elif rule.kind == "label" and rule.key in values:
            general = rule.value is None and (rule.key, rule.per) not in particular
            if general or rule.value == values[rule.key]:
                yield Share(rule, values[rule.key])
