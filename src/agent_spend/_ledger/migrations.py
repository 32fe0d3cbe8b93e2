"""Upgrades a ledger of format 1 or 2. No other module knows those formats.

Format 1 has closed sends, sessions and budgets' accounts. Format 2 adds pending sends, requests and
the watchers' positions. Neither has totals, so those are added up from the sends.

SQLite is upgraded in one transaction. Redis is upgraded in steps, each of which deletes the old
values that it converts, so that any process can go on where a killed one stopped.
"""

import json
import re
import sqlite3
import time
from calendar import timegm
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

from agent_spend._ledger import redis, retention, sqlite, store
from agent_spend._ledger.entries import Account, Row, is_watched
from agent_spend._ledger.posting import Changes, StoredSend, hooked_key
from agent_spend._ledger.redis_server import TAG, Command, RedisServer
from agent_spend._ledger.store import Address, StoreBusyError, StoreError, Writes
from agent_spend._ledger.totals import Figures, account_cell
from agent_spend._model.budgets import Period, assumed_account, key_account
from agent_spend._model.encoding import decode, digest, encode, storable
from agent_spend._model.events import Charge
from agent_spend._model.record import Tokens
from agent_spend._model.tally import Part
from agent_spend._model.totals import Session, SessionKey, Settlement

_AT_ONCE = 200
_DAY_NS = 86_400 * 10**9
_UPGRADED = "upgraded-ns"
_SESSION = "spent", "total", "credit", "credit_estimated", "memo", "total_at_us", "subtracted"
_CHARGE = (
    *("key", "at_ns", "model", "tokens", "cost", "basis", "tier", "agent", "final", "covered"),
    *("unpriced", "regional", "summed"),
)
_EVENTS = {
    "About": "SendInfo",
    "Total": "SessionTotal",
    "OwnTotal": "SendTotal",
    "Gap": "Unmetered",
}
_FIELDS = {"bookmark": "saved_state", "explained": "baseline_only"}
_PERIODS: dict[int, tuple[Period, str]] = {
    13: ("hour", "%Y-%m-%dT%H"),
    10: ("day", "%Y-%m-%d"),
    7: ("month", "%Y-%m"),
}


def upgrade(old: sqlite3.Connection | RedisServer) -> None:
    """Convert every old value, and delete it. SQLite must be in a transaction."""
    try:
        _upgrade_redis(old) if isinstance(old, RedisServer) else _upgrade_sqlite(old)
    except (ValueError, TypeError, LookupError) as error:
        raise StoreError("a value of the old ledger is damaged") from error


