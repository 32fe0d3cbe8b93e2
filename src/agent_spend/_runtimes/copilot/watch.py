"""Reads one session's journal for `agent-spend watch`, and the store where that falls short.

This module finds the requests and names them as a hook would. `story` shares them out among turns.
"""

from collections import deque
from collections.abc import Iterator, Sequence
from functools import cache
from pathlib import Path

from agent_spend._base.json_lines import Tail
from agent_spend._base.wire import Json, obj, text
from agent_spend._contract.files import Turn
from agent_spend._runtimes.copilot import sums, wire
from agent_spend._runtimes.copilot.home import holders
from agent_spend._runtimes.copilot.keys import Keys
from agent_spend._runtimes.copilot.store import Copy, Store
from agent_spend._runtimes.copilot.story import Story
from agent_spend._runtimes.copilot.wire import Usage

# Few and wide, since each is one more pass over every line.
_MARKERS = (
    b'"session.',
    b'"assistant.',
    b'"subagent.',
    b'"user.message"',
    b'"abort"',
    b'"model.model_call_success"',
)
_copy_of_store = cache(Copy)


class _Run:
    """One process's use of the session. Each source numbers its requests by itself."""

    def __init__(self, run_id: str, began_ns: int, before: Json) -> None:
        self.id, self.began_ns, self.before = run_id, began_ns, before
        self.journalled, self.stored, self.asked = Keys(run_id), Keys(run_id), Keys(run_id)
        self.listed: dict[str, Usage] = {}
        self.has_records = False


class JournalReader:
    def __init__(self, home: Path, session_id: str) -> None:
        self._home, self._session_id = home, session_id
        self._tail = Tail(home / "session-state" / session_id / "events.jsonl", whole=True)
        self._story = Story(session_id)
        self._store = Store(_copy_of_store(home), session_id, 0)
        self._rows: deque[Usage] = deque()
        self._run = _Run(session_id, 0, {})
        self._totals: Json = {}
        """The session's, if nothing has been spent since they were written."""
        self._latest = Usage(None, None, None)
        self._copied_until_ns = self._now_ns = 0

    def read(self, paths: Sequence[Path]) -> Iterator[Turn]:
        is_left = holders(self._tail.path) == []
        for event in self._tail.read(*_MARKERS):
            at_ns = wire.timestamp(event.get("timestamp")) or self._now_ns
            if at_ns < self._copied_until_ns:  # a fork's first line is newer than what it copied
                self._run.before, self._totals, self._story.is_new = {}, {}, False
            elif at_ns:
                self._copied_until_ns, self._now_ns = 0, at_ns
                self._see(event, at_ns)
        if is_left and self._story.is_open:
            self._add_stored(wire.END_OF_TIME_NS)
        return iter(self._story.news())

    def is_at_work(self, turn: Turn) -> bool | None:
        pids = holders(self._tail.path)
        return None if pids is None else bool(pids)

    def _see(self, event: Json, at_ns: int) -> None:
        kind, data = text(event.get("type")), obj(event.get("data"))
        if kind in wire.OPENINGS:
            self._open(text(event.get("id")) or self._run.id, at_ns, is_new=kind == "session.start")
        elif kind == "session.info" and data.get("infoType") == "rewind":
            # The sums may hold what was erased, which may have been booked.
            self._run.before, self._totals = {}, {}
        elif kind == "session.shutdown" and not self._run.has_records:
            self._add_stored(at_ns)
        self._story.see(event, at_ns, self._request_in(event, at_ns))
        if self._story.lacks_requests:
            self._add_stored(at_ns)
        if kind == "session.shutdown":
            self._add_sums(data, at_ns)

    def _open(self, run_id: str, at_ns: int, *, is_new: bool) -> None:
        if is_new:
            self._copied_until_ns, self._totals = at_ns, wire.NO_TOTALS
        elif run_id == self._run.id:
            return
        elif self._story.is_open:  # it was killed, perhaps with lines in its buffer
            self._add_stored(at_ns - 1)
        self._run = _Run(run_id, at_ns, self._totals)

    def _request_in(self, event: Json, at_ns: int) -> Usage | None:
        """One that is not known yet."""
        run = self._run
        if (usage := wire.usage_in(event)) is not None:
            usage = run.journalled.named(usage)
            run.has_records |= not usage.aside
        elif event.get("type") == "model.model_call_success":
            usage = wire.side_question(event)
            usage = usage and run.asked.named(usage)
        if usage is None or usage.key in run.listed:
            return None
        if usage.aside:  # it does not say whose key it used
            usage = usage._replace(billing=usage.billing or self._latest.billing)
            usage = usage.on_own_key() if self._latest.outside_total else usage
        else:
            self._latest = usage
        run.listed[usage.key], self._totals = usage, {}
        return usage._replace(at_ns=at_ns)

    def _add_stored(self, until_ns: int) -> None:
        """The rows that the journal lacks: all of CLI 1.0.80's, or the last ones before a kill."""
        run = self._run
        if not self._rows or self._rows[-1].at_ns <= until_ns:
            self._rows += self._store.read()
        while self._rows and self._rows[0].at_ns <= until_ns:
            if (row := self._rows.popleft()).at_ns < run.began_ns:
                continue
            row = run.stored.named(row)
            if not row.aside and row.key not in run.listed:
                run.listed[row.key], self._totals = row, {}
                self._story.add_stored(row.on_own_key() if self._latest.outside_total else row)

    def _add_sums(self, totals: Json, at_ns: int) -> None:
        run, listed = self._run, list(self._run.listed.values())
        found = [] if run.has_records else sums.unlisted(run.id, run.before, totals, listed)
        found += sums.unlisted_credits(run.id, run.before, totals, [*listed, *found])
        self._story.add_unprompted([usage._replace(at_ns=at_ns) for usage in found])
        run.before, self._totals = {}, totals
