"""Posts to AGENT_SPEND_WEBHOOK when a budget reaches 80% and 100%, once each in a period.

A thread makes the request, so no send waits. A marker in the ledger decides which process posts.
The URL is a secret, so no message may hold it, nor the text of a library's error.
"""

import json
import os
import re
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass
from urllib.parse import urlsplit

from agent_spend._base.guard import in_background, warn_once
from agent_spend._base.labels import unquoted, user_name
from agent_spend._base.values import Recent
from agent_spend._engine import shared_budgets
from agent_spend._engine.shared_budgets import BudgetUse
from agent_spend._engine.writer import LedgerWriter
from agent_spend._ledger.store import Store, StoreError
from agent_spend._model.budgets import Budget, money

SETTING = "AGENT_SPEND_WEBHOOK"

_TIMEOUT_SECONDS = 5
_CLAIM_SECONDS = 30
"""If a process dies while it posts, another may try after this long."""
_RETRY_SECONDS = (0.3, 1, 2, 5, 15, *[60] * 60)
_RETRY_AT_EXIT_SECONDS = 2
_KEEP_SECONDS = 400 * 86_400
"""How long the post of a budget without a period is remembered."""
_STARTS_A_LINK = re.compile(r"[@#~\]]|:(?=\S)|\.(?=[^\W\d])")


@dataclass
class _Alert:
    markers: list[str]
    """Its own marker, and then that of a lower level, which it makes needless."""
    text: str
    keep_seconds: float
    due: float = 0
    attempts: int = 0
    answer: list[str | None] | None = None
    """During an attempt, the thread puts the result of `post` here."""


class Webhook:
    """Holds one process's alerts until they are posted. Only the worker calls it."""

    def __init__(self, writer: LedgerWriter) -> None:
        self._writer = writer
        self._changed: set[Budget] = set()
        self._alerts: dict[str, _Alert] = {}
        self._quiet_until: Recent[str, float] = Recent(10_000)

    @property
    def is_busy(self) -> bool:
        return bool(self._changed or self._alerts)

    def note(self, budgets: Callable[[], Iterable[Budget]]) -> None:
        """Have the next `upkeep` check these budgets."""
        if SETTING in os.environ:
            self._changed.update(budgets())

    def upkeep(self) -> None:
        if budgets := list(self._changed):
            self._changed.clear()
            for use in shared_budgets.read(self._writer.ledger, budgets):
                self._check(use)
        # One at a time, so that they arrive in order.
        for name, alert in list(self._alerts.items()):
            with suppress(StoreError):
                if self._writer.ledger.directly(lambda store: self._advance(store, alert)):  # noqa: B023
                    del self._alerts[name]
                    continue
            break

    def finish(self, deadline: float) -> None:
        """Wait for the posts under way, and for the retries that are due soon."""
        retry_until = time.monotonic() + _RETRY_AT_EXIT_SECONDS
        self.upkeep()
        while self._alerts and time.monotonic() < min(deadline, retry_until + _TIMEOUT_SECONDS):
            first = next(iter(self._alerts.values()))
            if first.answer is None and max(first.due, time.monotonic()) > retry_until:
                break
            time.sleep(0.01)
            self.upkeep()
        self._alerts, self._quiet_until = {}, Recent(10_000)

    def _check(self, use: BudgetUse) -> None:
        rule, now, url = use.budget.rule, time.monotonic(), configured_url()
        levels = [level for level in (100, 80) if use.spent * 100 >= rule.limit * level]
        markers = [f"{url} {use.account} {rule.limit} {level}" for level in levels if url]
        if markers and self._quiet_until.get(markers[0], now) <= now:
            self._quiet_until.put(markers[0], now + _CLAIM_SECONDS)
            left = use.budget.period()[1] - time.time() if rule.per else _KEEP_SECONDS
            self._alerts.setdefault(markers[0], _Alert(markers, _text(use, levels[0]), left + 3600))

    def _advance(self, store: Store, alert: _Alert) -> bool:
        """Start an attempt, or record its result. Return True when nothing is left to do."""
        if alert.answer is None and alert.due <= time.monotonic():
            if not store.is_first(alert.markers[0], _CLAIM_SECONDS):
                return True
            answer = alert.answer = list[str | None]()

            def job() -> None:
                answer.append(post(configured_url(), alert.text))

            if not in_background(job, "agent-spend-webhook"):
                job()
        if not alert.answer:
            return False
        if (problem := alert.answer[0]) is None:
            store.set_markers(alert.markers, alert.keep_seconds)
            return True
        warn_once("webhook", "an alert could not be posted to %s: %s", SETTING, problem)
        store.set_markers(alert.markers[:1], 0)
        alert.answer, alert.due = None, time.monotonic() + _RETRY_SECONDS[alert.attempts]
        alert.attempts += 1
        return alert.attempts == len(_RETRY_SECONDS)


def configured_url() -> str:
    return unquoted(os.environ.get(SETTING, ""))


def url_mistake(url: str) -> str | None:
    """Say why nothing can be posted to a URL, without quoting it. An empty one is no mistake."""
    if url and not url.lower().startswith(("http://", "https://")):
        return "it does not begin with https:// or http://"
    with suppress(ValueError):
        parts = urlsplit(url)
        if not url or (parts.hostname and parts.port != 0 and not re.search(r"\s", url)):
            return None
    return "it is not a URL"


def post(url: str, text: str) -> str | None:
    """Post a message, and return the problem, if any. It follows no redirect."""
    # The other HTTP libraries write the URL to their logs.
    import ssl
    from http.client import HTTPException
    from urllib import request

    import certifi
    from opentelemetry.instrumentation.utils import suppress_instrumentation

    if mistake := url_mistake(url):
        return mistake
    opener = request.OpenerDirector()
    opener.add_handler(request.ProxyHandler())
    opener.add_handler(request.HTTPHandler())
    if url.lower().startswith("https"):
        tls = ssl.create_default_context()
        tls.load_verify_locations(certifi.where())  # Python for macOS comes with no certificates
        opener.add_handler(request.HTTPSHandler(context=tls))
    headers = {"Content-Type": "application/json", "User-Agent": "agent-spend"}
    try:
        message = request.Request(url, json.dumps({"text": text}).encode(), headers)
        with suppress_instrumentation(), opener.open(message, timeout=_TIMEOUT_SECONDS) as reply:
            return None if 200 <= reply.status < 300 else f"the answer was HTTP {reply.status}"
    except (OSError, ValueError, HTTPException) as error:
        return f"there was no answer ({type(getattr(error, 'reason', error)).__name__})"


def sender() -> str:
    """Say who posts, since many laptops may have the same budget and the same webhook."""
    import socket

    return _as_text(f"{user_name()} on {socket.gethostname()}")


def _text(use: BudgetUse, level: int) -> str:
    state = "is used up" if level == 100 else f"has reached {level}%"
    return (
        f"agent-spend: {_as_text(str(use.budget))} {state}: {money(use.spent)} spent ({sender()})"
    )


def _as_text(words: str) -> str:
    """Keep words from becoming a mention or a link, with Slack's escapes and zero-width spaces."""
    from html import escape

    return escape(_STARTS_A_LINK.sub("\\g<0>\u200b", words), quote=False)
