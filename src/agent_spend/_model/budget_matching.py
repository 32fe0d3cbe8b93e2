"""Decides which budgets a send falls under, and warns of those that nearly apply.

Any word can be a label's name, so `tema=1/day` is a valid budget. Only the labels of a send show
that it limits nothing.
"""

import re
from collections.abc import Iterator, Mapping, Sequence
from functools import lru_cache
from typing import NamedTuple

from agent_spend._base.guard import warn_once
from agent_spend._model.budgets import Rule, Share
from agent_spend._model.record import Labels

# Reports and charts group by these too, so they are easily taken for labels.
_NOT_LABELS = ("runtime", "model", "phase", "provider", "agent")
_SECOND_LABEL = re.compile(r"[\s,;]+[\w.-]+=.*", re.DOTALL)


class Miss(NamedTuple):
    rule: Rule
    sends: str
    """The sends that the rule leaves alone."""
    cause: str | None
    """The likely mistake. Without one, the user may mean to leave those sends alone."""

    def __str__(self) -> str:
        cause = f": {self.cause}" if self.cause else ""
        return f"the budget {self.rule.as_setting()!r} does not limit {self.sends}{cause}"


def misses(rules: Sequence[Rule], labels: Mapping[str, str]) -> Iterator[Miss]:
    """Yields each budget on a label that is absent, or on a value that is nearly the one given."""
    named = {(rule.key, rule.value) for rule in rules}
    for rule in rules:
        if rule.kind != "label":
            continue
        given = labels.get(rule.key)
        if given is None:
            sends = f"sends without the label {rule.key!r}"
            yield Miss(rule, sends, _why_absent(rule.key, tuple(labels)))
        elif rule.value and (rule.key, given) not in named and _same_value(rule.value, given):
            cause = "a value must match exactly, and these two nearly do"
            yield Miss(rule, f"sends whose {rule.key!r} is {given!r:.80}", cause)


@lru_cache(maxsize=256)
def _why_absent(key: str, names: tuple[str, ...]) -> str | None:
    for name in (*names, "total", "session"):
        if _alike(key, name, 0.75):  # two letters of four, swapped
            return f"did you mean {name!r}?"
    if key.lower() == "send":
        return "the limit for each send takes no period, like send=2"
    if key.lower() in _NOT_LABELS:
        return f"a send's {key.lower()} is not a label unless you set it as one"
    return None


@lru_cache(maxsize=1024)
def _same_value(wanted: str, given: str) -> bool:
    """Says whether the two seem to be one value, typed in two ways."""
    given = _SECOND_LABEL.sub("", given)  # `--label team=search,env=prod` is one label
    if _plain(wanted) == _plain(given):
        return True
    # Values such as team-a and team-b, or user1 and user2, are meant to differ by a character.
    return wanted.isalpha() and given.isalpha() and _alike(wanted, given, 0.82)


def _alike(one: str, other: str, least: float) -> bool:
    from difflib import SequenceMatcher  # few runs need it, and it would delay the agent's start

    return SequenceMatcher(None, _plain(one), _plain(other)).ratio() >= least


def _plain(text: str) -> str:
    return re.sub(r"[\W_]", "", text).casefold() or text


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
