"""Writes sends into the ledger, and returns what each one costs there.

A send is written in one entry, with its new requests. If another send has one of their keys, the
ledger refuses the entry, and it is written again without that request.
"""

import time
from collections.abc import Callable, Sequence
from functools import reduce
from typing import NamedTuple

from agent_spend._engine import shared_budgets
from agent_spend._engine.send import TrackedSend
from agent_spend._ledger import open_store
from agent_spend._ledger.entries import Closing, Destination, Open, Receipt, Row, WrittenLate
from agent_spend._ledger.ledger import Ledger
from agent_spend._model.events import (
    FREE,
    Charge,
    Ended,
    Event,
    Nested,
    Numbered,
    SendTotal,
    SessionTotal,
    Started,
)
from agent_spend._model.record import UNKNOWN_MODEL, Record, Tokens, split
from agent_spend._model.send_events import write_notes
from agent_spend._model.tally import Tally, less_nested, parts_of, tally
from agent_spend._model.totals import Session, Settlement, settle


class _Draft(NamedTuple):
    entry: Open | Closing
    found: Tally
    so_far: Settlement | None = None
    """The cost of a send that is still open."""


class LedgerWriter:
    """Opens the ledger, and writes sends into it. Only the worker calls it."""

    def __init__(self) -> None:
        self._ledger: Ledger | None = None
        self.destination: Destination | None = None
        """Where this process exports. It is stored with each send."""

    @property
    def ledger(self) -> Ledger:
        """The ledger that the setting names. It is opened at first use, and again after `close`."""
        ledger = self._ledger = self._ledger or Ledger(open_store())
        ledger.destination = self.destination
        return ledger

    @property
    def is_open(self) -> bool:
        return self._ledger is not None

    def drain(self, deadline: float) -> list[WrittenLate]:
        return self._ledger.drain(deadline) if self._ledger else []

    def close(self, deadline: float) -> list[WrittenLate]:
        ledger, self._ledger = self._ledger, None
        return ledger.close(deadline) if ledger else []

    def session(self, runtime: str, session_id: str | None) -> Session | None:
        return self.ledger.session(runtime, session_id) if session_id else None

    def cost_so_far(self, send: TrackedSend) -> tuple[Tally, Settlement]:
        """Return what a send would cost if it were closed now."""
        found = self._tally(send)
        session = None if found.unsettled.first is None else self.session(*send.session)
        return found, settle(session, found.unsettled, time.time_ns() // 1000)

    def write(
        self, sends: Sequence[TrackedSend], shared: Callable[[TrackedSend], int]
    ) -> list[Record | None]:
        """Return each send's record, or None for one that another process has adopted.

        `shared` gives the part of an open send's running total that other open sends show.
        """
        records: dict[TrackedSend, Record | None] = {}
        while left := [send for send in sends if send not in records]:
            drafts = [self._draft(send, shared) for send in left]
            receipts = self.ledger.post([draft.entry for draft in drafts])
            for send, draft, receipt in zip(left, drafts, receipts, strict=True):
                if not receipt.again:
                    send.unwritten, records[send] = {}, _record(send, draft, receipt)
                send.taken |= receipt.taken
                send.watched |= receipt.watched
        return [records[send] for send in sends]

    def _draft(self, send: TrackedSend, shared: Callable[[TrackedSend], int]) -> _Draft:
        now_ns, started, send_id = time.time_ns(), send.started, send.ledger_id
        destination = Destination() if started.origin == "history" else self.destination
        common = (
            write_notes(started, [Numbered(0, send.info), *send.events.others]),
            send.inherited or shared_budgets.accounts(send.budgets()),
            tuple(charge for key, charge in send.unwritten.items() if key not in send.taken),
            destination,
        )
        if send.ended:
            found = self._tally(send)
            row = _row_of(send_id, started, found, now_ns)
            at_us = (now_ns if send.inherited is None else row.ended_ns) // 1000
            return _Draft(
                Closing(send_id, row, found.unsettled, at_us, *common, _unpriced(found)), found
            )
        found, so_far = self.cost_so_far(send)
        if found.unsettled.first is not None and so_far.cost:
            so_far = so_far._replace(cost=max(found.unsettled.own or 0, so_far.cost - shared(send)))
        row = _row_of(send_id, started, found, now_ns).settled(so_far)
        return _Draft(Open(send_id, started.started_ns, row, *common), found, so_far)

    def _tally(self, send: TrackedSend) -> Tally:
        events = send.events.in_order() if send.ended or send.taken else send.events.summed()
        events.insert(0, send.info)
        if send.taken:
            taken = [it for it in events if isinstance(it, Charge) and it.key in send.taken]
            events = [FREE if isinstance(e, Charge) and e.key in send.taken else e for e in events]
            events += _recorded_by_others(send, taken, events)
        found = tally(events)
        found = found._replace(
            unsettled=found.unsettled._replace(began_us=send.started.started_ns // 1000)
        )
        return less_nested(found, self.session(*send.session)) if found.nested else found


def _recorded_by_others(
    send: TrackedSend, taken: list[Charge], events: list[Event]
) -> list[Nested]:
    """Return what to take off a total for the requests that an adopter or a watcher recorded."""
    own_total = any(isinstance(event, SendTotal) for event in events)
    if own_total and send.ledger_id != send.started.id:
        return [Nested(0, sum(charge.cost or 0 for charge in taken), certain=True)]
    watched = sum(charge.cost or 0 for charge in taken if charge.key in send.watched)
    if watched and (
        own_total or any(isinstance(it, SessionTotal) and not it.baseline_only for it in events)
    ):
        return [Nested(watched, 0, certain=True)]
    return []


def _unpriced(found: Tally) -> tuple[tuple[str, str | None], ...]:
    """Return the models that had no price, unless a total has made the send's cost whole."""
    requests = found.requests if found.reason else ()
    main = found.info.model or UNKNOWN_MODEL
    return tuple(
        {(it.model or main, it.tier) for it in requests if it.unpriced and it.cost is None}
    )


def _record(send: TrackedSend, draft: _Draft, receipt: Receipt) -> Record | None:
    so_far = draft.so_far and draft.so_far._replace(session=receipt.session or Session())
    settlement = so_far or receipt.settlement
    if receipt.lost or settlement is None:
        return None
    return _record_of(send.started, draft.found, draft.entry.row, settlement)


def _row_of(send_id: str, started: Started, found: Tally, now_ns: int) -> Row:
    """Return a send's row. One that is still open is described as if it had died now."""
    ended_ns = found.ended.at_ns if found.ended else now_ns
    return Row(
        ended_ns=ended_ns,
        runtime=started.runtime,
        session_id=found.info.session_id,
        phase=started.phase,
        labels=started.labels,
        weights=found.weights,
        outcome=found.ended.outcome if found.ended else "died",
        unprompted=started.unprompted,
        reason=found.reason or (None if found.ended else "no_result"),
        estimated=found.estimated,
        send_id=send_id,
        billing=found.info.billing or started.billing,
        provider=found.info.provider,
        parts=parts_of(found, started.started_ns, ended_ns),
        project=found.info.project or None,
        branch=found.info.branch or None,
    )


def _record_of(started: Started, found: Tally, row: Row, settlement: Settlement) -> Record:
    row, ended = row.settled(settlement), found.ended or Ended("died")
    spent = None if row.session_id is None or settlement.in_doubt else settlement.session.spent
    failed = row.outcome in ("failed", "died")
    return Record(
        runtime=row.runtime,
        session_id=row.session_id,
        model=found.info.model,
        provider=found.info.provider,
        outcome=row.outcome,
        error_type=ended.error_type or (row.outcome if failed else None),
        reason=row.reason,
        cost=row.cost,
        estimated=row.estimated or (settlement.no_baseline and found.fallback_estimated),
        cost_by_model={} if row.cost is None else split(row.cost, row.weights),
        tokens_by_model=found.tokens,
        tokens=reduce(Tokens.plus, found.tokens.values()) if found.tokens else None,
        session_cost=spent if spent or row.cost is not None else None,
        reported_total=found.unsettled.last,
        unprompted=row.unprompted,
        phase=row.phase,
        labels=row.labels,
        started_ns=started.started_ns,
        ended_ns=row.ended_ns,
        stopped_by=ended.stopped_by,
        traced_elsewhere=bool(found.info.traced_elsewhere),
        billing=row.billing,
    )
