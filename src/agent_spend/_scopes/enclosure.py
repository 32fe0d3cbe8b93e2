"""What the sends inside an adapter's send have booked, so that it is not booked again."""

from collections import Counter

from agent_spend import _lifecycle
from agent_spend._accounting.record import Record


class Enclosure:
    """Lasts as long as one adapter's send. It hears of the sends inside it, at any depth."""

    def __init__(self) -> None:
        self.closed = False
        self.open_sends = 0
        self.has_tokens = False
        self.costs: Counter[tuple[str, str | None]] = Counter()
        """By runtime and session."""

    def count_send(self) -> None:
        with _lifecycle.sums_lock:
            self.open_sends += 1

    def add(self, record: Record) -> None:
        with _lifecycle.sums_lock:
            if not self.closed:
                self.open_sends -= not record.unprompted
                self.has_tokens |= record.tokens is not None
                self.costs[record.runtime, record.session_id] += record.cost or 0

    def close(self) -> None:
        with _lifecycle.sums_lock:
            self.closed = True
