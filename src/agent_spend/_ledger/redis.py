"""Stores a ledger in Redis, for processes on many machines.

A table is a hash, with a sorted set for its times. A bucket of the totals is a hash too. None of
them expires, so a server that evicts only expiring keys leaves the ledger alone.
"""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Sequence
from itertools import chain
from typing import Any

from agent_spend._ledger import store
from agent_spend._ledger.redis_server import TAG, Command, RedisServer
from agent_spend._ledger.store import FORMAT, Address, Fetched, Store, StoreError, Total, Writes
from agent_spend._ledger.totals import Cell, Figures
from agent_spend._model.encoding import decode, encode

_PREFIX = f"{TAG}{FORMAT}:"
_NEWER_FORMAT = f"{TAG}format"  # a later release sets it when it has upgraded the ledger
_OLDER_FORMATS = f"{TAG}1:sends", f"{TAG}2:pending"
_AT_ONCE = 1000  # Lua takes a limited number of arguments


class RedisStore(Store):
    remote = True

    def __init__(self, url: str, upgrade: Callable[[RedisServer], None]) -> None:
        self._server, self._upgrade = RedisServer(url), upgrade
        self._is_current = False

    @property
    def server(self) -> RedisServer:
        """The server, once its ledger is in this release's format."""
        if not self._is_current:
            checks = [("GET", _NEWER_FORMAT), *(("EXISTS", key) for key in _OLDER_FORMATS)]
            newer, *older = self._server.run(checks)
            if newer:
                raise StoreError("Redis: the ledger's format needs a newer agent-spend")
            if any(older):
                self._upgrade(self._server)
            self._is_current = True
        return self._server

    def fetch(self, addresses: Sequence[Address], cells: Sequence[Cell] = ()) -> Fetched:
        reads = _Reads(addresses, cells)
        return reads.found(self.server.run(reads.commands))

    def transact(
        self,
        addresses: Sequence[Address],
        rule: Callable[[Fetched], Writes],
        cells: Sequence[Cell] = (),
        owner: str | None = None,
    ) -> None:
        # This comes first: a server that is out of memory refuses only a script's first write.
        lease = "SET", _lease(owner or ""), 1, "PX", round(store.LEASE_SECONDS * 1000)
        if not owner:
            lease = "SET", f"{_PREFIX}written", 1, "PX", 1
        reads = _Reads(addresses, cells)
        self.server.change(reads.commands, lambda it: [lease, *commands_for(rule(reads.found(it)))])

    def tables(self, names: Sequence[str]) -> list[dict[str, bytes]]:
        return [dict(_pairs(it)) for it in self.server.run([("HGETALL", table(n)) for n in names])]

    def scan(self, table: str, since_us: int, until_us: int) -> Iterator[tuple[str, int, bytes]]:
        read = 0  # how many records of the time `since_us` have been read
        while True:
            bounds = since_us, until_us, "WITHSCORES", "LIMIT", read, _AT_ONCE
            (flat,) = self.server.run([("ZRANGEBYSCORE", _times(table), *bounds)])
            if not (times := [(key, int(float(at))) for key, at in _pairs(flat)]):
                return
            values = self.fetch([(table, key) for key, _ in times]).records
            yield from (
                (key, at, values[table, key]) for key, at in times if (table, key) in values
            )
            last = times[-1][1]
            read, since_us = read * (last == since_us) + sum(at == last for _, at in times), last

    def newest(self, table: str, until_us: int) -> int | None:
        bounds = until_us, 0, "WITHSCORES", "LIMIT", 0, 1
        (flat,) = self.server.run([("ZREVRANGEBYSCORE", _times(table), *bounds)])
        return int(float(flat[1])) if flat else None

    def count(self, table: str) -> int:
        return int(self.server.run([("ZCARD", _times(table))])[0])

    def buckets(self, names: Sequence[str]) -> list[list[Total]]:
        found = self.server.run([("HGETALL", _bucket(name)) for name in names])
        return [[(series, _figures(value)) for series, value in _pairs(it)] for it in found]

    def dead(self, owners: Collection[str]) -> set[str]:
        leases = self.server.run([("EXISTS", _lease(owner)) for owner in owners])
        return {owner for owner, alive in zip(owners, leases, strict=True) if not alive}

    def release(self, owner: str) -> None:
        self.server.run([("DEL", _lease(owner))])

    def progress(self) -> object:
        return self._server.conflicts  # there is no lock: each conflict is another's success

    def close(self) -> None:
        self._server.close()


def commands_for(writes: Writes) -> Iterator[Command]:
    """Yield the commands. A script that fails is not rolled back, so the totals come last: a retry
    finds the sends recorded, and does not add them again."""
    for (name, key), record in writes.records.items():
        yield ("HSET", table(name), key, record[0]) if record else ("HDEL", table(name), key)
        if record and record[1] is not None:
            yield "ZADD", _times(name), record[1], key
        elif name in store.TIMED:
            yield "ZREM", _times(name), key
    for name in writes.emptied:
        yield "DEL", table(name)
    for (bucket, series), figures in writes.totals.items():
        yield "HADD", _bucket(bucket), series, encode(figures)


class _Reads:
    """The commands that read some records and totals, one or a few for each hash."""

    def __init__(self, addresses: Sequence[Address], cells: Sequence[Cell]) -> None:
        self._records, self._totals = _by_hash(addresses), _by_hash(cells)
        self.commands: list[Command] = [
            *(("HMGET", table(name), *keys) for name, keys in self._records),
            *(("HMGET", _bucket(name), *keys) for name, keys in self._totals),
        ]

    def found(self, replies: list[Any]) -> Fetched:
        values = chain.from_iterable(replies)
        records, totals = (
            {(name, key): it for name, keys in hashes for key in keys if (it := next(values))}
            for hashes in (self._records, self._totals)
        )
        return Fetched(records, {cell: _figures(value) for cell, value in totals.items()})


def _by_hash(fields: Sequence[tuple[str, str]]) -> list[tuple[str, list[str]]]:
    hashes = defaultdict(list)
    for name, key in fields:
        hashes[name].append(key)
    return [
        (name, keys[at : at + _AT_ONCE])
        for name, keys in hashes.items()
        for at in range(0, len(keys), _AT_ONCE)
    ]


def _pairs(flat: list[bytes]) -> Iterator[tuple[str, bytes]]:
    return zip((key.decode(errors="replace") for key in flat[::2]), flat[1::2], strict=True)


def _figures(value: bytes) -> Figures:
    if (figures := decode(value, Figures)) is None:
        raise StoreError("Redis: a value of the ledger is damaged")
    return figures


def table(name: str) -> str:
    return _PREFIX + name


def _times(name: str) -> str:
    return f"{_PREFIX}{name}:times"


def _bucket(name: str) -> str:
    return f"{_PREFIX}totals:{name}"


def _lease(owner: str) -> str:
    return f"{_PREFIX}owner:{owner}"
