"""Finds the requests of a session: in its journal, or else in the store or in its running totals.

The store is `session-store.db`, which all sessions share. It has each request of CLI 1.0.80, and
those that the journal was still buffering at a SIGKILL.
"""

import sqlite3
from collections import Counter, deque
from collections.abc import Container, Iterator, Mapping
from contextlib import suppress
from itertools import accumulate, pairwise
from pathlib import Path
from typing import TypeVar

from agent_spend._runtimes.copilot.messages import (
    TOKEN_FIELDS,
    Event,
    Request,
    RequestIds,
    credits_of,
    request_in,
    side_question_in,
    tokens_of,
)
from agent_spend.plugin import Tokens
from agent_spend.plugin.tools import Json, count, obj, read_sqlite, request_key, text, time_ns

K = TypeVar("K")

_ROUNDING = 1000  # nanodollars
_STORE_SECONDS = 5
_TOKEN_COLUMNS = ("input_tokens", "output_tokens", "cache_read_tokens", "cache_write_tokens")
_QUERY = """
    SELECT *, strftime('%Y-%m-%dT%H:%M:%fZ', created_at) AS utc FROM assistant_usage_events
    WHERE session_id = ? AND id > ? ORDER BY id LIMIT 100000
"""


class Requests:
    """Gives each request once from each source, under the id that a hook would give it."""

    def __init__(self, home: Path, session_id: str) -> None:
        self._store, self._session_id = home / "session-store.db", session_id
        self._rows: deque[Request] = deque()
        self._last_row = 0
        self._latest = Request()
        self._sums: Json | None = None
        """The tokens by model at the last exit, if they are known to be all that came before."""
        self._total: int | None = None
        """Likewise, the credits at the last checkpoint or exit."""
        self._since_total: dict[str | None, Request] = {}
        self._listed: dict[str | None, Request] = {}
        self.start_run(session_id, 0, is_new=False)

    def start_run(self, run_id: str, began_ns: int, *, is_new: bool) -> None:
        if is_new:
            self._sums, self._total = {}, 0
        elif self._listed:  # a run was killed, and the totals may or may not include its requests
            self._sums, self._total = None, None if self._since_total else self._total
        self.run_id, self._began_ns, self.has_records = run_id, began_ns, False
        self._recorded, self._stored, self._asked = (RequestIds(run_id) for _ in range(3))
        self._listed, self._since_total = {}, {}

    def forget_totals(self) -> None:
        self._sums = self._total = None

    def forget_credits(self) -> None:
        self._total = None

    def in_journal(self, event: Event) -> Request | None:
        if request := request_in(event):
            request = self._recorded.named(request)
        elif request := side_question_in(event):
            request = self._asked.named(request)
        else:
            return None
        if request.steps:
            self._latest, self.has_records = request, True
        else:  # it does not say whose key it used
            request = self._like_latest(request).replace(billing=self._latest.billing)
        return self._list(request)

    def in_store(self, until_ns: int) -> Iterator[Request]:
        """Yield the rows that the journal lacks. A store that cannot be read has none."""
        if not self._rows or self._rows[-1].at_ns <= until_ns:
            with suppress(OSError):
                rows = read_sqlite(self._store, self._select, _STORE_SECONDS)
                self._last_row = rows[-1]["id"] if rows else self._last_row
                self._rows += map(_request, rows)
        while self._rows and self._rows[0].at_ns <= until_ns:
            if (row := self._rows.popleft()).at_ns >= self._began_ns:
                row = self._stored.named(row)
                if row.steps and row.request_id not in self._listed:
                    yield self._list(self._like_latest(row))

    def in_sums(self, shutdown: Event) -> list[Request]:
        """Return, by model, what the sums at an exit have grown by beyond the known requests."""
        before, self._sums = self._sums, obj(shutdown.data.get("modelMetrics"))
        listed, self._listed = list(self._listed.values()), {}
        if before is None or any(it.steps and it.model not in self._sums for it in listed):
            return []
        found = []
        for model, metrics in self._sums.items():
            known = [it for it in listed if it.model == model]
            steps, tokens, cost = _growth(obj(before.get(model)), obj(metrics), known)
            key = request_key("copilot", self.run_id, "sums", text(model))
            request = Request.of(tokens, cost, request_id=key, model=text(model), steps=steps)
            if steps > 0:
                found.append(request.replace(at_ns=shutdown.at_ns, is_sum=steps > 1))
        if not self.has_records:
            self._since_total |= {it.request_id: it for it in found}
        return found

    def in_total(
        self, event: Event, uncredited: Container[str | None], steps: int, model: str | None
    ) -> list[Request]:
        """Share out the credits that a total has grown by beyond those of the known requests.

        They go to the `uncredited` requests, or else to the `steps` that have no request.
        """
        start, self._total = self._total, credits_of(event.data.get("totalNanoAiu"), "complete")
        known, self._since_total = list(self._since_total.values()), {}
        if start is None or self._total is None:
            return []
        rest = self._total - start - sum(it.cost or 0 for it in known)
        if rest <= _ROUNDING:
            return []
        sizes = {it: sum(it.tokens or [1]) for it in known if it.request_id in uncredited}
        found = [it.replace(cost=share) for it, share in _shares(rest, sizes).items()]
        costs = Counter[str | None]({model: 1} if steps or not (found or known) else {})
        for request in () if steps or found else known:
            costs[request.model] += request.cost or 1
        for name, share in _shares(0 if found else rest, costs).items():
            key = request_key("copilot", self.run_id, "credits", self._total, name)
            extra = Request.of(None, share, request_id=key, model=name, at_ns=event.at_ns)
            found.append(extra.replace(steps=steps, is_hosted=True))
            self._listed[key] = found[-1]
        return found

    def _list(self, request: Request) -> Request:
        self._listed[request.request_id] = self._since_total[request.request_id] = request
        return request

    def _like_latest(self, request: Request) -> Request:
        return request if self._latest.in_session_total else request.on_own_key()

    def _select(self, database: sqlite3.Connection) -> list[Json]:
        database.row_factory = sqlite3.Row
        return list(map(dict, database.execute(_QUERY, (self._session_id, self._last_row))))


