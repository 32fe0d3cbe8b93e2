"""Lays out the ledger. SQLite and Redis supply only the few operations that this needs.

A store holds the totals, and *records*: encoded values, each under a key in a table. The records of
the `TIMED` tables also have a time, by which they are read and pruned.
"""

import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from operator import add, attrgetter
from pathlib import Path
from typing import NamedTuple, TypeVar

from agent_spend._ledger.entries import Destination, Open, Row, Undelivered, is_watched
from agent_spend._ledger.posting import Changes, Selection, Snapshot, StoredSend, Unpriced
from agent_spend._ledger.totals import Cell, Series, Sums, series_id
from agent_spend._model.encoding import decode, digest, encode, storable
from agent_spend._model.events import Charge, Numbered
from agent_spend._model.totals import Session

T = TypeVar("T")

FORMAT = 3
LEASE_SECONDS = 30.0
"""On a server, an owner is taken for dead after this long without a write."""
END_OF_TIME_NS = 2**63 - 1
UNKNOWN = Destination("*", "an unknown endpoint")
"""Stands for the destination of a send whose process did not say. Any process may deliver it."""

SENDS = "sends"  # by id: the owner and row of a closed send
PENDING = "pending"  # by id: a `StoredSend`
OPEN, UNDELIVERED = "open", "undelivered"  # by id: a `PendingSummary` of a pending send
SESSIONS = "sessions"  # by digest: a `Session`. One with a running total is kept for good
KEYS = "keys"  # by digest: the id of the send that has a key. They stay for good
UNPRICED = "unpriced"  # by the digest of a budget's scope: a list of `Unpriced`
GIVEN_UP = "given-up"  # by a random key: a `Undelivered`
MARKERS = "markers"  # by digest: when it expires
SERIES = "series"  # by id: a `Series` of the totals
QUARTERS = "quarters"  # by their starts: those that have totals
OLD_WATCHED = "old-watched"  # by session id: the first and last times that old watchers recorded
NUMBERS = "numbers"  # by name
TIMED = frozenset({SENDS, UNDELIVERED, SESSIONS, UNPRICED, GIVEN_UP, MARKERS})

Address = tuple[str, str]
"""A table, and a key in it."""
TimedValue = tuple[bytes, int | None]
"""A value, and its time in microseconds."""
Total = tuple[str, Sequence[int]]
"""The id of a series, and its `Figures`."""


class StoreError(Exception):
    """The store cannot be used now. The message is safe to log."""


class StoreBusyError(StoreError):
    """Another process holds the store, most likely for a moment."""


class PendingSummary(NamedTuple):
    """Enough of a pending send to find the sends of dead owners without reading them whole."""

    owner: str
    endpoint: str
    name: str
    cost: int


class Fetched(NamedTuple):
    records: dict[Address, bytes]
    totals: Sums


@dataclass
class Writes:
    records: dict[Address, TimedValue | None] = field(default_factory=dict)
    """None deletes a record."""
    totals: Sums = field(default_factory=Sums)
    """These are added. A row that comes to nothing is deleted."""
    emptied: list[str] = field(default_factory=list)
    """The tables to delete whole."""


