"""What every kind of ledger storage does."""

from collections.abc import Iterator, Mapping
from typing import NamedTuple, Protocol

from agent_spend._accounting.record import Labels, Outcome, Reason
from agent_spend._accounting.totals import Claim, Session, Settlement

RETENTION_DAYS = 90
RETENTION_SENDS = 500_000


class StoreError(Exception):
    """The store cannot be used now, and nothing was written. The message is safe to log."""


class StoreBusyError(StoreError):
    """Another process holds the store, most likely for a moment."""


class Row(NamedTuple):
    """One send in the history."""

    ended_ns: int
    runtime: str
    session_id: str | None
    phase: str | None
    labels: Labels
    weights: Mapping[str, int]
    """Each model's share of the cost, for `split`. Never empty."""
    outcome: Outcome
    unprompted: bool
    reason: Reason | None
    estimated: bool
    cost: int | None = None

    def settled(self, settlement: Settlement) -> "Row":
        reason = self.reason or ("no_baseline" if settlement.no_baseline else None)
        return Row(*self[:8], reason, self.estimated or settlement.estimated, settlement.cost)


class Entry(NamedTuple):
    """One send, to be booked."""

    row: Row
    claim: Claim


class Store(Protocol):
    """Any method may raise `StoreError`. Callers use a store from one thread at a time."""

    def book(self, entry: Entry) -> Settlement:
        """Settle the claim against its session, and keep the session and the row, atomically."""

    def session(self, runtime: str, session_id: str) -> Session | None: ...

    def history(self, since_ns: int, until_ns: int) -> Iterator[Row]:
        """The sends that ended from `since_ns` up to, but not at, `until_ns`."""

    def close(self) -> None:
        """Let go of files and connections. A later call opens them again."""