def _request(row: Json) -> Request:
    cost = credits_of(row.get("total_nano_aiu"))
    return Request.of(
        tokens_of(*map(row.get, _TOKEN_COLUMNS)),
        cost,
        model=text(row.get("model")),
        at_ns=time_ns(row["utc"]),
        agent=text(row.get("agent_id")),
        steps=int(row.get("initiator") != "compaction"),
        is_hosted=cost is not None,
    )


def _growth(old: Json, new: Json, known: list[Request]) -> tuple[int, Tokens | None, int | None]:
    """Return the steps, tokens and credits that a model's sums have beyond the known requests.

    The sums leave out a compaction's tokens, but their credits may include it.
    """

    def grown(group: str, field: str) -> int:
        before, after = (count(obj(sums.get(group)).get(field)) or 0 for sums in (old, new))
        return after - before

    used = Tokens(*(grown("usage", field) for field in TOKEN_FIELDS))
    used = used.minus(Tokens.sum(it.tokens for it in known if it.steps))
    before, after = (credits_of(sums.get("totalNanoAiu")) or 0 for sums in (old, new))
    cost = after - before - sum(it.cost or 0 for it in known)
    is_exact = cost > 0 and all(it.is_settled for it in known)
    steps = grown("requests", "count") - sum(it.steps for it in known)
    return steps, tokens_of(*used[:4]), cost if is_exact else None


def _shares(amount: int, weights: Mapping[K, int]) -> dict[K, int]:
    whole = sum(weights.values())
    ends = (amount * part // whole for part in accumulate(weights.values()))
    return {key: b - a for key, (a, b) in zip(weights, pairwise([0, *ends]), strict=True)}
