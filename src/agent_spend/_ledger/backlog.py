"""The entries that a store could not take yet, and what they will add to its accounts."""

from collections import Counter
from collections.abc import Hashable, Iterator
from itertools import islice
from typing import NamedTuple, TypeVar

from agent_spend._base.guard import warn_once
from agent_spend._ledger.entries import Charged, Closing, Counted, Entry, Exported, Open, Row
from agent_spend._ledger.page import SessionKey, charges_in, session_key
from agent_spend._model.events import Numbered
from agent_spend._model.totals import Settlement

K = TypeVar("K", bound=Hashable)

MAX_SENDS = 10_000
MAX_CHARGES = 100_000


class Answered(NamedTuple):
    """What the engine was told of a `Closing` that waits."""

    settlement: Settlement
    row: Row


class _Send:
    """All that waits of one send. A newer entry replaces an older one of its kind."""

    def __init__(self, send_id: str, written: Open | None) -> None:
        self.id = send_id
        self.written = written
        """The `Open` that the store's accounts hold already."""
        self.latest: dict[type, Entry] = {}
        self.charges: dict[str, Numbered] = {}
        self.answered: Answered | None = None

    def entries(self) -> list[Entry]:
        charged = {Charged: Charged(self.id, tuple(self.charges.values()))} if self.charges else {}
        found = self.latest | charged
        return [found[it] for it in (Open, Charged, Closing, Counted, Exported) if it in found]

    def owed(self) -> Iterator[tuple[str, int]]:
        closing, opening = self.latest.get(Closing), self.latest.get(Open)
        if isinstance(closing, Closing) and self.answered:
            yield from ((it.name, it.amount(self.answered.row)) for it in closing.accounts)
        elif isinstance(opening, Open):
            yield from ((it.name, it.held(opening.row)) for it in opening.accounts)
        else:
            return
        if written := self.written:
            yield from ((it.name, -it.held(written.row)) for it in written.accounts)


class Backlog:
    """Sends are written whole, and those that are closed in the order in which they closed."""

    def __init__(self) -> None:
        self._sends: dict[str, _Send] = {}
        self._charges = 0
        self.sessions: Counter[SessionKey] = Counter()
        """How many closed sends each session has here."""
        self.owed: Counter[str] = Counter()
        """What the entries are known to add to each account."""
        self.dropped_sends = self.dropped_cost = 0

    def __len__(self) -> int:
        return len(self._sends)

    def add(self, entry: Entry, written: Open | None, answered: Answered | None = None) -> None:
        send = self._sends.get(entry.send_id) or _Send(entry.send_id, written)
        self._sends[send.id] = send
        self._count(send, -1)
        if isinstance(entry, Charged):
            for key, (_, place, charge) in charges_in(entry):
                first, known = send.charges.get(key, (place, charge))
                fuller = isinstance(known, type(charge)) and known.fullness >= charge.fullness
                send.charges[key] = Numbered(min(first, place), known if fuller else charge)
        elif send.answered is None or not isinstance(entry, Open | Closing):
            send.latest[type(entry)] = entry
            if answered:
                send.answered = answered
                self._sends[send.id] = self._sends.pop(send.id)
        self._count(send, 1)
        while len(self._sends) > MAX_SENDS or self._charges > MAX_CHARGES:
            message = "more than %d sends or %d requests wait for the ledger; the oldest will be"
            warn_once("backlog", f"{message} missing from it", MAX_SENDS, MAX_CHARGES)
            self._drop(next(iter(self._sends.values())))

    def answered(self, send_id: str) -> Answered | None:
        send = self._sends.get(send_id)
        return send.answered if send else None

    def oldest(self, sends: int) -> list[Entry]:
        return [entry for send in islice(self._sends.values(), sends) for entry in send.entries()]

    def remove(self, send_id: str) -> None:
        if send := self._sends.pop(send_id, None):
            self._count(send, -1)

    def drop_all(self) -> None:
        for send in list(self._sends.values()):
            self._drop(send)

    def _drop(self, send: _Send) -> None:
        self.remove(send.id)
        opening = send.latest.get(Open)
        if send.answered or isinstance(opening, Open):
            self.dropped_sends += 1
        if send.answered:
            self.dropped_cost += send.answered.row.cost or 0
            # It is still owed, or a long fault would hand a budget its money back.
            for name, amount in send.owed() if len(self.owed) <= 2 * MAX_SENDS else ():
                _add(self.owed, name, amount)
        elif isinstance(opening, Open):
            self.dropped_cost += opening.row.cost or 0

    def _count(self, send: _Send, sign: int) -> None:
        self._charges += sign * len(send.charges)
        if send.answered and (key := session_key(send.answered.row)):
            _add(self.sessions, key, sign)
        for name, amount in send.owed():
            _add(self.owed, name, sign * amount)


def _add(counter: Counter[K], key: K, amount: int) -> None:
    counter[key] += amount
    if not counter[key]:
        del counter[key]
