"""Finds the requests of a session: in its journal, or else in the store or in its running totals.

The store is `session-store.db`, which all sessions share. It has each request of CLI 1.0.80, and
those that the journal was still buffering at a SIGKILL.
"""

import sqlite3
from collections import Counter, deque
from collections.abc import Container, Iterator
from contextlib import suppress
from pathlib import Path

from msgspec import Struct

from agent_spend._runtimes.copilot import messages
from agent_spend._runtimes.copilot.messages import (
    CopilotEvent,
    CopilotUsage,
    RequestIds,
    credits_of,
    tokens_of,
)
from agent_spend.plugin import Tokens
from agent_spend.plugin.tools import (
    ROUNDING,
    Json,
    count,
    obj,
    read_sqlite,
    request_key,
    split,
    text,
    time_ns,
)

_STORE_SECONDS = 5
_TOKEN_COLUMNS = ("input_tokens", "output_tokens", "cache_read_tokens", "cache_write_tokens")
_QUERY = """
    SELECT *, strftime('%Y-%m-%dT%H:%M:%fZ', created_at) AS utc FROM assistant_usage_events
    WHERE session_id = ? AND id > ? ORDER BY id LIMIT 100000
"""


class EarlierTotals(Struct):
    """Holds what a run needs from those before it. None means that it may not cover them all."""

    sums: Json | None = None
    """The tokens by model at the last exit."""
    credits: int | None = None
    """The session's total at the last checkpoint or exit."""
    is_latest_included: bool = True
    is_latest_on_own_key: bool = False
    """These describe the latest step, for the requests that do not say whose key they used."""

    def forget(self) -> None:
        self.sums = self.credits = None