class _Batch:
    """Converts old values, and collects what to write for them."""

    def __init__(self, fetch: Callable[[list[Address]], dict[Address, bytes]]) -> None:
        self._fetch = fetch
        self._changes, self._records = Changes(), Writes().records
        self._subscriptions = Counter[SessionKey]()
        self._watched = defaultdict[Address, list[int]](list)

    def writes(self) -> Writes:
        addresses = {(store.SESSIONS, digest(key)): key for key in self._subscriptions}
        for address, value in self._fetch(list(addresses)).items():
            key, session = addresses[address], decode(value, Session) or Session()
            covered = min(session.spent, session.subscription + self._subscriptions[key])
            self._changes.sessions[key] = session._replace(subscription=covered)
        stored = self._fetch(list(self._watched))
        for address, times in self._watched.items():
            times.extend(decode(stored.get(address, b""), list[int]) or ())
            self._records[address] = encode((min(times), max(times))), None
        writes = store.writes_for(self._changes, {})
        writes.records |= self._records
        return writes

    def session(self, runtime: str, session_id: str, *fields: Any) -> None:
        self._changes.sessions[runtime, session_id] = Session(*fields)

    def closed(
        self, send_id: str, fields: Sequence[Any], settled: Settlement | None = None
    ) -> None:
        """Convert a closed send. Its session must have been converted in an earlier batch."""
        row = _row(fields).settled(settled) if settled else _row(fields)
        changes, key = self._changes, row.session
        changes.sends[send_id] = StoredSend("", row)
        changes.totals.add_closed(row)
        if is_watched(send_id):
            # Not every old key can be converted, so the times show what must not be read again.
            changes.holders[send_id] = send_id
            times = self._watched[store.OLD_WATCHED, storable(row.session_id or "")]
            times += row.ended_ns, *(row.ended_ns - part.before_ns for part in row.parts)
        elif row.session_id:
            changes.holders[hooked_key(row.session_id)] = ""
        if key and row.billing == "subscription":
            self._subscriptions[key] += row.cost or 0

    def pending(self, send_id: str, kept: str | bytes) -> None:
        owner, pending, _, started_ns, fields, notes, old, progress, settled = json.loads(kept)
        if not pending or fields is None:
            return
        row, keyed = _row(fields), tuple[Account, ...]()
        settlement = settled and Settlement(Session(*settled[0]), *settled[1:])
        if settlement is None:
            accounts = (found[0] for it in old if (found := _account(it[0])))
            keyed = tuple({it for it in accounts if it.name.startswith("key:")})
            for name, *_, charged_only in old:
                if not (charged_only and row.billing == "subscription"):
                    self.account(name, -(row.cost or 0))  # the old account has its cost so far
        self._changes.sends[send_id] = StoredSend(
            owner, row, True, started_ns, _notes(notes), keyed, progress, settlement
        )
        if settlement is None:
            self._changes.totals.add_open(row, keyed)
        if is_watched(send_id):
            self._changes.holders[send_id] = send_id

    def charge(self, send_id: str, place: int, fields: Sequence[Any]) -> None:
        named = dict(zip(_CHARGE, fields, strict=False))
        named["tokens"] = named["tokens"] and Tokens(*named["tokens"])
        charge = Charge(**named)
        key = _request_key(charge)
        self._changes.charges[send_id, place] = charge._replace(key=key)
        if not key.startswith(send_id):
            self._changes.holders[key] = send_id

    def account(self, name: str, spent: int) -> None:
        if found := _account(name):
            self._changes.totals.added[account_cell(*found, None)].append(Figures(extra=spent))

    def position(self, folder: str, name: str, position: str) -> None:
        self._records[store.positions(folder), storable(name)] = encode(position), None

    def numbers(self, days: int | None, pruned_ns: int | None, horizon_ns: int | None) -> None:
        """Convert the retention, and the times up to which sends and keys were pruned."""
        # Keys that were pruned for their age went with their sends, which can be read in again.
        is_ahead = (horizon_ns or 0) > (pruned_ns or 0) + _DAY_NS
        numbers = {
            retention.DAYS: days,
            retention.PRUNED_UNTIL: pruned_ns,
            retention.LOST_UNTIL: pruned_ns,
            retention.KEYS_LOST_UNTIL: horizon_ns if is_ahead else None,
            _UPGRADED: time.time_ns(),
        }
        for name, value in numbers.items():
            if value is not None:
                self._records[store.NUMBERS, name] = encode(value), None


def _row(fields: Sequence[Any]) -> Row:
    row = Row(*fields)
    labels = tuple((name, value) for name, value in row.labels)
    return row._replace(labels=labels, parts=tuple(map(Part._make, row.parts)))


def _account(name: str) -> tuple[Account, int] | None:
    """Return the new account for an old one, and a second in its period.

    Budgets on labels and on the total need none, because the totals have their spend.
    """
    period, kind, rest = name.split(":", 2)
    if kind == "session":  # beside its open sends, it has only what was assumed
        return Account(assumed_account("session", "session", None, rest.partition("=")[2])), 0
    if kind not in ("key", "charged-key"):
        return None
    per, form = _PERIODS.get(len(period), (None, ""))
    start = timegm(time.strptime(period, form)) if per else 0
    return Account(key_account(rest.removesuffix("="), per), per), start


def _request_key(charge: Charge) -> str:
    """Return a request's key as it is made now. Claude's used to include the session's id."""
    old = re.fullmatch(r"claude/[^/]+/([^/]+)/[^/]+(/\d+)?", charge.key or "")
    if old is None or old[1] in ("call", "total") or charge.tokens is None:
        return charge.key or ""
    is_unique = re.fullmatch(r"msg_(?:[a-z]+_)?01[0-9A-Za-z]{22}", old[1])
    moment = "" if is_unique else f"/{charge.at_ns // 10**6}"
    return f"claude/{old[1]}/{charge.tokens.input}{moment}{old[2] or ''}"


def _notes(notes: str) -> str:
    """Rename the events in a pending send's notes. Only Claude's session files stay findable."""
    try:
        found = json.loads(notes)
        for event in found["facts"]:
            fields = {_FIELDS.get(name, name): value for name, value in event[2].items()}
            if (trail := fields.pop("trail", None)) and trail.get("configs"):
                env = {"CLAUDE_CONFIG_DIR": trail["configs"][-1]}
                times = trail["after_ns"], trail["prompted_ns"]
                fields["location"] = env, trail["session_id"], *times
            event[1:] = _EVENTS.get(event[1], event[1]), fields
    except (ValueError, TypeError, LookupError):
        return notes  # whoever adopts the send reports the damage
    return json.dumps(found)


