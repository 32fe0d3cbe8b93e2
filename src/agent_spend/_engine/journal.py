"""Writes sends into the ledger, and says what each comes to there.

A charge goes in before the cost that counts it is worked out, because the ledger may have given
its key to another send.
"""

import time
from collections.abc import Callable, Sequence

from agent_spend._engine import shared_budgets
from agent_spend._engine.records import record_of, row_of
from agent_spend._engine.send import Send
from agent_spend._ledger import open_store
from agent_spend._ledger.entries import Charged, Closing, Entry, Open, Receipt, Recovered
from agent_spend._ledger.ledger import Ledger
from agent_spend._model.events import (
    FREE,
    Charge,
    Event,
    Nested,
    SendTotal,
    SessionTotal,
    Unmetered,
)
from agent_spend._model.notes import write_notes
from agent_spend._model.record import Record
from agent_spend._model.tally import Tally, less_nested, tally
from agent_spend._model.totals import Session, Settlement, settle


class Journal:
    def __init__(self) -> None:
        self._ledger: Ledger | None = None

    @property
    def ledger(self) -> Ledger:
        """Opened by the setting at its first use, and again after `close`."""
        self._ledger = self._ledger or Ledger(open_store())
        return self._ledger

    @property
    def is_open(self) -> bool:
        return self._ledger is not None

    def close(self, deadline: float) -> list[Recovered]:
        ledger, self._ledger = self._ledger, None
        return ledger.close(deadline) if ledger else []

    def session(self, runtime: str, session_id: str | None) -> Session | None:
        return self.ledger.session(runtime, session_id) if session_id else None

    def standing(self, send: Send) -> tuple[Tally, Settlement]:
        """What a send would come to if it were closed now."""
        found = self._tally(send)
        session = None if found.claim.first is None else self.session(*send.session)
        return found, settle(session, found.claim, time.time_ns() // 1000)

    def write(self, sends: Sequence[Send], shared: Callable[[Send], int]) -> list[Record | None]:
        """Each one's record, or None if another process has adopted it.

        `shared` gives the part of an open send's running total that other open sends show.
        """
        self._claim_keys([send for send in sends if _has_new_keys(send)])
        drafts = [self._draft(send, shared) for send in sends]
        entries: list[Entry] = []
        places = []
        for send, (entry, _, _) in zip(sends, drafts, strict=True):
            charges = [_charged(send)] if send.unwritten else []
            places.append(len(entries) + (len(charges) if send.ended else 0))
            entries += [*charges, entry] if send.ended else [entry, *charges]
        receipts = self.ledger.post(entries)
        return [
            _record(send, *draft, receipts[place])
            for send, draft, place in zip(sends, drafts, places, strict=True)
        ]

    def _claim_keys(self, sends: Sequence[Send]) -> None:
        """A send is opened first, so that its keys are never left with no send to finish."""
        entries: list[Entry] = []
        for send in sends:
            if send.record is None and send.inherited is None:
                row = row_of(send.ledger_id, send.started, tally([send.about]), time.time_ns())
                entries.append(Open(send.ledger_id, send.started.started_ns, row, _notes(send)))
            entries.append(_charged(send))
        by_id = {send.ledger_id: send for send in sends}
        for entry, receipt in zip(entries, self.ledger.post(entries) if sends else (), strict=True):
            send = by_id[entry.send_id]
            send.taken |= receipt.taken | receipt.expired
            send.watched |= receipt.watched
            if receipt.expired:
                send.add(Unmetered("no_baseline"))

    def _draft(
        self, send: Send, shared: Callable[[Send], int]
    ) -> tuple[Open | Closing, Tally, Settlement | None]:
        now_ns, started = time.time_ns(), send.started
        accounts = send.inherited or shared_budgets.accounts(send.shares())
        if send.ended:
            found = self._tally(send)
            row = row_of(send.ledger_id, started, found, now_ns)
            at_us = (now_ns if send.inherited is None else row.ended_ns) // 1000
            return (
                Closing(send.ledger_id, row, found.claim, at_us, _notes(send), accounts),
                found,
                None,
            )
        found, so_far = self.standing(send)
        if found.claim.first is not None and so_far.cost:
            so_far = so_far._replace(cost=max(found.claim.own or 0, so_far.cost - shared(send)))
        row = row_of(send.ledger_id, started, found, now_ns).settled(so_far)
        return Open(send.ledger_id, started.started_ns, row, _notes(send), accounts), found, so_far

    def _tally(self, send: Send) -> Tally:
        events = send.evidence.in_order()
        if taken := [f for f in events if isinstance(f, Charge) and f.key in send.taken]:
            events = [FREE if isinstance(f, Charge) and f.key in send.taken else f for f in events]
            events += _booked_by_others(send, taken, events)
        found = tally(events)
        found = found._replace(claim=found.claim._replace(began_us=send.started.started_ns // 1000))
        return less_nested(found, self.session(*send.session)) if found.nested else found


def _booked_by_others(send: Send, taken: list[Charge], events: list[Event]) -> list[Nested]:
    """A total includes the requests that an adopter, or a watcher, booked while the send ran."""
    own_total = any(isinstance(event, SendTotal) for event in events)
    if own_total and send.ledger_id != send.started.id:
        return [Nested(0, sum(charge.cost or 0 for charge in taken), certain=True)]
    watched = sum(charge.cost or 0 for charge in taken if charge.key in send.watched)
    if watched and (
        own_total or any(isinstance(f, SessionTotal) and not f.baseline_only for f in events)
    ):
        return [Nested(watched, 0, certain=True)]
    return []


def _has_new_keys(send: Send) -> bool:
    """Nobody else can have a key that was made from this send's own id."""
    return not all(key.startswith(send.ledger_id) for key in send.unwritten)


def _charged(send: Send) -> Charged:
    charges, send.unwritten = tuple(send.unwritten.values()), {}
    return Charged(send.ledger_id, charges)


def _notes(send: Send) -> str:
    return write_notes(send.started, send.evidence.others)


def _record(
    send: Send, entry: Open | Closing, found: Tally, so_far: Settlement | None, receipt: Receipt
) -> Record | None:
    if so_far is not None:
        so_far = so_far._replace(session=receipt.session or Session())
    settlement = so_far or receipt.settlement
    if receipt.lost or settlement is None:
        return None
    return record_of(send.started, found, entry.row, settlement)
