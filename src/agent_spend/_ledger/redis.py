"""A ledger in Redis, for processes on many machines.

A batch is two round trips: one reads its page, and one writes the changes if the page is still as
it was. A writer that was overtaken takes a turn, in which the others wait. Format 1's keys are kept
as they were, so that its workers can run beside these. So that a cluster can run the scripts, every
key has the same hash tag.
"""

import json
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from itertools import chain, compress, islice
from operator import attrgetter
from typing import Any, TypeVar

from agent_spend._ledger import redis_scripts, retention, store
from agent_spend._ledger.encoding import (
    FORMAT_1_FIELDS,
    SESSION_FIELDS,
    booked_from,
    kept_from,
    row_from,
    storable,
    to_json,
)
from agent_spend._ledger.entries import Open, Row
from agent_spend._ledger.page import Booked, Changes, Credit, Kept, Page, SessionKey, Wanted
from agent_spend._ledger.redis_server import RedisServer
from agent_spend._ledger.store import COSTS, StoreBusyError, StoreError, Values
from agent_spend._model.events import Numbered
from agent_spend._model.totals import Session, Settlement

T = TypeVar("T")
Command = tuple[str | int, ...]
"""Its name, its key, and its arguments."""

_FORMAT_1 = "{agent-spend}:1:"
_FORMAT_2 = "{agent-spend}:2:"
_HISTORY = f"{_FORMAT_1}sends"
_PENDING = f"{_FORMAT_2}pending"  # a hash: each send's owner
_CHARGES = f"{_FORMAT_2}charges"  # a hash, by key
_CHARGE_TIMES = f"{_FORMAT_2}charge-times"  # the same keys, sorted by millisecond
_CHARGES_BY_SEND = f"{_FORMAT_2}charges-by-send"  # "SEND KEY", sorted as text
_RETENTION = f"{_FORMAT_2}retention-days"
_HORIZON = f"{_FORMAT_2}horizon-ms"
_TOUCHED = f"{_FORMAT_2}touched"
_TURN = f"{_FORMAT_2}turn"

_DAY_SECONDS = 86_400
_PAGE = 1000
_TURN_MS = 1000  # how long one that dies in its turn holds up the others


