"""Adds up groups of sends: those of a phase, and those inside an adapter's send.

Only the worker changes them. They outlive their block, in contexts that were copied inside it.
"""

from collections import Counter
from collections.abc import Callable

from agent_spend._base.guard import warn_once
from agent_spend._model.record import Labels, Record, Tokens


class NestedSums:
    """Adds up the cost of the sends inside an adapter's send, at any depth."""

    def __init__(self, *, certain: bool) -> None:
        self.certain = certain
        """The adapter has said that its reports include them."""
        self.closed = False
        self.open: set[str] = set()
        """The ids of those that are still open."""
        self.costs: Counter[tuple[str, str | None]] = Counter()
        """Of those that have ended, by runtime and session."""

    def close(self, record: Record) -> None:
        """Take the record of the adapter's own send, and warn if its cost is in doubt."""
        self.closed = True
        if record.reason == "nested":
            warn_once(
                ("nested", record.runtime),
                "a send of %r has other sends inside it, whose cost was taken off its own; pass"
                " includes_nested=True or False to say whether its reports include them",
                record.runtime,
            )


class PhaseSums:
    """Adds up a phase's sends, also those of the phases inside it."""

    def __init__(self, name: str, labels: Labels, depth: int) -> None:
        self.name, self.labels, self.depth = name, labels, depth
        self.open: set[str] = set()
        self.sends = self.metered = self.own_cost = 0
        self.cost: int | None = None
        self.tokens = Tokens()
        self.last_send_died = False
        self.outcome: str | None = None
        self.count_late: Callable[[int], None] | None = None
        """Set once it has ended: takes the cost of a send that outlived it."""

    @property
    def known_cost(self) -> int | None:
        """The cost, or None if there were sends and no cost is known."""
        return self.cost if self.sends else self.cost or 0

    def add(self, record: Record, *, innermost: bool) -> None:
        if not record.unprompted:
            self.metered += record.reason is None
            self.last_send_died = record.outcome == "died"
        if record.tokens is not None:
            self.tokens = self.tokens.plus(record.tokens)
        if record.cost is not None:
            self.cost = (self.cost or 0) + record.cost
            if innermost and self.count_late is None:
                self.own_cost += record.cost
            elif innermost and self.count_late is not None:
                self.count_late(record.cost)
