"""Deletes the detail that is past its retention. The totals and the keys of requests stay.

Any process may prune, so the ledger remembers the retention. A process that lacks the setting, or
has a lower one, must not delete the year that another asked for.
"""

import os
import re
import time
from collections import defaultdict
from itertools import islice, takewhile
from typing import NamedTuple

from agent_spend._base.guard import logger, warn_once
from agent_spend._base.labels import unquoted
from agent_spend._ledger import store as layout
from agent_spend._ledger.entries import Undelivered
from agent_spend._ledger.posting import Posting, Selection, Snapshot
from agent_spend._ledger.store import Fetched, Store, Writes
from agent_spend._model.budgets import money
from agent_spend._model.encoding import decode, encode

SETTING = "AGENT_SPEND_RETENTION_DAYS"
DEFAULT_DAYS, MAX_DAYS = 90, 400
MAX_SENDS = 500_000
"""For each 90 days of the retention."""
MAX_SENDS_IN_MEMORY = 10_000
MAX_UNDELIVERED = 100_000
AT_ONCE = 500
"""Other processes wait while records are deleted."""

# The names of numbers in the store.
DAYS = "retention-days"
PRUNED_UNTIL = "pruned-until-ns"
"""Sends that ended at or before this time may be left only in the totals."""
LOST_UNTIL = "lost-until-ns"
"""Sends up to this time may be missing from the totals too, because an old release pruned them."""
KEYS_LOST_UNTIL = "keys-lost-until-ns"
"""Requests up to this time may be in the totals although an old release pruned their keys."""

_DAY_US = 86_400 * 10**6
_GAVE_UP = (
    "agent-spend: gave up delivering sends to %s (%d, costing %s), because they have waited too"
    " long; reports and budgets still count them"
)


class Setting(NamedTuple):
    days: int
    shorten: bool


def read(setting: str) -> Setting | None:
    """Parse the setting. Raise `ValueError`."""
    if not (typed := unquoted(setting).lower()):
        return None
    found = re.fullmatch(r"(\d{1,9}) *(?:d|days?)?( +shorten)?", typed)
    if not found or not 1 <= int(found[1]) <= MAX_DAYS:
        raise ValueError(f"{SETTING} must be 1 to {MAX_DAYS} days, not {setting!r:.40}")
    return Setting(int(found[1]), bool(found[2]))


def days(store: Store) -> int:
    """Return how long the detail is kept, once this process has written to the ledger."""
    return _to_remember(store.number(DAYS)) or DEFAULT_DAYS


def prune(store: Store) -> bool:
    """Delete a little of what is too old or too much. Return True if there may be more."""
    remembered = store.number(DAYS)
    if (kept_days := _to_remember(remembered)) != remembered:
        store.put(layout.NUMBERS, DAYS, kept_days)
    kept_days = kept_days or DEFAULT_DAYS
    most = MAX_SENDS * max(kept_days, DEFAULT_DAYS) // DEFAULT_DAYS
    most = MAX_SENDS_IN_MEMORY if store.in_memory else most
    stale_us = _trusted_time_us(store) - kept_days * _DAY_US
    deleted = [
        _give_up(store, stale_us),
        _delete(store, layout.MARKERS, time.time_ns() // 1000, most),
        *(
            _delete(store, table, stale_us, most)
            for table in (layout.SENDS, layout.SESSIONS, layout.UNPRICED, layout.GIVEN_UP)
        ),
    ]
    store.compact()
    return max(deleted) >= AT_ONCE


def _to_remember(remembered: int | None) -> int | None:
    try:
        asked = read(os.environ.get(SETTING, ""))
    except ValueError as error:
        warn_once("retention", "%s; it is ignored", str(error))
        return remembered
    if asked is None:
        return remembered
    if remembered is None or asked.days >= remembered or asked.shorten:
        return asked.days
    message = "the ledger goes on keeping %d days; to drop what is older, set %s='%d shorten'"
    warn_once("retention", message, remembered, SETTING, asked.days)
    return remembered


def _trusted_time_us(store: Store) -> int:
    """Return a time that has surely passed: when the newest send ended that is a day old.

    So a clock that jumps ahead ages nothing, unless it stays there for a day.
    """
    return store.newest(layout.SENDS, time.time_ns() // 1000 - _DAY_US) or 0


def _due(store: Store, table: str, stale_us: int, most: int) -> list[tuple[str, int, bytes]]:
    """Return the oldest records that are stale, or beyond the newest `most`."""
    excess = store.count(table) - most
    oldest = store.scan(table, 0, layout.END_OF_TIME_NS // 1000 if excess > 0 else stale_us)
    due = takewhile(lambda it: it[0] < excess or it[1][1] <= stale_us, enumerate(oldest))
    return [record for _, record in islice(due, AT_ONCE)]


def _delete(store: Store, table: str, stale_us: int, most: int) -> int:
    if not (due := _due(store, table, stale_us, most)):
        return 0
    horizon = layout.NUMBERS, PRUNED_UNTIL
    addresses = [(table, key) for key, _, _ in due]
    if table == layout.SENDS:
        addresses += [horizon, *((layout.PENDING, key) for key, _, _ in due)]

    def delete(found: Fetched) -> Writes:
        unchanged = [key for key, _, value in due if found.records.get((table, key)) == value]
        writes = Writes(dict.fromkeys((table, key) for key in unchanged))
        if table == layout.SENDS:
            # A pending send keeps its requests. Its row comes back when it is delivered.
            finished = (key for key in unchanged if (layout.PENDING, key) not in found.records)
            writes.emptied = list(map(layout.requests, finished))
            until_ns = min(due[-1][1] * 1000 + 999, time.time_ns())
            before_ns = decode(found.records.get(horizon, b""), int) or 0
            writes.records[horizon] = encode(max(before_ns, until_ns)), None
        return writes

    store.transact(addresses, delete)
    return len(due)


def _give_up(store: Store, stale_us: int) -> int:
    """Stop waiting to deliver the oldest pending sends, and record how much that was."""
    due = [key for key, _, _ in _due(store, layout.UNDELIVERED, stale_us, MAX_UNDELIVERED)]
    stale = [it.send_id for it in store.open_sends() if it.row.ended_ns // 1000 <= stale_us]
    due += store.orphans([layout.OPEN]).keys() & stale if stale else ()
    if not due:
        return 0

    def finish(snapshot: Snapshot) -> dict[tuple[str, str], list[int]]:
        posting, costs = Posting(snapshot, ""), defaultdict(list)
        for send_id, send in list(snapshot.sends.items()):
            if send.pending:
                posting.finish(send_id)
                costs[(send.destination or layout.UNKNOWN)[:2]].append(send.row.cost or 0)
        return costs

    for (endpoint, name), costs in store.update("", Selection(tuple(due)), finish)[1].items():
        if endpoint:
            logger().warning(_GAVE_UP, name, len(costs), money(sum(costs)))
            given_up = Undelivered(endpoint, name, 0, 0, len(costs), sum(costs))
            store.put(layout.GIVEN_UP, os.urandom(6).hex(), given_up)
    return len(due)
