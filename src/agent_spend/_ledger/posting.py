"""What each entry does to the ledger. This is the only copy of the rule, and it does no I/O."""

from collections.abc import Collection

from agent_spend._ledger.entries import (
    Closing,
    Counted,
    Entry,
    Open,
    Receipt,
    is_watched,
)
from agent_spend._ledger.page import (
    Page,
    SessionKey,
    StoredSend,
    Unpriced,
    budget_scopes,
    charges_in,
    hooked_key,
    session_key,
    shared_keys,
)
from agent_spend._model.totals import Session, Settlement, settle

_CLOCK_SLACK_NS = 600 * 10**9
_LEFT_TO_WATCHERS_NS = 86_400 * 10**9
_MAX_UNPRICED = 20


class Posting:
    """Applies one owner's entries to a page.

    The `restored` sessions are those that the store had lost, and that came from memory.
    """

    def __init__(
        self, page: Page, owner: str, now_ns: int, restored: Collection[SessionKey] = ()
    ) -> None:
        self._page, self._owner, self._now_ns = page, owner, now_ns
        self._restored = set(restored)
        self._refused: set[object] = set()  # sends and sessions whose entries must stay in order

    def post(self, entry: Entry) -> Receipt:
        send = self._page.sends.get(entry.send_id)
        if send is not None and send.owner != self._owner:
            return Receipt(lost=True)
        if isinstance(entry, Open | Closing):
            if send is None and entry.send_id in self._page.holders:
                return Receipt(lost=True)  # a watched turn that was recorded, and then pruned
            return self._write(entry, send) if send is None or send.is_open else self._repeat(send)
        if send is not None and send.pending:
            if isinstance(entry, Counted):
                self._store(entry.send_id, send._replace(mark=entry.mark))
            else:
                self.finish(entry.send_id)
        return Receipt()

    def adopt(self, send_id: str, dead_owner: str, *, as_watcher: bool) -> StoredSend | None:
        """Takes over a send. Returns None if another adopter came first, or it is finished.

        A watched turn goes on without its watcher, so for a day it is left to the next watcher.
        That one exports it as its own.
        """
        send = self._page.sends.get(send_id)
        if send is None or not send.pending or send.owner not in (dead_owner, self._owner):
            return None
        is_recent = send.row.ended_ns > self._now_ns - _LEFT_TO_WATCHERS_NS
        if send.is_open and is_watched(send_id) and is_recent and not as_watcher:
            return None
        self._store(send_id, send._replace(owner=self._owner, adopted=not as_watcher))
        return send

    def finish(self, send_id: str) -> None:
        """Ends a send's time as a pending one. If it is open, it is closed with its cost so far."""
        send = self._page.sends[send_id]
        if send.is_open:
            self._page.changes.totals.add_open(send.row, send.accounts, -1)
            self._page.changes.totals.add_closed(send.row, send.accounts)
        self._store(send_id, StoredSend(send.owner, send.row))

    def _write(self, entry: Open | Closing, before: StoredSend | None) -> Receipt:
        page, key = self._page, session_key(entry.row)
        keys = shared_keys(entry)
        taken = frozenset(it for it in keys if page.holders.get(it, entry.send_id) != entry.send_id)
        if not entry.late and (taken or (key or entry.send_id) in self._refused):
            self._refused.add(key or entry.send_id)
            watched = frozenset(it for it in taken if is_watched(page.holders[it]))
            return Receipt(again=True, taken=taken, watched=watched)
        for new in (it for it in keys if it not in page.holders):
            page.holders[new] = page.changes.holders[new] = entry.send_id
        for charge_key, place, charge in charges_in(entry):
            if charge_key not in taken:
                page.changes.charges[entry.send_id, place] = charge
        send = StoredSend(self._owner, entry.row, True, 0, entry.notes, entry.accounts)
        send = send._replace(destination=entry.destination)
        if before is not None:
            page.changes.totals.add_open(before.row, before.accounts, -1)
            destination = before.destination if before.adopted else entry.destination
            send = send._replace(mark=before.mark, adopted=before.adopted, destination=destination)
        if isinstance(entry, Closing):
            return Receipt(settlement=self._close(entry, send))
        page.changes.totals.add_open(entry.row, entry.accounts)
        self._store(entry.send_id, send._replace(started_ns=entry.started_ns))
        return Receipt(session=self._session(key))

    def _close(self, entry: Closing, send: StoredSend) -> Settlement:
        page, key = self._page, session_key(entry.row)
        settlement = settle(self._session(key), entry.claim, entry.at_us, entry.late)
        if key in self._restored and entry.claim.first is not None:
            # Another process may have moved the baseline before the store lost it.
            settlement = settlement._replace(estimated=True)
        row = entry.row.settled(settlement)
        if key is not None:
            self._restored.discard(key)
            session = settlement.session
            if row.billing == "subscription":
                session = session._replace(subscription=session.subscription + (row.cost or 0))
            page.sessions[key] = page.changes.sessions[key] = session
            if entry.claim.last is not None and not is_watched(entry.send_id):
                page.changes.holders[hooked_key(key[1])] = ""
        page.changes.totals.add_closed(row, entry.accounts)
        if entry.unpriced:
            self._note_unpriced(entry)
        closed = send._replace(row=row, settlement=settlement)
        is_exported = send.destination is None or send.destination.endpoint
        self._store(entry.send_id, closed if is_exported else StoredSend(send.owner, row))
        return settlement

    def _repeat(self, send: StoredSend) -> Receipt:
        """Answers an entry for a send that is closed already."""
        row = send.row
        session = self._session(session_key(row))
        no_baseline = row.reason == "no_baseline"
        settlement = Settlement(session or Session(), row.cost, no_baseline, row.estimated)
        return Receipt(session=session, settlement=send.settlement or settlement)

    def _note_unpriced(self, entry: Closing) -> None:
        row, page = entry.row, self._page
        hour, on_subscription = row.ended_ns // (3600 * 10**9) * 3600, row.billing == "subscription"
        new = [Unpriced(m, row.provider, tier, on_subscription, hour) for m, tier in entry.unpriced]
        for scope in budget_scopes(entry):
            known = page.unpriced.get(scope, [])
            latest = {it[:-1]: it for it in sorted([*known, *new], key=lambda it: it.hour)}
            if set(latest.values()) != set(known):
                newest = sorted(latest.values(), key=lambda it: it.hour)[-_MAX_UNPRICED:]
                page.unpriced[scope] = page.changes.unpriced[scope] = newest

    def _session(self, key: SessionKey | None) -> Session | None:
        return believable(self._page.sessions.get(key), self._now_ns) if key else None

    def _store(self, send_id: str, send: StoredSend) -> None:
        self._page.sends[send_id] = self._page.changes.sends[send_id] = send


def believable(session: Session | None, now_ns: int) -> Session | None:
    """Drops the time of a total from a clock that was ahead, which would overtake every send."""
    if session and session.total_at_us * 1000 > now_ns + _CLOCK_SLACK_NS:
        return session._replace(total_at_us=0)
    return session