class Requests:
    """Gives each request once from each source, under the id that a hook would give it."""

    def __init__(self, home: Path, session_id: str) -> None:
        self._store, self._session_id = home / "session-store.db", session_id
        self._rows: deque[CopilotUsage] = deque()
        self._last_row = 0
        self.totals = EarlierTotals()
        self._since_total: dict[str | None, CopilotUsage] = {}
        self._since_sums: dict[str | None, CopilotUsage] = {}
        self.start_run(session_id, 0, is_new=False)

    def start_run(self, run_id: str, began_ns: int, *, is_new: bool) -> None:
        totals = self.totals
        if is_new:
            totals.sums, totals.credits = {}, 0
        elif self._since_sums:  # a run was killed, and the totals may or may not have its requests
            totals.sums, totals.credits = None, None if self._since_total else totals.credits
        self.run_id, self._began_ns, self.has_records = run_id, began_ns, False
        self._recorded, self._stored, self._asked = (RequestIds(run_id) for _ in range(3))
        self._since_sums, self._since_total = {}, {}

    def in_journal(self, event: CopilotEvent) -> CopilotUsage | None:
        if request := messages.request_in(event):
            request = self._recorded.assign(request)
        elif request := messages.side_question_in(event):
            request = self._asked.assign(request)
        else:
            return None
        if request.steps:
            self.totals.is_latest_included = request.in_session_total
            self.totals.is_latest_on_own_key, self.has_records = bool(request.own_key), True
        elif self.totals.is_latest_on_own_key:
            request = request.replace(own_key=True)
        return self._note(request)

    def in_store(self, until_ns: int) -> Iterator[CopilotUsage]:
        """Yield the rows that the journal lacks. A store that cannot be read has none."""
        if not self._rows or self._rows[-1].at_ns <= until_ns:
            with suppress(OSError):
                rows = read_sqlite(self._store, self._select, _STORE_SECONDS)
                self._last_row = rows[-1]["id"] if rows else self._last_row
                self._rows += map(_request, rows)
        while self._rows and self._rows[0].at_ns <= until_ns:
            if (row := self._rows.popleft()).at_ns >= self._began_ns:
                row = self._stored.assign(row)
                if row.steps and row.request_id not in self._since_sums:
                    yield self._note(row)

    def in_sums(self, shutdown: CopilotEvent) -> list[CopilotUsage]:
        """Return, by model, what the sums at an exit have grown by beyond the known requests."""
        before, sums = self.totals.sums, obj(shutdown.data.get("modelMetrics"))
        self.totals.sums, listed, self._since_sums = sums, list(self._since_sums.values()), {}
        if before is None or any(it.steps and it.model not in sums for it in listed):
            return []
        found = []
        for model, metrics in sums.items():
            known = [it for it in listed if it.model == model]
            steps, tokens, cost = _growth(obj(before.get(model)), obj(metrics), known)
            key = request_key("copilot", self.run_id, "sums", text(model))
            request = CopilotUsage.of(tokens, cost, request_id=key, model=text(model), steps=steps)
            if steps > 0:
                found.append(request.replace(at_ns=shutdown.at_ns, is_sum=steps > 1))
        if not self.has_records:
            self._since_total |= {it.request_id: it for it in found}
        return found

    def in_total(
        self, event: CopilotEvent, uncredited: Container[str | None], steps: int, model: str | None
    ) -> list[CopilotUsage]:
        """Share out the credits that a total has grown by beyond those of the known requests.

        They go to the `uncredited` requests, or else to the `steps` that have no request.
        """
        start, total = self.totals.credits, credits_of(event.data.get("totalNanoAiu"), "complete")
        self.totals.credits, known, self._since_total = total, list(self._since_total.values()), {}
        if start is None or total is None:
            return []
        rest = total - start - sum(it.cost or 0 for it in known)
        if rest <= ROUNDING:
            return []
        if sizes := {it: sum(it.tokens or [1]) for it in known if it.request_id in uncredited}:
            return [it.replace(cost=share) for it, share in split(rest, sizes).items()]
        weights = Counter[str | None]()
        for request in () if steps else known:
            weights[request.model] += request.cost or 1
        found: dict[str | None, CopilotUsage] = {}
        for name, share in split(rest, weights or {model: 1}).items():
            key = request_key("copilot", self.run_id, "credits", total, name)
            found[key] = CopilotUsage.of(
                None, share, request_id=key, model=name, at_ns=event.at_ns, steps=steps
            )
        self._since_sums |= found
        return list(found.values())

    def _note(self, request: CopilotUsage) -> CopilotUsage:
        if not self.totals.is_latest_included:
            request = request.outside_total()
        self._since_sums[request.request_id] = self._since_total[request.request_id] = request
        return request

    def _select(self, database: sqlite3.Connection) -> list[Json]:
        database.row_factory = sqlite3.Row
        return list(map(dict, database.execute(_QUERY, (self._session_id, self._last_row))))


def _request(row: Json) -> CopilotUsage:
    return CopilotUsage.of(
        tokens_of(*map(row.get, _TOKEN_COLUMNS)),
        credits_of(row.get("total_nano_aiu")),
        model=text(row.get("model")),
        at_ns=time_ns(row["utc"]),
        agent=text(row.get("agent_id")),
        steps=int(row.get("initiator") != "compaction"),
    )


def _growth(
    old: Json, new: Json, known: list[CopilotUsage]
) -> tuple[int, Tokens | None, int | None]:
    """Return the steps, tokens and credits that a model's sums have beyond the known requests.

    The sums leave out a compaction's tokens, but their credits may include it.
    """

    def grown(group: str, field: str) -> int:
        before, after = (count(obj(sums.get(group)).get(field)) or 0 for sums in (old, new))
        return after - before

    used = Tokens(*(grown("usage", field) for field in messages.TOKEN_FIELDS))
    used = used.minus(Tokens.sum(it.tokens for it in known if it.steps))
    before, after = (credits_of(sums.get("totalNanoAiu")) or 0 for sums in (old, new))
    cost = after - before - sum(it.cost or 0 for it in known)
    is_exact = cost > 0 and all(it.has_final_cost for it in known)
    steps = grown("requests", "count") - sum(it.steps for it in known)
    return steps, tokens_of(*used[:4]), cost if is_exact else None