class RedisStore:
    remote = leased = True

    def __init__(self, url: str) -> None:
        self.untidy = False
        self._server = RedisServer(url)
        self._conflicts = 0
        self._overtaken = False
        self._charges_unpruned = _PAGE  # a process that lives for one send prunes too

    def read(self, wanted: Wanted) -> Page:
        return _page(wanted, self._run(_reads(wanted)))

    def update(self, owner: str, wanted: Wanted, rule: Callable[[Page], T]) -> T:
        if self._overtaken:
            self._take_turn(owner)
        reads = _reads(wanted)
        digest, replies = self._compare_and_set(reads)
        page = _page(wanted, replies)
        result = rule(page)
        # The lease comes first: a server that is out of memory refuses only a script's first write.
        writes = [_lease(owner), *_writes(page.changes, _remembered(replies[-1]))]
        found, _ = self._compare_and_set(reads, writes, digest, owner)
        self._overtaken = found not in (digest, "wait")
        if found != digest:
            raise self._conflict()
        self._charges_unpruned += len(page.changes.charges)
        self.untidy |= bool(page.changes.charges) and self._charges_unpruned >= _PAGE // 2
        return result

    def touch(self, owner: str | None = None) -> None:
        self._run([_lease(owner) if owner else ("SET", _TOUCHED, 1, "EX", 1)])

    def progress(self) -> object:
        return self._conflicts  # there is no lock: each conflict is another worker's success

    def spent(self, accounts: Sequence[str]) -> list[int | None]:
        found = self._run([("GET", _account_key(name)) for name in accounts])
        return [max(0, _decoded(int, amount)) if amount else None for amount in found]

    def start_accounts(self, amounts: Mapping[str, Credit]) -> None:
        items = amounts.items()
        self._run([("SET", _account_key(it), n, "NX", "EX", keep) for it, (n, keep) in items])

    def costs_after(self, cursor: str | None, since_ns: int) -> tuple[str | None, list[Values]]:
        last, columns = self._history_after(cursor, since_ns, COSTS)
        return last or cursor, list(zip(*columns, strict=True))

    def orphans(self, limit: int) -> dict[str, str]:
        pending = self._hash(_PENDING)
        owners = list(set(pending.values()))
        leases = self._run([("EXISTS", _lease(owner)[1]) for owner in owners])
        dead = {owner for owner, alive in zip(owners, leases, strict=True) if not alive}
        return dict(islice((pair for pair in pending.items() if pair[1] in dead), limit))

    def charges_of(self, send_ids: Sequence[str]) -> dict[str, list[Numbered]]:
        ranges = [("ZRANGEBYLEX", _CHARGES_BY_SEND, f"[{it} ", f"({it}!") for it in send_ids]
        keys = (entry.partition(" ")[2] for entry in chain.from_iterable(self._run(ranges)))
        found: dict[str, list[Numbered]] = {send_id: [] for send_id in send_ids}
        while some := tuple(islice(keys, _PAGE)):
            for send_id, place, charge in self.read(Wanted(charges=some)).charges.values():
                found.setdefault(send_id, []).append(Numbered(place, charge))
        return found

    def open_sends(self) -> list[Open]:
        send_ids, found = iter(self._hash(_PENDING)), list[Open | None]()
        while some := tuple(islice(send_ids, _PAGE)):
            found += (kept.as_open(it) for it, kept in self.read(Wanted(some)).sends.items())
        return sorted(filter(None, found), key=attrgetter("started_ns"))

    def history(self, since_ns: int, until_ns: int) -> Iterator[Row]:
        return map(row_from, self.columns(Row._fields, since_ns, until_ns))

    def columns(self, names: Sequence[str], since_ns: int, until_ns: int) -> Iterator[Values]:
        cursor = None
        while True:
            cursor, (ends, *columns) = self._history_after(cursor, since_ns, ("ended_ns", *names))
            if cursor is None:
                return
            chosen = (since_ns <= ended_ns < until_ns for ended_ns in ends)
            yield from compress(zip(*columns, strict=True), chosen)

    def retention_days(self) -> int:
        return retention.days(_remembered(*self._run([("GET", _RETENTION)])))

    def pruned_until(self) -> int | None:
        days = self.retention_days()
        limits = retention.max_sends(days), (days - 1) * _DAY_SECONDS
        first_ms = self._server.run(redis_scripts.TRIMMED_UNTIL, [_HISTORY], limits)
        return None if first_ms is None else (int(first_ms) + 1) * 10**6

    def places(self, folder: str) -> dict[str, str]:
        return self._hash(_places_key(folder))

    def keep_places(
        self, folder: str, places: Mapping[str, str | None], *, only_new: bool = False
    ) -> None:
        key, put = _places_key(folder), "HSETNX" if only_new else "HSET"
        commands: list[Command] = [
            ("HDEL", key, name) if place is None else (put, key, name, place)
            for name, place in places.items()
        ]
        self._run([*commands, ("EXPIRE", key, _lifetime(self.retention_days()))])

    def prune(self) -> None:
        keys = _CHARGES, _CHARGE_TIMES, _HORIZON, _PENDING, _CHARGES_BY_SEND
        days = self.retention_days()
        limits = store.RETENTION_CHARGES, days * _DAY_SECONDS, _PAGE, _lifetime(days)
        self.untidy = self._server.run(redis_scripts.PRUNE_CHARGES, keys, limits) >= _PAGE
        self._charges_unpruned = 0

    def resign(self, owner: str) -> None:
        self._run([("DEL", _lease(owner)[1])])

    def close(self) -> None:
        self._server.close()

    def _take_turn(self, owner: str) -> None:
        """Or a large batch would never get in between the small ones of a busy session."""
        _, holder = self._run([("SET", _TURN, owner, "NX", "PX", _TURN_MS), ("GET", _TURN)])
        if holder != owner:
            raise self._conflict()

    def _conflict(self) -> StoreBusyError:
        self._conflicts += 1
        return StoreBusyError("Redis: other workers keep changing the same session")

    def _hash(self, key: str) -> dict[str, str]:
        (flat,) = self._run([("HGETALL", key)])
        return dict(zip(flat[::2], flat[1::2], strict=True)) if flat else {}

    def _history_after(
        self, cursor: str | None, since_ns: int, names: Sequence[str]
    ) -> tuple[str | None, list[Values]]:
        """A page of the history, as the columns named."""
        # The stream is in the order of arrival, by the server's clock, which may be behind.
        start = f"({cursor}" if cursor else max(0, since_ns // 10**6 - _DAY_SECONDS * 1000)
        last, sends, details = self._server.run(
            redis_scripts.READ_HISTORY, [_HISTORY], [start, _PAGE]
        )
        return last, _decoded(partial(_columns, names, sends), details)

    def _run(self, commands: Sequence[Command]) -> list[Any]:
        return self._compare_and_set(commands)[1] if commands else []

    def _compare_and_set(
        self,
        reads: Sequence[Command],
        writes: Sequence[Command] = (),
        digest: str = "",
        owner: str = "",
    ) -> tuple[str, list[Any]]:
        keys = [_TURN, *{storable(str(command[1])) for command in (*reads, *writes)}]
        encoded = (
            to_json([[storable(str(word)) for word in command] for command in commands])
            for commands in (reads, writes)
        )
        args = *encoded, digest, owner
        found, replies = self._server.run(redis_scripts.COMPARE_AND_SET, keys, args)
        return found, json.loads(replies)


def _reads(wanted: Wanted) -> list[Command]:
    return [
        *(("GET", _send_key(send_id)) for send_id in wanted.sends),
        *(("HMGET", _session_key(key), *SESSION_FIELDS) for key in wanted.sessions),
        *(("HGET", _CHARGES, key) for key in wanted.charges),
        ("GET", _HORIZON),
        ("GET", _RETENTION),
    ]


def _page(wanted: Wanted, replies: list[Any]) -> Page:
    """A reply that is missing is False."""
    rest = iter(replies)
    return Page(
        {it: _decoded(kept_from, text) for it in wanted.sends if (text := next(rest))},
        {key: _session(fields) for key in wanted.sessions if (fields := next(rest))[0]},
        {key: _decoded(booked_from, text) for key in wanted.charges if (text := next(rest))},
        _decoded(int, next(rest) or "0") * 10**6,
    )


def _remembered(reply: str) -> int | None:
    return _decoded(int, reply) if reply else None


def _lifetime(days: int) -> int:
    """The seconds after which a key that is not written again expires."""
    return max(days, store.RETENTION_DAYS) * _DAY_SECONDS


def _writes(changes: Changes, remembered: int | None) -> Iterator[Command]:
    days = retention.days(remembered)
    lifetime = _lifetime(days)
    # Sends go first. A script that fails is not rolled back, and a retry must not count again.
    for send_id, kept in changes.sends.items():
        yield from _write_send(send_id, kept, lifetime)
    for key, session in changes.sessions.items():
        yield from _write_session(_session_key(key), session, lifetime)
    for name, credit in changes.accounts.items():
        yield "INCRBY", _account_key(name), credit.amount
        yield "EXPIRE", _account_key(name), credit.keep_seconds
    for charge_key, booked in changes.charges.items():
        yield from _write_charge(charge_key, booked)
    for row in changes.rows.values():
        send = to_json([row[: FORMAT_1_FIELDS - 1], row.cost, 0, 0])
        fields = "send", send, "details", to_json(row[FORMAT_1_FIELDS:])
        yield "XADD", _HISTORY, "MAXLEN", "~", retention.max_sends(days), "*", *fields
    if changes.rows:
        yield "TRIM-TO-AGE", _HISTORY, days * _DAY_SECONDS
    for shared in _HISTORY, _PENDING, _CHARGES, _CHARGE_TIMES, _CHARGES_BY_SEND, _HORIZON:
        yield "EXPIRE", shared, lifetime
    if retention.to_remember(remembered):
        yield "SET", _RETENTION, days, "EX", lifetime


def _write_send(send_id: str, kept: Kept, lifetime: int) -> Iterator[Command]:
    # A finished send is kept only to know a retry, unless its first owner may yet wake up.
    seconds = lifetime if kept.pending or kept.adopted else _DAY_SECONDS
    yield "SET", _send_key(send_id), to_json(kept), "EX", seconds
    if kept.pending:
        yield "HSET", _PENDING, send_id, kept.owner
    else:
        yield "HDEL", _PENDING, send_id


def _write_session(key: str, session: Session, lifetime: int) -> Iterator[Command]:
    fields: dict[str, Any] = dict(zip(SESSION_FIELDS, session, strict=True))
    saved_state = fields.pop("memo")
    numbers = ((name, "null" if it is None else int(it)) for name, it in fields.items())
    yield "HSET", key, *chain.from_iterable(numbers)
    if saved_state is not None:
        yield "HSET", key, "memo", saved_state
    yield "EXPIRE", key, lifetime


def _write_charge(key: str, booked: Booked) -> Iterator[Command]:
    yield "HSET", _CHARGES, key, to_json(booked)
    yield "ZADD", _CHARGE_TIMES, -(-(booked.charge.at_ns or time.time_ns()) // 10**6), key
    yield "ZADD", _CHARGES_BY_SEND, 0, f"{booked.send_id} {key}"


def _session(fields: list[Any]) -> Session:
    spent, total, credit, estimated, saved_state, total_at_us, subtracted = fields
    try:
        return Session(
            spent=int(spent),
            total=None if total == "null" else int(total),
            credit=int(credit),
            credit_estimated=estimated == "1",
            saved_state=None if saved_state is False else saved_state,
            total_at_us=int(total_at_us),
            subtracted=subtracted == "1",
        )
    except ValueError:
        return Session()  # damaged: the session is known, but its baseline is not


def _columns(names: Sequence[str], sends: str, details: str) -> list[Values]:
    rows = map(_fields, json.loads(f"[{sends}]"), json.loads(f"[{details}]"))
    columns = dict(zip(Row._fields, zip(*rows, strict=True), strict=False))
    if columns and "labels" in names:
        columns["labels"] = tuple(tuple(map(tuple, labels)) for labels in columns["labels"])
    return [columns.get(name, ()) for name in names]


def _fields(send: list[Any], details: list[Any] | None) -> Sequence[Any]:
    """Format 1's workers write a row as it was before it was settled, and then how."""
    fields, cost, no_baseline, estimated = send
    if details is None:
        return Row(*fields).settled(Settlement(Session(), cost, bool(no_baseline), bool(estimated)))
    return *fields, cost, *details


def _decoded(decode: Callable[[str], T], text: str) -> T:
    try:
        return decode(text)
    except (ValueError, TypeError, LookupError) as error:
        raise StoreError("Redis: a value of the ledger is damaged") from error


def _lease(owner: str) -> Command:
    return "SET", f"{_FORMAT_2}owner:{owner}", 1, "PX", round(store.LEASE_SECONDS * 1000)


def _send_key(send_id: str) -> str:
    return f"{_FORMAT_2}send:{send_id}"


def _places_key(folder: str) -> str:
    return f"{_FORMAT_2}places:{folder}"


def _session_key(key: SessionKey) -> str:
    return f"{_FORMAT_1}session:{to_json(key)}"


def _account_key(account: str) -> str:
    return f"{_FORMAT_1}budget:{account}"
