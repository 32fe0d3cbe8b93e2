"""The part of a ledger that one batch of entries touches.

A store reads a page, the rule in `posting` changes it, and the store writes the changes. So no
store knows what an entry means.
"""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

from agent_spend._ledger.entries import Account, Charged, Closing, Entry, Open, Row
from agent_spend._model.events import Charge
from agent_spend._model.totals import Session, Settlement

SessionKey = tuple[str, str]
"""A runtime and its id for a session."""


class Kept(NamedTuple):
    """What the journal keeps of a send. Little is left once it is no longer pending."""

    owner: str
    pending: bool = True
    adopted: bool = False
    started_ns: int = 0
    row: Row | None = None
    notes: str = ""
    accounts: tuple[Account, ...] = ()
    mark: str | None = None
    settlement: Settlement | None = None

    def as_open(self, send_id: str) -> Open | None:
        """Its last `Open`, if it is still under way."""
        if not self.pending or self.settlement is not None or self.row is None:
            return None
        return Open(send_id, self.started_ns, self.row, self.notes, self.accounts)


class Booked(NamedTuple):
    """A charge, and the send that it belongs to."""

    send_id: str
    place: int
    charge: Charge


class Credit(NamedTuple):
    """What to add to an account. It is negative when an open send's estimate was too high."""

    amount: int
    keep_seconds: int


class Wanted(NamedTuple):
    """What a store must read for a page."""

    sends: tuple[str, ...] = ()
    sessions: tuple[SessionKey, ...] = ()
    charges: tuple[str, ...] = ()


@dataclass
class Changes:
    sends: dict[str, Kept] = field(default_factory=dict)
    sessions: dict[SessionKey, Session] = field(default_factory=dict)
    charges: dict[str, Booked] = field(default_factory=dict)
    accounts: dict[str, Credit] = field(default_factory=dict)
    rows: dict[str, Row] = field(default_factory=dict)
    """For the history, in order, by send."""


@dataclass
class Page:
    """What was wanted and is not here does not exist."""

    sends: dict[str, Kept] = field(default_factory=dict)
    sessions: dict[SessionKey, Session] = field(default_factory=dict)
    charges: dict[str, Booked] = field(default_factory=dict)
    horizon_ns: int = 0
    """The time of the newest charge that has been pruned."""
    changes: Changes = field(default_factory=Changes)


def session_key(row: Row) -> SessionKey | None:
    return (row.runtime, row.session_id) if row.session_id else None


def charges_in(entry: Charged) -> list[tuple[str, Booked]]:
    return [
        (fact.key, Booked(entry.send_id, place, fact))
        for place, fact in entry.charges
        if isinstance(fact, Charge) and fact.key is not None
    ]


def wanted_by(entries: Iterable[Entry]) -> Wanted:
    sends, sessions, charges = set(), set(), set[str]()
    for entry in entries:
        sends.add(entry.send_id)
        if isinstance(entry, Charged):
            charges.update(key for key, _ in charges_in(entry))
        elif isinstance(entry, Open | Closing) and (key := session_key(entry.row)):
            sessions.add(key)
    return Wanted(tuple(sends), tuple(sessions), tuple(charges))