# SQLite


def _upgrade_sqlite(db: sqlite3.Connection) -> None:
    def convert_all(query: str, convert: Callable[..., None]) -> None:
        cursor = db.execute(query)
        while rows := cursor.fetchmany(10 * _AT_ONCE):
            batch = _Batch(lambda addresses: sqlite.fetch(db, addresses, ()).records)
            for row in rows:
                convert(batch, *row)
            sqlite.write(db, batch.writes())

    (version,) = db.execute("PRAGMA user_version").fetchone()
    numbers = dict(db.execute("SELECT name, value FROM marks")) if version > 1 else {}
    pruned_ns = numbers.get("pruned_until_ns")
    oldest = db.execute("SELECT id, ended_ns FROM sends ORDER BY id LIMIT 1").fetchone()
    if oldest and oldest[0] > numbers.get("first_kept", 1):  # format 1 prunes without a note
        pruned_ns = max(pruned_ns or 0, min(oldest[1], time.time_ns()))
    limits = numbers.get("retention_days"), pruned_ns, numbers.get("horizon_ns")
    convert_all("SELECT 1", lambda batch, _: batch.numbers(*limits))
    convert_all(f"SELECT runtime, id, {', '.join(_SESSION)} FROM sessions", _Batch.session)
    convert_all("SELECT name, max(0, spent) FROM accounts", _Batch.account)
    sends = "sends LEFT JOIN details USING (id)" if version > 1 else "sends"
    convert_all(f"SELECT * FROM {sends}", _sqlite_send)
    tables = ["sessions", "sends", "accounts"]
    if version > 1:
        convert_all("SELECT send_id, kept FROM journal WHERE pending", _Batch.pending)
        convert_all("SELECT * FROM charges", _sqlite_charge)
        convert_all("SELECT folder, name, place FROM places", _Batch.position)
        tables += "journal", "charges", "details", "places", "marks"
    for table in tables:
        db.execute(f"DROP TABLE {table}")


def _sqlite_send(batch: _Batch, number: int, *columns: Any) -> None:
    send_id, billing, provider, parts = columns[11:] or [None] * 4
    labels, weights = json.loads(columns[4]).items(), json.loads(columns[5])
    fields = *columns[:4], labels, weights, *columns[6:11], send_id, billing, provider
    batch.closed(send_id or f"old-{number}", (*fields, json.loads(parts or "[]")))


def _sqlite_charge(batch: _Batch, key: str, send_id: str, _: int, *columns: Any) -> None:
    model, agent, cost, *counts, rest = columns
    place, at_ns, basis, tier, *flags = json.loads(rest)
    tokens = None if counts[0] is None else counts
    batch.charge(send_id, place, (key, at_ns, model, tokens, cost, basis, tier, agent, *flags))


# Redis

_ONE, _TWO = f"{TAG}1:", f"{TAG}2:"
_HISTORY, _CHARGES = f"{_ONE}sends", f"{_TWO}charges"
_Convert = Callable[[_Batch, list[Any]], list[Command]]


def _upgrade_redis(server: RedisServer) -> None:
    """Move the values in steps. The keys that show an old ledger are the last to go."""
    numbers = [("GET", f"{_TWO}retention-days"), ("GET", f"{_TWO}horizon-ms")]
    upgraded = "HEXISTS", redis.table(store.NUMBERS), _UPGRADED
    _move(server, [upgraded, *numbers], partial(_redis_numbers, _trimmed_until(server)))
    for keys in _scan(server, "SCAN", "MATCH", f"{TAG}[12]:*:*"):
        reads = [_read_of(key.decode()) for key in keys]
        _move(server, reads, partial(_redis_keys, [key.decode() for key in keys]))
    for pairs in _scan(server, "HSCAN", _CHARGES):
        _move(server, [("HMGET", _CHARGES, *pairs[::2])], partial(_redis_charges, pairs[::2]))
    while _move(server, [("XRANGE", _HISTORY, "-", "+", "COUNT", _AT_ONCE)], _redis_sends):
        pass


