"""A page as rows of the SQLite ledger.

Each table takes one statement, however many rows there are. Python lets go of the interpreter at
every step, and in a busy program waits 5 ms to get it back, all the while holding the file's lock.
"""

import json
import sqlite3
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import cache, lru_cache, partial
from itertools import chain
from typing import Any

from agent_spend._ledger.encoding import (
    FORMAT_1_FIELDS,
    SESSION_FIELDS,
    kept_from,
    storable,
    to_json,
)
from agent_spend._ledger.entries import Row
from agent_spend._ledger.page import Booked, Changes, Credit, Page, Wanted
from agent_spend._ledger.store import Values
from agent_spend._model.events import Charge
from agent_spend._model.record import Labels, Tokens
from agent_spend._model.totals import Session

CHARGE_COLUMNS = f"key, send_id, model, agent, cost, {', '.join(Tokens._fields)}, rest"
ID_RANGE = "SELECT (SELECT min(id) FROM sends), (SELECT max(id) FROM sends)"

# JSON cannot hold a blob, which only damage puts there. An empty array stands for one.
_SESSION = ", ".join(
    f"CASE typeof({name}) WHEN 'blob' THEN json_array() ELSE {name} END" for name in SESSION_FIELDS
)
_SESSIONS = f"""SELECT json_group_array(json_array(column1, {_SESSION}))
    FROM (VALUES %s) CROSS JOIN sessions ON runtime = column2 AND id = column3"""
_SENDS = """SELECT json_group_array(json_array(column1, kept))
    FROM (VALUES %s) CROSS JOIN journal ON send_id = column2"""
_CHARGES = f"""SELECT json_group_array(json_array(column1, {CHARGE_COLUMNS}))
    FROM (VALUES %s) CROSS JOIN charges ON key = column2"""

_PUT_SENDS = """INSERT INTO journal VALUES %s ON CONFLICT (send_id) DO UPDATE SET
    owner = excluded.owner, pending = excluded.pending, adopted = excluded.adopted,
    row_id = coalesce(excluded.row_id, row_id), written_s = excluded.written_s,
    kept = excluded.kept"""
_CREDIT = """INSERT INTO accounts VALUES %s ON CONFLICT (name) DO UPDATE SET
    spent = max(0, max(0, spent) + excluded.spent),
    expires_s = max(expires_s, excluded.expires_s)"""

_LARGEST = 2**63 - 1
_NO_DETAILS = "(SELECT NULL id, NULL send_id, NULL billing, NULL provider, NULL parts)"


def read_page(db: sqlite3.Connection, wanted: Wanted, *, has_journal: bool = True) -> Page:
    page = Page()
    for index, *fields in _find(db, _SESSIONS, wanted.sessions):
        page.sessions[wanted.sessions[index]] = _session(fields)
    if has_journal:
        for index, kept in _find(db, _SENDS, zip(wanted.sends)):
            page.sends[wanted.sends[index]] = kept_from(kept)
        for index, *fields in _find(db, _CHARGES, zip(wanted.charges)):
            page.charges[wanted.charges[index]] = booked_from(fields)
        if wanted.charges:
            page.horizon_ns = mark(db, "horizon_ns") or 0
    return page


