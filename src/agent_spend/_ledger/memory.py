"""A ledger that lasts as long as the process."""

from collections import OrderedDict, deque
from collections.abc import Iterator

from agent_spend._accounting.totals import Session, Settlement, settle
from agent_spend._ledger.store import Entry, Row


class MemoryStore:
    """Keeps the sessions that were used last, and the newest sends."""

    def __init__(self, max_sessions: int = 100_000, max_sends: int = 10_000) -> None:
        self._max_sessions = max_sessions
        self._sessions: OrderedDict[tuple[str, str], Session] = OrderedDict()
        self._rows: deque[Row] = deque(maxlen=max_sends)

    def book(self, entry: Entry) -> Settlement:
        row = entry.row
        before = self.session(row.runtime, row.session_id) if row.session_id else None
        settlement = settle(before, entry.claim)
        if row.session_id:
            self.remember(row.runtime, row.session_id, settlement.session)
        self._rows.append(row.settled(settlement))
        return settlement

    def remember(self, runtime: str, session_id: str, session: Session) -> None:
        self._sessions[runtime, session_id] = session
        self._sessions.move_to_end((runtime, session_id))
        if len(self._sessions) > self._max_sessions:
            self._sessions.popitem(last=False)

    def session(self, runtime: str, session_id: str) -> Session | None:
        return self._sessions.get((runtime, session_id))

    def history(self, since_ns: int, until_ns: int) -> Iterator[Row]:
        return (row for row in tuple(self._rows) if since_ns <= row.ended_ns < until_ns)

    def close(self) -> None:
        """There is nothing to let go of."""
