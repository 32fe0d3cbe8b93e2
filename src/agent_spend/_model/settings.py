"""Reads the settings for budgets and for billing.

AGENT_SPEND_BUDGETS looks like `session=5, team=100/day, team:search=250/day warn-only`.
AGENT_SPEND_BILLING says whether dollars are really charged, if the runtime does not.
"""

import os
import re

from agent_spend._base.guard import warn_once
from agent_spend._base.labels import typed_label, unquoted
from agent_spend._base.values import MAX_USD, NANOS_PER_USD
from agent_spend._model.budgets import Period, Rule
from agent_spend._model.record import UNKNOWN_BILLING, Billing

BUDGETS_SETTING = "AGENT_SPEND_BUDGETS"
BILLING_SETTING = "AGENT_SPEND_BILLING"

# A comma inside a number does not end a rule. That goes for 1,5 too, which must not be read as 1.
_BETWEEN_RULES = re.compile(r"[;\r\n]|(?<!\d),|,(?!\d)|,(?!\d{3}\b)(?=[\w.-]+ *[=:])")
_AMOUNT = r"\$?\s?(?P<amount>[1-9]\d{0,2}(?:,\d{3}){1,3}(?:\.\d+)?|\d{1,12}(?:\.\d*)?|\.\d+)"
_ODD_COMMA = re.compile(r"\$?\s?[\d.]+,\d")
_USE_A_POINT = "write cents with a point, like 0.50; a comma is only for thousands, like 1,000"
_SWITCHES = ("warn-only", "fail-closed", "charged-only", "stop")
_LIMIT = re.compile(rf"{_AMOUNT}(?: ?usd)?(?:(?: ?/ ?| per )(?P<period>\w*))?(?: |$)")
_ASSUMED = re.compile(rf"unmetered={_AMOUNT}")
_PERIODS: dict[str, Period] = {
    **dict.fromkeys(("hour", "hr", "h"), "hour"),
    **dict.fromkeys(("day", "d"), "day"),
    **dict.fromkeys(("month", "mo"), "month"),
}

_BILLINGS: dict[str, Billing | None] = {
    "api": "api",
    "subscription": "subscription",
    UNKNOWN_BILLING: None,
    "": None,
}


def read_budgets(setting: str) -> tuple[tuple[Rule, ...], list[str]]:
    """Return the rules that can be read, and what is wrong with each entry that cannot."""
    rules, mistakes = [], []
    for written in filter(None, map(unquoted, _BETWEEN_RULES.split(unquoted(setting)))):
        try:
            rules.append(_rule(written))
        except ValueError as error:
            mistakes.append(f"in {written[:80]!r}, {error}")
    return tuple(rules), mistakes


def parse_budgets(setting: str) -> tuple[Rule, ...]:
    """Return all of the setting's rules, or raise a `ValueError` that quotes the bad ones."""
    rules, mistakes = read_budgets(setting)
    if mistakes:
        raise ValueError("; ".join(mistakes))
    return rules


def configured_rules() -> tuple[Rule, ...]:
    """Return the environment's budgets. One that cannot be read is left out, with a warning."""
    rules, mistakes = read_budgets(os.environ.get(BUDGETS_SETTING, ""))
    for mistake in mistakes:
        message = "an entry of %s is ignored, and limits nothing: %s"
        warn_once(("budget setting", mistake), message, BUDGETS_SETTING, mistake)
    return rules


def _rule(written: str) -> Rule:
    target, equals, terms = written.partition("=")
    name, colon, value = map(unquoted, unquoted(target).partition(":"))
    if not equals and name.lower().replace("_", "-") in _SWITCHES:
        raise ValueError(f"an option follows its budget with no comma, like session=5 {name}")
    if not equals or not name or (colon and not value):
        raise ValueError("write a budget like session=5, team=100/day or team:search=250/day")
    terms = " ".join(unquoted(terms).lower().split()).replace(" =", "=").replace("= ", "=")
    found = _LIMIT.match(terms)
    if not found:
        raise ValueError(_no_amount(name, terms))
    rule = _target(name, value, _nanos(found), _period(found["period"]))
    for option in terms[found.end() :].split():
        rule = _with_option(rule, option)
    if rule.stop and rule.warn_only:
        stopping = (
            "a limit on each send always stops it" if rule.kind == "send" else "stop ends sends"
        )
        raise ValueError(f"{stopping}, so it cannot go with warn-only")
    return rule


def _no_amount(name: str, terms: str) -> str:
    if "=" in terms.partition(" ")[0]:
        return f"name one value of a label with a colon, like {name}:search=250/day"
    if _ODD_COMMA.match(terms):
        return _USE_A_POINT
    return "the limit must be dollars, like 5 or 0.50 (a shell drops a $ outside single quotes)"


def _period(word: str | None) -> Period | None:
    if word is not None and word not in _PERIODS:
        raise ValueError(f"the period must be hour, day or month, not {word!r:.40}")
    return _PERIODS[word] if word else None


def _target(name: str, value: str, limit: int, per: Period | None) -> Rule:
    if name.lower() in ("session", "total") and value:
        raise ValueError(f"{name} takes no value")
    if name.lower() == "session":
        if per:
            raise ValueError("a session's limit is for its whole life and takes no period")
        return Rule("session", "session", limit)
    if name.lower() == "send" and not per and not value:  # with a period, it is a label's name
        return Rule("send", "send", limit, stop=True)
    if not per:
        raise ValueError("add a period: /hour, /day or /month")
    if name.lower() == "total":
        return Rule("total", "total", limit, per)
    name, value = typed_label(name, value)
    return Rule("label", name, limit, per, value or None)


def _with_option(rule: Rule, option: str) -> Rule:
    if option.replace("_", "-") in _SWITCHES:
        return rule._replace(**{option.replace("-", "_"): True})  # type: ignore[arg-type]
    if found := _ASSUMED.fullmatch(option):
        if _nanos(found) > MAX_USD * NANOS_PER_USD:
            raise ValueError(f"an unmetered send can count for ${MAX_USD:,} at most")
        return rule._replace(assumed=_nanos(found))
    if _ODD_COMMA.match(option.removeprefix("unmetered=")):
        raise ValueError(_USE_A_POINT)
    raise ValueError(
        f"{option!r:.40} is not {', '.join(_SWITCHES)} or unmetered=DOLLARS;"
        " put a comma between budgets"
    )


def _nanos(found: re.Match[str]) -> int:
    return round(float(found["amount"].replace(",", "")) * NANOS_PER_USD)


def read_billing(setting: str) -> Billing | None:
    """Read the setting, or raise `ValueError`."""
    if (word := unquoted(setting).lower()) not in _BILLINGS:
        raise ValueError(f"{BILLING_SETTING} must be api or subscription, not {setting!r:.40}")
    return _BILLINGS[word]


def configured_billing() -> Billing | None:
    try:
        return read_billing(os.environ.get(BILLING_SETTING, ""))
    except ValueError as error:
        warn_once("billing", "%s; it is ignored", str(error))
        return None