def write_changes(db: sqlite3.Connection, changes: Changes) -> tuple[int, int]:
    """Returns the ids of the newest send and the newest charge that were added, or 0."""
    now_ns = time.time_ns()
    ids: dict[str, int] = {}
    if changes.rows:
        (newest,) = db.execute("SELECT coalesce(max(id), 0) FROM sends").fetchone()
        ids = {send_id: newest + number for number, send_id in enumerate(changes.rows, 1)}
    rows = [(ids[send_id], *_encode(row)) for send_id, row in changes.rows.items()]
    details = [
        (ids[it], row.send_id, row.billing, row.provider, to_json(row.parts))
        for it, row in changes.rows.items()
    ]
    last = {(row.runtime, row.session_id): ids[it] for it, row in changes.rows.items()}
    sessions = [(*key, last[key], *session) for key, session in changes.sessions.items()]
    sends = [
        (it, kept.owner, kept.pending, kept.adopted, ids.get(it), now_ns // 10**9, to_json(kept))
        for it, kept in changes.sends.items()
    ]
    charges = [_encode_charge(booked, now_ns) for booked in changes.charges.values()]
    _run(db, "INSERT INTO sends VALUES %s", rows)
    _run(db, "REPLACE INTO details VALUES %s", details)
    _run(db, "REPLACE INTO sessions VALUES %s", sessions)
    _run(db, _PUT_SENDS, sends)
    _run(db, _CREDIT, _accounts(changes.accounts))
    added = _run(db, "REPLACE INTO charges VALUES %s", charges)
    return max(ids.values(), default=0), (added[-1].lastrowid or 0) if added else 0


def start_accounts(db: sqlite3.Connection, amounts: Mapping[str, Credit]) -> None:
    _run(db, "INSERT OR IGNORE INTO accounts VALUES %s", _accounts(amounts))


def keep_places(
    db: sqlite3.Connection, folder: str, places: Mapping[str, str | None], *, only_new: bool
) -> None:
    kept = [(folder, name, place) for name, place in places.items() if place is not None]
    gone = [(folder, name) for name, place in places.items() if place is None]
    _run(db, f"INSERT OR {'IGNORE' if only_new else 'REPLACE'} INTO places VALUES %s", kept)
    _run(db, "DELETE FROM places WHERE (folder, name) IN (VALUES %s)", gone)


def mark(db: sqlite3.Connection, name: str) -> int | None:
    found = db.execute("SELECT value FROM marks WHERE name = ?", (name,)).fetchone()
    return int(found[0]) if found else None


def booked_from(fields: Sequence[Any]) -> Booked:
    """The fields are `CHARGE_COLUMNS`."""
    key, send_id, model, agent, cost, *counts, rest = fields
    place, at_ns, basis, tier, final, covered, unpriced = json.loads(rest)
    charge = Charge(
        key=key,
        at_ns=at_ns,
        model=model,
        tokens=None if counts[0] is None else Tokens(*counts),
        cost=cost,
        basis=basis,
        tier=tier,
        agent=agent,
        final=bool(final),
        covered=bool(covered),
        unpriced=bool(unpriced),
    )
    return Booked(send_id, place, charge)


def select(
    db: sqlite3.Connection, names: Sequence[str], where: str, bounds: Values, *, has_details: bool
) -> Iterator[Values]:
    """The named fields of the history's rows. Flags stay integers."""
    details = "details" if has_details else _NO_DETAILS
    query = f"SELECT {', '.join(names)} FROM sends LEFT JOIN {details} USING (id) WHERE {where}"
    decoders: dict[str, Callable[[Values], Iterable[Any]]] = {
        "labels": partial(map, cache(_labels)),
        "weights": _from_json,
        "parts": _from_json,
    }
    cursor = db.execute(query, bounds)
    while rows := cursor.fetchmany(1000):
        columns = zip(names, zip(*rows, strict=True), strict=True)
        yield from zip(*(decoders.get(name, iter)(it) for name, it in columns), strict=True)


def _find(db: sqlite3.Connection, query: str, keys: Iterable[Values]) -> list[list[Any]]:
    """Each result starts with its key's index."""
    results = []
    for cursor in _run(db, query, [(index, *key) for index, key in enumerate(keys)]):
        results += json.loads(cursor.fetchone()[0])
    return results


def _run(db: sqlite3.Connection, statement: str, rows: Sequence[Values]) -> list[sqlite3.Cursor]:
    if not rows:
        return []
    width, cursors = len(rows[0]), []
    at_once = min(500, db.getlimit(sqlite3.SQLITE_LIMIT_VARIABLE_NUMBER) // width)
    for start in range(0, len(rows), at_once):
        some = rows[start : start + at_once]
        cursors.append(db.execute(_with_places(statement, len(some), width), _bindable(some)))
    return cursors


@lru_cache(maxsize=128)
def _with_places(statement: str, rows: int, width: int) -> str:
    return statement % ",".join([f"({','.join('?' * width)})"] * rows)


def _bindable(rows: Iterable[Values]) -> list[object]:
    """One absurd value must not keep its whole batch out of the ledger."""
    values = list(chain.from_iterable(rows))
    for index, value in enumerate(values):
        if isinstance(value, str):
            values[index] = storable(value)
        elif isinstance(value, int) and abs(value) > _LARGEST:
            values[index] = _LARGEST if value > 0 else -_LARGEST
    return values


def _accounts(credits: Mapping[str, Credit]) -> list[Values]:
    now = int(time.time())
    return [(name, amount, now + keep) for name, (amount, keep) in credits.items()]


def _encode(row: Row) -> Values:
    ended_ns, runtime, session_id, phase, labels, weights = row[:6]
    rest = row[6:FORMAT_1_FIELDS]
    return ended_ns, runtime, session_id, phase, to_json(dict(labels)), to_json(weights), *rest


def _encode_charge(booked: Booked, now_ns: int) -> Values:
    send_id, place, it = booked
    counts = it.tokens or [None] * len(Tokens._fields)
    rest = place, it.at_ns, it.basis, it.tier, int(it.final), int(it.covered), int(it.unpriced)
    return it.key, send_id, it.at_ns or now_ns, it.model, it.agent, it.cost, *counts, to_json(rest)


def _session(fields: Sequence[Any]) -> Session:
    spent, total, credit, estimated, saved_state, total_at_us, subtracted = fields
    sound = all(type(it) is int and it >= 0 for it in (spent, total or 0, credit, total_at_us))
    if not sound or not isinstance(saved_state, str | None):
        return Session()  # damaged: the session is known, but its baseline is not
    return Session(
        spent, total, credit, bool(estimated), saved_state, total_at_us, bool(subtracted)
    )


def _labels(encoded: str) -> Labels:
    return tuple(json.loads(encoded).items())


def _from_json(column: Values) -> Any:
    """One array is read much faster than its items are. A row of format 1 has no parts."""
    return json.loads(f"[{','.join([text or '[]' for text in column])}]")
