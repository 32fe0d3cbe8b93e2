"""A ledger that lasts as long as the process."""

import time
from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import islice
from operator import attrgetter
from typing import TypeVar

from agent_spend._base.recent import Recent
from agent_spend._ledger import retention
from agent_spend._ledger.entries import Open, Row
from agent_spend._ledger.page import Booked, Changes, Credit, Kept, Page, SessionKey, Wanted
from agent_spend._ledger.store import COSTS, Values
from agent_spend._model.events import Numbered
from agent_spend._model.totals import Session

T = TypeVar("T")

MAX_SESSIONS = 100_000
MAX_SENDS = 10_000
MAX_CHARGES = 50_000


class MemoryStore:
    """Keeps the sessions and accounts that were used last, and the newest sends and charges."""

    remote = leased = False

    def __init__(self) -> None:
        self.untidy = False
        self._alive: set[str] = set()
        self._pending: dict[str, Kept] = {}
        self._finished: Recent[str, Kept] = Recent(MAX_SENDS)
        self._sessions: Recent[SessionKey, Session] = Recent(MAX_SESSIONS)
        self._accounts: Recent[str, int] = Recent(MAX_SESSIONS)
        self._charges: OrderedDict[str, Booked] = OrderedDict()
        self._rows: deque[Row] = deque()
        self._places: defaultdict[str, dict[str, str]] = defaultdict(dict)
        self._rows_written = self._horizon_ns = 0
        self._pruned_until: int | None = None

    def read(self, wanted: Wanted) -> Page:
        sends = ((it, self._pending.get(it) or self._finished.get(it)) for it in wanted.sends)
        return Page(
            {send_id: kept for send_id, kept in sends if kept},
            {key: self._sessions[key] for key in wanted.sessions if key in self._sessions},
            {key: self._charges[key] for key in wanted.charges if key in self._charges},
            self._horizon_ns,
        )

    def update(self, owner: str, wanted: Wanted, rule: Callable[[Page], T]) -> T:
        self._alive.add(owner)
        page = self.read(wanted)
        result = rule(page)
        self._write(page.changes)
        return result

    def _write(self, changes: Changes) -> None:
        for send_id, kept in changes.sends.items():
            if kept.pending:
                self._pending[send_id] = kept
            else:
                self._pending.pop(send_id, None)
                self._finished.put(send_id, kept)
        for key, session in changes.sessions.items():
            self._sessions.put(key, session)
        for name, credit in changes.accounts.items():
            self._accounts.put(name, max(0, self._accounts.get(name, 0) + credit.amount))
        self._charges.update(changes.charges)
        self.untidy |= bool(changes.charges) and len(self._charges) > MAX_CHARGES
        self._rows.extend(changes.rows.values())
        self._rows_written += len(changes.rows)
        while len(self._rows) > MAX_SENDS:
            self._pruned_until = max(self._pruned_until or 0, self._rows.popleft().ended_ns)

    def touch(self, owner: str | None = None) -> None:
        """Memory always takes writes."""

    def progress(self) -> object:
        return self._rows_written

    def spent(self, accounts: Sequence[str]) -> list[int | None]:
        return [self._accounts.get(account) for account in accounts]

    def start_accounts(self, amounts: Mapping[str, Credit]) -> None:
        for name, credit in amounts.items():
            self._accounts.put(name, self._accounts.get(name, credit.amount))

    def costs_after(self, cursor: int | None, since_ns: int) -> tuple[int, list[Values]]:
        newer = islice(reversed(self._rows), self._rows_written - (cursor or 0))
        return self._rows_written, list(map(attrgetter(*COSTS), newer))

    def orphans(self, limit: int) -> dict[str, str]:
        owners = ((send_id, kept.owner) for send_id, kept in self._pending.items())
        return dict(islice((pair for pair in owners if pair[1] not in self._alive), limit))

    def charges_of(self, send_ids: Sequence[str]) -> dict[str, list[Numbered]]:
        found: dict[str, list[Numbered]] = {send_id: [] for send_id in send_ids}
        for send_id, place, charge in self._charges.values():
            if send_id in found:
                found[send_id].append(Numbered(place, charge))
        return found

    def open_sends(self) -> list[Open]:
        found = (kept.as_open(send_id) for send_id, kept in self._pending.items())
        return sorted(filter(None, found), key=attrgetter("started_ns"))

    def history(self, since_ns: int, until_ns: int) -> Iterator[Row]:
        return (row for row in tuple(self._rows) if since_ns <= row.ended_ns < until_ns)

    def columns(self, names: Sequence[str], since_ns: int, until_ns: int) -> Iterator[Values]:
        return map(attrgetter(*names), self.history(since_ns, until_ns))

    def retention_days(self) -> int:
        return retention.days(None)

    def pruned_until(self) -> int | None:
        return self._pruned_until

    def places(self, folder: str) -> dict[str, str]:
        return dict(self._places[folder])

    def keep_places(
        self, folder: str, places: Mapping[str, str | None], *, only_new: bool = False
    ) -> None:
        kept = self._places[folder]
        merged = {**places, **kept} if only_new else {**kept, **places}
        self._places[folder] = {name: it for name, it in merged.items() if it is not None}

    def prune(self) -> None:
        self.untidy, now_ns = False, time.time_ns()
        for key in list(islice(self._charges, max(0, len(self._charges) - MAX_CHARGES))):
            send_id, _, charge = self._charges[key]
            if send_id in self._pending or charge.at_ns > now_ns:
                self._charges.move_to_end(key)
            else:
                del self._charges[key]
                self._horizon_ns = max(self._horizon_ns, charge.at_ns)

    def resign(self, owner: str) -> None:
        self._alive.discard(owner)

    def close(self) -> None:
        """There is nothing to let go of."""
