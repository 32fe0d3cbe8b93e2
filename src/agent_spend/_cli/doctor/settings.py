"""Checks the prices, our own settings, the budgets' hooks and the webhook."""

import os
from collections.abc import Iterator
from datetime import date
from difflib import get_close_matches
from importlib.metadata import version
from pathlib import Path

from agent_spend._base.labels import read_labels, unquoted
from agent_spend._cli import settings_file
from agent_spend._cli.agent_hooks import enforcement
from agent_spend._cli.doctor import Finding, ok, problem, warning
from agent_spend._cli.printing import counted
from agent_spend._engine import webhook
from agent_spend._export import settings
from agent_spend._ledger import retention
from agent_spend._model.budgets import mismatches
from agent_spend._model.settings import BILLING_SETTING, BUDGETS_SETTING, read_billing, read_budgets
from agent_spend._pricing import price_file

_STALE_DAYS = 60
_SET_A_BUDGET = "Set AGENT_SPEND_BUDGETS, unless your program sets its budgets in code."
_NAMES = (
    "LEDGER", "PRICES", "PRICE_UPDATES", "LABELS", "BUDGETS", "SIGTERM", "DETAIL", "BACKEND",
    "BILLING", "BAGGAGE", "DISABLE", "WEBHOOK", "SETTINGS", "STREAM_USAGE", "RETENTION_DAYS",
    "LABELS_OFF_METRICS",
)  # fmt: skip


def check() -> Iterator[Finding]:
    found, mistakes = settings_file.read()
    yield from (problem("settings", it, "Write a NAME=value line for each.") for it in mistakes)
    if found:
        yield ok("settings", f"{settings_file.path()} sets {', '.join(found)}")
    yield price_list(date.today())
    yield from _price_file()
    yield from _labels_and_budgets()
    yield from _other_settings()
    yield from _misspelt_variables()


def hooks() -> Iterator[Finding]:
    for it in enforcement(read_budgets(os.environ.get(BUDGETS_SETTING, ""))[0]):
        yield Finding("absent" if it.why_not else "ok", "hooks", f"{it.runtime}: {it.effect}")


def webhook_url() -> Iterator[Finding]:
    if mistake := webhook.url_mistake(url := webhook.configured_url()):
        yield problem("webhook", f"{webhook.SETTING}: {mistake}", "Set it to the webhook's URL.")
    elif url:
        yield ok("webhook", "it is set; `agent-spend doctor --test-webhook` posts to it")
        if not os.environ.get(BUDGETS_SETTING):
            yield warning("webhook", "no budget is set, so no alert is due", _SET_A_BUDGET)


def test_webhook() -> Iterator[Finding]:
    url, text = webhook.configured_url(), f"agent-spend: this is a test ({webhook.sender()})"
    if not url:
        yield problem("webhook", f"{webhook.SETTING} is not set", "Set it to the webhook's URL.")
    elif failure := webhook.post(url, text):
        yield problem("webhook", f"{webhook.SETTING}: {failure}", "Check the URL and any proxy.")
    else:
        yield ok("webhook", "it accepted a test message")


def price_list(today: date) -> Finding:
    changed = _last_price_change()
    age = (today - changed).days
    text = (
        f"genai-prices {version('genai-prices')}: the last price change that it knows was on"
        f" {changed}, {counted(age, 'day')} ago"
    )
    if age > _STALE_DAYS:
        remedy = "Newer models may be unpriced. Upgrade it: pip install -U genai-prices"
        return warning("prices", text, remedy)
    return ok("prices", text)


def _last_price_change() -> date:
    """Return the date of the latest change, leaving out those that were only announced."""
    from genai_prices import data
    from genai_prices.types import StartDateConstraint

    installed = date.fromtimestamp(Path(data.__file__).stat().st_mtime)
    starts = [
        price.constraint.start_date
        for provider in data.providers
        for model in provider.models
        if isinstance(model.prices, list)
        for price in model.prices
        if isinstance(price.constraint, StartDateConstraint)
    ]
    # Reproducible builds date every file 1970, which says nothing.
    latest = installed if installed > min(starts) else date.today()
    return max(start for start in starts if start <= latest)


def _price_file() -> Iterator[Finding]:
    if setting := os.environ.get("AGENT_SPEND_PRICES"):
        found = price_file.load(Path(setting).expanduser())
        for mistake in found.mistakes:
            remedy = "Fix the file or AGENT_SPEND_PRICES. Until then, those prices are guesses."
            yield problem("prices", mistake, remedy)
        if not found.mistakes:
            yield ok("prices", f"{setting} prices {counted(len(found.models), 'model')}")


def _labels_and_budgets() -> Iterator[Finding]:
    labels, mistakes = read_labels(os.environ.get("AGENT_SPEND_LABELS", ""))
    for mistake in mistakes:
        remedy = "Write it like team=search,env=prod. Until then, sends go without this entry."
        yield problem("labels", f"AGENT_SPEND_LABELS: {mistake}", remedy)
    if labels:
        yield ok("labels", ", ".join(map("=".join, labels.items())))
    rules, mistakes = read_budgets(os.environ.get(BUDGETS_SETTING, ""))
    for mistake in mistakes:
        remedy = (
            "Write it like 'session=5, team=100/day'. Until then, a program goes without this"
            " entry, and `agent-spend run` starts nothing."
        )
        yield problem("budgets", f"AGENT_SPEND_BUDGETS: {mistake}", remedy)
    if rules:
        # Show them as they were parsed, so that the user can notice a misread amount.
        spelled = ", ".join(rule.as_setting() for rule in rules)
        yield ok("budgets", f"{counted(len(rules), 'budget')}: {spelled}")
    for miss in mismatches(rules, labels):
        remedy = (
            "Make the budget and AGENT_SPEND_LABELS agree. If the label is set in code or with"
            " --label, add it to AGENT_SPEND_LABELS for this check."
        )
        yield (problem if miss.cause else warning)("budgets", str(miss), remedy)


def _other_settings() -> Iterator[Finding]:
    for setting, read in (BILLING_SETTING, read_billing), (retention.SETTING, retention.read):
        try:
            if read(typed := os.environ.get(setting, "")):
                yield ok("settings", f"{setting} is {unquoted(typed)}")
        except ValueError as error:
            yield problem("settings", str(error), "Correct it. Until then, it is ignored.")
    if names := settings.labels_off_metrics():
        yield ok("labels", f"kept off the metrics: {', '.join(sorted(names))}")
    for variable in settings.CHOICES:
        known, mistake = settings.read(variable, os.environ.get(variable, ""))
        if mistake:
            # With a misspelt backend, that backend's cost views stay empty or wrong.
            level = problem if variable == settings.BACKEND else warning
            yield level("spans", mistake, "Correct it. Until then, that word is left out.")
        elif known:
            yield ok("spans", f"{variable}={','.join(known)}")


def _misspelt_variables() -> Iterator[Finding]:
    for variable in sorted(os.environ):
        prefix, _, name = variable.partition("AGENT_SPEND_")
        meant = get_close_matches(name, _NAMES, n=1, cutoff=0.7)
        if not prefix and meant and name not in _NAMES:
            text = f"{variable} is not a setting, so it has no effect"
            yield warning("settings", text, f"Rename it to AGENT_SPEND_{meant[0]}.")
