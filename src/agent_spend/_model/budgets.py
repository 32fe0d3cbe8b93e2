"""Describes what a shared budget limits, and for which period."""

import time
from datetime import UTC, datetime
from typing import Literal, NamedTuple

from agent_spend._base.values import dollars

Period = Literal["hour", "day", "month"]

_CALENDAR = {"hour": "%Y-%m-%dT%H", "day": "%Y-%m-%d", "month": "%Y-%m", None: "ever"}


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
        """Returns what it limits and to how much, as AGENT_SPEND_BUDGETS would have it."""
        value = f":{self.value}" if self.value else ""
        period = f"/{self.per}" if self.per else ""
        option = " charged-only" if self.charged_only else ""
        return f"{self.key}{value}={money(self.limit)}{period}{option}"


class Share(NamedTuple):
    """A rule, narrowed to the session or the label value of one send."""

    rule: Rule
    subject: str = ""
    session: tuple[str, str] | None = None
    """The runtime and the id, for a limit on a session."""

    def period(self) -> tuple[int, int]:
        """Returns when the rule's current period began, and when it ends, in Unix seconds."""
        now = time.time()
        if self.rule.per != "month":
            length = 3600 if self.rule.per == "hour" else 86_400
            start = int(now // length) * length
            return start, start + length
        year, month, *_ = time.gmtime(now)
        return month_start(year, month), month_start(year + month // 12, month % 12 + 1)

    def account(self) -> str:
        """Returns a name for this budget in its current period, in UTC."""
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


def key_account(key: str, per: Period | None) -> str:
    """Names the ledger's account for the budgets that share a key and a period."""
    return f"key:{per}:{key}"


def assumed_account(kind: str, key: str, per: Period | None, subject: str) -> str:
    """Names the ledger's account for what a budget assumes that unmetered sends have cost."""
    return f"assumed:{per}:{kind}:{key}={subject}"


def money(nanos: float) -> str:
    """Formats dollars and cents, with more places only where the amount has them."""
    whole, _, fraction = f"{dollars(round(nanos)):.6f}".partition(".")
    return f"${whole}.{fraction.rstrip('0'):0<2}"


def month_start(year: int, month: int) -> int:
    """Returns when a month begins in UTC, in Unix seconds."""
    return int(datetime(year, month, 1, tzinfo=UTC).timestamp())
