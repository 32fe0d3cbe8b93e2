"""Defines the part of a ledger that one batch of entries reads and changes.

A store reads a page, the rule in `posting` changes it, and the store writes the changes.
"""

from dataclasses import dataclass, field
from typing import NamedTuple

from agent_spend._ledger.entries import Account, Destination, Row
from agent_spend._ledger.totals import Additions, BudgetScope, Cell, Sums
from agent_spend._model.events import Charge
from agent_spend._model.totals import Session, SessionKey, Settlement


class StoredSend(NamedTuple):
    """What the ledger has of a send. Only its owner and row remain once it is not pending."""

    owner: str
    row: Row
    pending: bool = False
    started_ns: int = 0
    notes: str = ""
    accounts: tuple[Account, ...] = ()
    progress: str | None = None
    settlement: Settlement | None = None
    destination: Destination | None = None
    adopted: bool = False

    @property
    def is_open(self) -> bool:
        return self.pending and self.settlement is None


class Unpriced(NamedTuple):
    """A model whose requests had no price, and so are missing from budgets."""

    model: str
    provider: str | None
    tier: str | None
    on_subscription: bool
    hour: int
    """When the last hour began in which it was used, in Unix seconds."""


class Wanted(NamedTuple):
    """What a store must read for a page."""

    sends: tuple[str, ...] = ()
    sessions: tuple[SessionKey, ...] = ()
    keys: tuple[str, ...] = ()
    totals: tuple[Cell, ...] = ()
    unpriced: tuple[BudgetScope, ...] = ()


@dataclass
class _Records:
    sends: dict[str, StoredSend] = field(default_factory=dict)
    sessions: dict[SessionKey, Session] = field(default_factory=dict)
    holders: dict[str, str] = field(default_factory=dict)
    """For each key, the id of the send that has it."""
    unpriced: dict[BudgetScope, list[Unpriced]] = field(default_factory=dict)


@dataclass
class Changes(_Records):
    charges: dict[tuple[str, int], Charge] = field(default_factory=dict)  # by send and place
    totals: Additions = field(default_factory=Additions)


@dataclass
class Page(_Records):
    """Holds what a store has read. What was wanted and is not here does not exist."""

    totals: Sums = field(default_factory=Sums)
    changes: Changes = field(default_factory=Changes)


def hooked_key(session_id: str) -> str:
    """Returns the key which shows that a session was metered from a running total, as it ran.

    It outlasts the session's sends, so that a watcher does not count their requests again.
    """
    return f"hooked-session/{session_id}"
