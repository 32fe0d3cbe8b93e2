"""Describes budgets: what each limits, which ones a send falls under, and the error they raise."""

import re
import time
from collections.abc import Iterator, Mapping, Sequence
from datetime import UTC, datetime
from functools import lru_cache
from typing import Literal, NamedTuple

from agent_spend._base.guard import warn_once
from agent_spend._base.values import dollars
from agent_spend._model.record import Billing, Labels

Limit = Literal["sends", "cost", "seconds"]
Period = Literal["hour", "day", "month"]

_CALENDAR = {"hour": "%Y-%m-%dT%H", "day": "%Y-%m-%d", "month": "%Y-%m", None: "ever"}
# Reports and charts group by these too, so they are easily taken for labels.
_NOT_LABELS = ("runtime", "model", "phase", "provider", "agent")
_SECOND_LABEL = re.compile(r"[\s,;]+[\w.-]+=.*", re.DOTALL)


class BudgetExceeded(Exception):
    """A budget refused a send or a request, or stopped a send that was running."""

    def __init__(
        self,
        message: str,
        limit: Limit = "cost",
        *,
        budget: str | None = None,
        spent_usd: float | None = None,
        limit_usd: float | None = None,
        resets_at: datetime | None = None,
    ) -> None:
        super().__init__(message)
        self.limit = limit
        """What ran out."""
        self.budget = budget
        """The budget as text, such as `tenant=$5.00/day` or `max_sends=3`."""
        self.spent_usd = spent_usd
        """None if the limit is not one of cost, or the ledger could not be read."""
        self.limit_usd = limit_usd
        """None if the limit is not one of cost."""
        self.resets_at = resets_at
        """When the budget's period ends, in UTC. None if it has no period."""


class Rule(NamedTuple):
    """A limit, as the user gave it. Money is in nanodollars."""

    kind: Literal["key", "total", "session", "label", "send"]
    key: str
    """The user's key, the label's name, or else the kind."""
    limit: int
    per: Period | None = None
    value: str | None = None
    """The one value of the label that this is for; None for each of them."""
    warn_only: bool = False
    fail_closed: bool = False
    assumed: int = 0
    """The least that an unmetered send counts for."""
    stop: bool = False
    """Also end the sends under way when the limit is reached."""
    charged_only: bool = False
    """It ignores sends on a subscription."""

    def as_setting(self) -> str:
        """Return what it limits and to how much, as AGENT_SPEND_BUDGETS would have it."""
        value = f":{self.value}" if self.value else ""
        period = f"/{self.per}" if self.per else ""
        option = " charged-only" if self.charged_only else ""
        return f"{self.key}{value}={money(self.limit)}{period}{option}"


class Budget(NamedTuple):
    """A rule, narrowed to the session or the label value of one send."""

    rule: Rule
    subject: str = ""
    session: tuple[str, str] | None = None
    """The runtime and the id, for a limit on a session."""

    def period(self) -> tuple[int, int]:
        """Return when the rule's current period began, and when it ends, in Unix seconds."""
        now = time.time()
        if self.rule.per != "month":
            length = 3600 if self.rule.per == "hour" else 86_400
            start = int(now // length) * length
            return start, start + length
        year, month, *_ = time.gmtime(now)
        return month_start(year, month), month_start(year + month // 12, month % 12 + 1)

    def account(self) -> str:
        """Return a name for this budget in its current period, in UTC."""
        period = time.strftime(_CALENDAR[self.rule.per], time.gmtime(time.time()))
        charged = "charged-" if self.rule.charged_only else ""
        return f"{period}:{charged}{self.rule.kind}:{self.rule.key}={self.subject}"

    def __str__(self) -> str:
        rule = self.rule
        whose = {
            "key": repr(rule.key),
            "total": "all sends",
            "session": f"the session {self.subject!r}",
            "label": f"{rule.key}={self.subject!r}",
            "send": "one send",
        }
        period = f" per {rule.per}" if rule.per else ""
        charged = " in charges" if rule.charged_only else ""
        return f"the budget of {money(rule.limit)}{charged}{period} for {whose[rule.kind]}"


def is_exempt(billing: Billing | None, charged_only: bool) -> bool:
    """Return whether a budget ignores a send. Dollars of an unknown kind may be charged."""
    return charged_only and billing == "subscription"


def key_account(key: str, per: Period | None) -> str:
    """Name the ledger's account for the budgets that share a key and a period."""
    return f"key:{per}:{key}"


def assumed_account(kind: str, key: str, per: Period | None, subject: str) -> str:
    """Name the ledger's account for what a budget assumes that unmetered sends have cost."""
    return f"assumed:{per}:{kind}:{key}={subject}"


def money(nanos: float) -> str:
    """Format dollars and cents, with more places only where the amount has them."""
    whole, _, fraction = f"{dollars(round(nanos)):.6f}".partition(".")
    return f"${whole}.{fraction.rstrip('0'):0<2}"


def month_start(year: int, month: int) -> int:
    """Return when a month begins in UTC, in Unix seconds."""
    return int(datetime(year, month, 1, tzinfo=UTC).timestamp())


class Mismatch(NamedTuple):
    rule: Rule
    sends: str
    """The sends that the rule leaves alone."""
    cause: str | None
    """The likely mistake. Without one, the user may mean to leave those sends alone."""

    def __str__(self) -> str:
        cause = f": {self.cause}" if self.cause else ""
        return f"the budget {self.rule.as_setting()!r} does not limit {self.sends}{cause}"


def mismatches(rules: Sequence[Rule], labels: Mapping[str, str]) -> Iterator[Mismatch]:
    """Yield each budget on a label that is absent, or on a value that is nearly the one given.

    Any word can be a label's name, so `tema=1/day` is a valid budget. Only the labels of a send
    show that it limits nothing.
    """
    named = {(rule.key, rule.value) for rule in rules}
    for rule in rules:
        if rule.kind != "label":
            continue
        given = labels.get(rule.key)
        if given is None:
            sends = f"sends without the label {rule.key!r}"
            yield Mismatch(rule, sends, _why_absent(rule.key, tuple(labels)))
        elif rule.value and (rule.key, given) not in named and _same_value(rule.value, given):
            cause = "a value must match exactly, and these two nearly do"
            yield Mismatch(rule, f"sends whose {rule.key!r} is {given!r:.80}", cause)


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
    """Say whether the two seem to be one value, typed in two ways."""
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


def budgets_for(
    rules: Sequence[Rule], runtime: str, session_id: str | None, labels: Labels
) -> Iterator[Budget]:
    """Yield the budgets that a send falls under. A rule for one value replaces that for each.

    A limit on each send is not among them, because it needs no ledger.
    """
    values = dict(labels)
    for miss in mismatches(rules, values):
        warn_once(("budget miss", miss.rule, miss.cause), "%s", str(miss))
    particular = {(r.key, r.per) for r in rules if r.value and r.value == values.get(r.key)}
    for rule in rules:
        if rule.kind == "session":
            if session_id:
                yield Budget(rule, f"{runtime}/{session_id}", (runtime, session_id))
        elif rule.kind in ("key", "total"):
            yield Budget(rule)
        elif rule.kind == "label" and rule.key in values:
            general = rule.value is None and (rule.key, rule.per) not in particular
            if general or rule.value == values[rule.key]:
                yield Budget(rule, values[rule.key])