def _move(server: RedisServer, reads: Sequence[Command], convert: _Convert) -> bool:
    """Run one step atomically. Return False if the first read found nothing."""
    found: list[Any] = []

    def fetch(addresses: list[Address]) -> dict[Address, bytes]:
        values = server.run([("HGET", redis.table(table), key) for table, key in addresses])
        return {address: it for address, it in zip(addresses, values, strict=True) if it}

    def decide(replies: list[Any]) -> list[Command]:
        batch, found[:] = _Batch(fetch), replies
        deletions = convert(batch, replies)
        return [*redis.commands_for(batch.writes()), *deletions]

    while True:
        with suppress(StoreBusyError):
            server.change(reads, decide)
            return bool(found[0])
        time.sleep(0.01)  # another process is upgrading it too


def _scan(server: RedisServer, command: str, *words: str) -> Iterator[list[bytes]]:
    key, options = ((), words) if command == "SCAN" else (words, ())
    cursor = None
    while cursor != b"0":
        scan: Any = command, *key, cursor or 0, *options, "COUNT", _AT_ONCE
        ((cursor, found),) = server.run([scan])
        if found:
            yield found


def _trimmed_until(server: RedisServer) -> int | None:
    """Return the time of the oldest send in the history, if older ones were trimmed."""
    try:
        (flat,) = server.run([("XINFO", "STREAM", _HISTORY)])
    except StoreError:
        if server.run([("EXISTS", _HISTORY)])[0]:
            raise
        return None  # there was none, or another process has just finished the upgrade
    info = dict(zip(flat[::2], flat[1::2], strict=True))
    if not info[b"length"]:
        return None
    first_ns = (int(info[b"first-entry"][0].partition(b"-")[0]) + 1) * 10**6
    if b"entries-added" in info:
        return first_ns if info[b"entries-added"] > info[b"length"] else None
    # Redis 6 does not count them, so a history that has reached a limit is taken to be trimmed.
    is_full = info[b"length"] >= 500_000 or time.time_ns() - first_ns >= 89 * _DAY_NS
    return first_ns if is_full else None


def _redis_numbers(pruned_ns: int | None, batch: _Batch, replies: list[Any]) -> list[Command]:
    upgraded, days, horizon_ms = replies
    if not upgraded:  # else an earlier try has done this, before it deleted any of the history
        batch.numbers(days and int(days), pruned_ns, horizon_ms and int(horizon_ms) * 10**6)
    return []


def _read_of(key: str) -> Command:
    if key.startswith(f"{_ONE}session:"):
        return "HMGET", key, *_SESSION
    return ("HGETALL" if key.startswith(f"{_TWO}places:") else "GET"), key


def _redis_keys(keys: list[str], batch: _Batch, replies: list[Any]) -> list[Command]:
    # A scan can name a key twice.
    for key, reply in dict(zip(keys, replies, strict=True)).items():
        kind, _, name = key[len(_ONE) :].partition(":")
        if kind == "session" and reply[0]:
            saved_state = None if reply[4] is None else reply[4].decode()
            numbers = [json.loads(it) for it in (*reply[:4], *reply[5:])]
            batch.session(*json.loads(name), *numbers[:4], saved_state, *numbers[4:])
        elif kind == "budget" and reply:
            batch.account(name, max(0, int(reply)))
        elif kind == "send" and reply:
            batch.pending(name, reply)
        elif kind == "places":
            for session, position in zip(reply[::2], reply[1::2], strict=True):
                batch.position(name, session.decode(), position.decode())
    return [("DEL", key) for key in keys]


def _redis_charges(keys: list[bytes], batch: _Batch, replies: list[Any]) -> list[Command]:
    for value in filter(None, replies[0]):
        batch.charge(*json.loads(value))
    return [("HDEL", _CHARGES, *keys)]


def _redis_sends(batch: _Batch, replies: list[Any]) -> list[Command]:
    for entry_id, (_, send, *details) in replies[0]:
        fields, cost, no_baseline, estimated = json.loads(send)
        if details:
            more = json.loads(details[1])
            batch.closed(more[0] or f"old-{entry_id.decode()}", (*fields, cost, *more))
        else:  # format 1 has the row as it was before it was settled
            settled = Settlement(Session(), cost, bool(no_baseline), bool(estimated))
            batch.closed(f"old-{entry_id.decode()}", fields, settled)
    if replies[0]:
        return [("XDEL", _HISTORY, *(entry[0] for entry in replies[0]))]
    rest = "charge-times", "charges-by-send", "retention-days", "horizon-ms", "pending"
    return [*(("UNLINK", _TWO + name) for name in rest), ("DEL", _HISTORY)]