class Store(ABC):
    """Any method may raise `StoreError`. None waits for a lock, and only writing makes a file."""

    remote = False
    """Other machines write to it, a call can be slow, and a call that fails may have worked."""
    path: Path | None = None
    """Its file, if it has one."""

    # What each kind of store supplies

    @abstractmethod
    def fetch(self, addresses: Sequence[Address], cells: Sequence[Cell] = ()) -> Fetched:
        """Read records and totals, all as they were at one moment."""

    @abstractmethod
    def transact(
        self,
        addresses: Sequence[Address],
        rule: Callable[[Fetched], Writes],
        cells: Sequence[Cell] = (),
        owner: str | None = None,
    ) -> None:
        """Read, apply the rule and write, atomically. The owner counts as alive from now."""

    @abstractmethod
    def tables(self, names: Sequence[str]) -> list[dict[str, bytes]]:
        """Read whole tables."""

    @abstractmethod
    def scan(self, table: str, since_us: int, until_us: int) -> Iterator[tuple[str, int, bytes]]:
        """Yield the key, time and value of records, oldest first. Both times are included."""

    @abstractmethod
    def newest(self, table: str, until_us: int) -> int | None:
        """Return the latest time in a table that is not after `until_us`."""

    @abstractmethod
    def count(self, table: str) -> int:
        """Count the records of a table that have a time."""

    @abstractmethod
    def buckets(self, names: Sequence[str]) -> list[list[Total]]:
        """Read whole buckets of the totals, all as they were at one moment."""

    @abstractmethod
    def dead(self, owners: Collection[str]) -> set[str]:
        """Return those of the owners whose processes are gone."""

    @abstractmethod
    def release(self, owner: str) -> None:
        """Let others adopt the owner's sends."""

    @abstractmethod
    def progress(self) -> object:
        """Return a value that changes when others write."""

    @abstractmethod
    def close(self) -> None:
        """Close the connection, while owners stay alive. A later call opens it again."""

    def compact(self) -> None:  # noqa: B027
        """Free the space that recent writes have used, if the store needs to be asked."""

    # Sends

    @property
    def in_memory(self) -> bool:
        return not self.remote and self.path is None

    def read(self, wanted: Selection) -> Snapshot:
        addresses = _Addresses(wanted)
        return addresses.snapshot(self.fetch(addresses.all, wanted.totals))

    def update(
        self, owner: str, wanted: Selection, rule: Callable[[Snapshot], T]
    ) -> tuple[Snapshot, T]:
        """Read a snapshot, apply the rule and write the snapshot's changes, atomically."""
        addresses, results = _Addresses(wanted), []

        def write(found: Fetched) -> Writes:
            snapshot = addresses.snapshot(found)
            before = dict(snapshot.sends)
            results.append((snapshot, rule(snapshot)))
            return writes_for(snapshot.changes, before)

        self.transact(addresses.all, write, wanted.totals, owner)
        return results[-1]

    def touch(self, owner: str | None = None) -> None:
        """Write something that changes no figure. It also renews the owner's lease."""
        self.put(NUMBERS, "touched", time.time_ns(), owner=owner)

    def history(self, since_ns: int = 0, until_ns: int = END_OF_TIME_NS) -> Iterator[Row]:
        """Yield the sends that ended from `since_ns` up to, but not at, `until_ns`."""
        for send_id, _, value in self.scan(SENDS, since_ns // 1000, until_ns // 1000):
            if (send := _closed(send_id, value)) is None:
                raise StoreError(f"{self.path or 'the ledger'}: a row is damaged")
            if since_ns <= send.row.ended_ns < until_ns:
                yield send.row

    def open_sends(self) -> list[Open]:
        """Return the sends under way, oldest first, with those that dead owners left open."""
        (summaries,) = self.tables([OPEN])
        sends = self.read(Selection(tuple(summaries))).sends if summaries else {}
        found = [
            Open(send_id, it.started_ns, it.row, it.notes, it.accounts, (), it.destination)
            for send_id, it in sends.items()
            if it.is_open
        ]
        return sorted(found, key=attrgetter("started_ns"))

    def charges_of(self, send_ids: Sequence[str]) -> dict[str, list[Numbered]]:
        """Return the requests of each send, in order."""
        found = {}
        for send_id, table in zip(send_ids, self.tables([*map(requests, send_ids)]), strict=True):
            charges = sorted(decoded(table, Charge).items(), key=lambda item: int(item[0]))
            found[send_id] = [Numbered(int(place), charge) for place, charge in charges]
        return found

    def orphans(self, tables: Sequence[str] = (UNDELIVERED, OPEN)) -> dict[str, PendingSummary]:
        """Return the pending sends of dead owners. Watched turns, which may wait, come last."""
        # In this order, because an owner is alive before it writes.
        sends = {k: v for it in self.tables(tables) for k, v in decoded(it, PendingSummary).items()}
        dead = self.dead({send.owner for send in sends.values()})
        return {it: sends[it] for it in sorted(sends, key=is_watched) if sends[it].owner in dead}

    def outbox(self) -> list[Undelivered]:
        """Return what each endpoint has not received."""
        under_way, closed, given_up = self.tables([OPEN, UNDELIVERED, GIVEN_UP])
        sends = decoded(under_way | closed, PendingSummary)
        dead = self.dead({send.owner for send in sends.values()})
        parts, found = list(decoded(given_up, Undelivered).values()), dict[str, Undelivered]()
        for send_id, (owner, endpoint, name, cost) in sends.items():
            waits = int(send_id in closed)  # an open turn is left to the next watcher
            orphan = int(owner in dead and (waits or not is_watched(send_id)))
            parts.append(
                Undelivered(endpoint, name, waits, waits * cost, 0, 0, orphan, orphan * cost)
            )
        for it in (part for part in parts if part.endpoint and any(part[2:])):
            before = found.get(it.endpoint, Undelivered("", ""))
            found[it.endpoint] = Undelivered(it.endpoint, it.name, *map(add, before[2:], it[2:]))
        return sorted(found.values())

    # Totals

    def quarters(self) -> list[int]:
        """Return when each quarter of an hour began that has totals, in Unix seconds."""
        return sorted(map(int, self.tables([QUARTERS])[0]))

    def series(self, ids: Collection[str]) -> dict[str, Series]:
        return self.get(SERIES, ids, Series)

    # Single records

    def get(self, table: str, keys: Collection[str], kind: type[T]) -> dict[str, T]:
        records = self.fetch([(table, key) for key in keys]).records if keys else {}
        return decoded({key: value for (_, key), value in records.items()}, kind)

    def put(self, table: str, key: str, value: object, owner: str | None = None) -> None:
        at_us = time.time_ns() // 1000 if table in TIMED else None
        self.transact((), lambda _: Writes({(table, key): (encode(value), at_us)}), owner=owner)

    def number(self, name: str) -> int | None:
        return self.get(NUMBERS, [name], int).get(name)

    def is_first(self, name: str, seconds: float) -> bool:
        """Return True to only one caller with this name, in any process, until `seconds` pass."""
        address, now_us, writes = (MARKERS, digest(name)), time.time_ns() // 1000, Writes()

        def set_if_expired(found: Fetched) -> Writes:
            if (decode(found.records.get(address, b""), int) or 0) <= now_us:
                expires_us = now_us + round(seconds * 10**6)
                writes.records[address] = encode(expires_us), expires_us
            return writes

        self.transact([address], set_if_expired)
        return bool(writes.records)

    def set_markers(self, names: Sequence[str], seconds: float) -> None:
        """Make `is_first` return False for these names for this long, and no longer."""
        until = time.time_ns() // 1000 + round(seconds * 10**6)
        writes = Writes({(MARKERS, digest(name)): (encode(until), until) for name in names})
        self.transact((), lambda _: writes)

    def checkpoints(self, folder: str) -> dict[str, str]:
        """Return how far watchers have read in a folder of session files, by session."""
        return decoded(self.tables([positions(folder)])[0], str)

    def save_checkpoints(
        self, folder: str, checkpoints: Mapping[str, str | None], *, only_new: bool = False
    ) -> None:
        """Save how far a watcher has read. None deletes a session's position."""
        records: dict[Address, TimedValue | None] = {
            (positions(folder), storable(name)): None if it is None else (encode(it), None)
            for name, it in checkpoints.items()
        }
        self.transact(
            list(records) if only_new else (),
            lambda found: Writes({k: v for k, v in records.items() if k not in found.records}),
        )


def requests(send_id: str) -> str:
    """Name the table that has a send's charges, by their places."""
    return f"r:{send_id}"


def positions(folder: str) -> str:
    return f"positions:{folder}"


def decoded(table: Mapping[str, bytes], kind: type[T]) -> dict[str, T]:
    """Decode the records of a table, and leave out any that is damaged."""
    return {key: it for key, value in table.items() if (it := decode(value, kind)) is not None}


def writes_for(changes: Changes, before: Mapping[str, StoredSend]) -> Writes:
    """Lay out a snapshot's changes as records. `before` has its sends as they were read."""
    totals, now_us = changes.totals, time.time_ns() // 1000
    records: dict[Address, TimedValue | None] = {}
    for send_id, send in changes.sends.items():
        if (old := before.get(send_id)) is not None and old.pending:
            records[PENDING, send_id] = records[_summary_table(old), send_id] = None
        ended_us = max(0, min(send.row.ended_ns, END_OF_TIME_NS)) // 1000
        if send.pending:
            endpoint, name, _ = send.destination or UNKNOWN
            summary = encode(PendingSummary(send.owner, endpoint, name, send.row.cost or 0))
            records[PENDING, send_id] = encode(send), None
            records[_summary_table(send), send_id] = summary, None if send.is_open else ended_us
        if not send.is_open:
            value = encode((send.owner, send.row._replace(send_id=None)))
            records[SENDS, send_id] = value, ended_us
    for key, session in changes.sessions.items():
        records[SESSIONS, digest(key)] = encode(session), None if session.total else now_us
    for charge_key, send_id in changes.holders.items():
        records[KEYS, digest(charge_key)] = encode(send_id), None
    for (send_id, place), charge in changes.charges.items():
        records[requests(send_id), str(place)] = encode(charge), None
    for scope, models in changes.unpriced.items():
        records[UNPRICED, digest(tuple(scope))] = encode(models), now_us
    records.update(((SERIES, series_id(it)), (encode(it), None)) for it in totals.series)
    records.update(((QUARTERS, str(start)), (b"", None)) for start in totals.quarters)
    return Writes(records, totals.sums())


class _Addresses:
    """Says where the parts of a snapshot are stored, and decodes them."""

    def __init__(self, wanted: Selection) -> None:
        self._sessions = {(SESSIONS, digest(key)): key for key in wanted.sessions}
        self._keys = {(KEYS, digest(key)): key for key in wanted.keys}
        self._scopes = {(UNPRICED, digest(tuple(scope))): scope for scope in wanted.unpriced}
        sends = [(table, send_id) for send_id in wanted.sends for table in (PENDING, SENDS)]
        # A key that is made of a send's id and a place is stored only as that send's request.
        made = ((key, *key.partition("/")[::2]) for key in wanted.keys)
        self._made = {(requests(it), place): key for key, it, place in made if place.isdecimal()}
        self.all = [*sends, *self._sessions, *self._keys, *self._made, *self._scopes]

    def snapshot(self, found: Fetched) -> Snapshot:
        snapshot = Snapshot(totals=found.totals)
        # A damaged file can also give records that were not asked for.
        for address in filter(found.records.__contains__, self.all):
            (table, name), value = address, found.records[address]
            if table == SESSIONS:
                snapshot.sessions[self._sessions[address]] = _session(value)
            elif table == KEYS:
                snapshot.holders[self._keys[address]] = decode(value, str) or ""
            elif key := self._made.get(address):
                snapshot.holders.setdefault(key, key.partition("/")[0])
            elif table == UNPRICED:
                snapshot.unpriced[self._scopes[address]] = decode(value, list[Unpriced]) or []
            elif table == PENDING or (PENDING, name) not in found.records:
                send = decode(value, StoredSend) if table == PENDING else _closed(name, value)
                snapshot.sends.update({name: send} if send else {})
        return snapshot


def _summary_table(send: StoredSend) -> str:
    return OPEN if send.is_open else UNDELIVERED


def _closed(send_id: str, value: bytes) -> StoredSend | None:
    found = decode(value, tuple[str, Row])
    return StoredSend(found[0], found[1]._replace(send_id=send_id)) if found else None


def _session(value: bytes) -> Session:
    """Decode a session. A damaged one is known to exist, but has no baseline."""
    it = decode(value, Session) or Session()
    return it if min(it.spent, it.total or 0, it.ahead, it.total_at_us) >= 0 else Session()
