"""What each entry does to the ledger. This is the only copy of the rule, and it is pure."""

from collections.abc import Mapping

from agent_spend._ledger.entries import (
    Account,
    Charged,
    Closing,
    Counted,
    Entry,
    Open,
    Receipt,
    Row,
    is_watched,
)
from agent_spend._ledger.page import Credit, Kept, Page, SessionKey, charges_in, session_key
from agent_spend._model.totals import Session, settle

CLOCK_SLACK_NS = 600 * 10**9
"""A time that is further ahead than this comes from a clock that was wrong."""
_LEFT_TO_WATCHERS_NS = 86_400 * 10**9


class Posting:
    """Applies one owner's entries to a page.

    `remembered` is what the store has told this process of sessions, in case it has lost them.
    """

    def __init__(
        self, page: Page, owner: str, now_ns: int, remembered: Mapping[SessionKey, Session]
    ) -> None:
        self._page = page
        self._owner = owner
        self._now_ns = now_ns
        self._remembered = remembered

    def post(self, entry: Entry) -> Receipt:
        kept = self._page.sends.get(entry.send_id)
        if kept is not None and kept.owner != self._owner:
            return Receipt(lost=True)
        if isinstance(entry, Open):
            return self._open(entry, kept or Kept(self._owner))
        if isinstance(entry, Charged):
            return self._charge(entry)
        if isinstance(entry, Closing):
            return self._close(entry, kept or Kept(self._owner))
        if kept is not None and kept.pending:
            counted = isinstance(entry, Counted) and kept._replace(mark=entry.mark)
            self._keep(entry.send_id, counted or _exported(kept))
        return Receipt()

    def adopt(self, send_id: str, dead_owner: str, *, as_watcher: bool = False) -> Kept | None:
        """None if another adopter came first, or the send was finished after all.

        A watched turn goes on without its watcher, so for a day it is left to the next one.
        """
        kept = self._page.sends.get(send_id)
        if kept is None or not kept.pending or kept.owner not in (dead_owner, self._owner):
            return None
        under_way = kept.as_open(send_id) if is_watched(send_id) and not as_watcher else None
        if under_way and under_way.row.ended_ns > self._now_ns - _LEFT_TO_WATCHERS_NS:
            return None
        self._keep(send_id, kept._replace(owner=self._owner, adopted=True))
        return kept

    def _open(self, entry: Open, kept: Kept) -> Receipt:
        if kept.pending and kept.settlement is None:
            self._release(kept)
            for account in entry.accounts:
                self._credit(account, account.held(entry.row))
            opened = kept._replace(
                started_ns=entry.started_ns,
                row=entry.row,
                notes=entry.notes,
                accounts=entry.accounts,
            )
            self._keep(entry.send_id, opened)
        return Receipt(session=self._session(entry.row)[0])

    def _charge(self, entry: Charged) -> Receipt:
        page, taken, expired = self._page, set(), set()
        for key, told in charges_in(entry):
            before, booked = page.charges.get(key), told
            if before is None:
                if 0 < told.charge.at_ns <= page.horizon_ns and not key.startswith(entry.send_id):
                    expired.add(key)
                    continue
            elif before.send_id != entry.send_id:
                taken.add(key)
                continue
            else:
                fuller = told if told.charge.fullness > before.charge.fullness else before
                booked = fuller._replace(place=min(told.place, before.place))
            if booked != before:
                page.charges[key] = page.changes.charges[key] = booked
        watched = frozenset(key for key in taken if is_watched(page.charges[key].send_id))
        return Receipt(taken=frozenset(taken), watched=watched, expired=frozenset(expired))

    def _close(self, entry: Closing, kept: Kept) -> Receipt:
        if kept.settlement is not None:
            return Receipt(settlement=kept.settlement)
        page = self._page
        session, from_memory = self._session(entry.row)
        settlement = settle(session, entry.claim, entry.at_us, entry.late)
        if from_memory and entry.claim.first is not None:
            # Another process may have moved the baseline before the store lost it.
            settlement = settlement._replace(estimated=True)
        if key := session_key(entry.row):
            page.sessions[key] = page.changes.sessions[key] = settlement.session
        row = page.changes.rows[entry.send_id] = entry.row.settled(settlement)
        self._release(kept)
        for account in entry.accounts:
            self._credit(account, account.amount(row))
        closed = kept._replace(
            pending=True,
            row=row,
            notes=entry.notes or kept.notes,
            accounts=entry.accounts,
            settlement=settlement,
        )
        self._keep(entry.send_id, closed)
        return Receipt(settlement=settlement)

    def _session(self, row: Row) -> tuple[Session | None, bool]:
        """A send's session, and whether only this process still knew it."""
        if (key := session_key(row)) is None:
            return None, False
        session, remembered = self._page.sessions.get(key), self._remembered.get(key)
        if from_memory := key not in self._page.changes.sessions and forgot(session, remembered):
            session = remembered
        if session and session.total_at_us * 1000 > self._now_ns + CLOCK_SLACK_NS:
            session = session._replace(total_at_us=0)  # or every send would seem overtaken by it
        return session, from_memory

    def _release(self, kept: Kept) -> None:
        """Take back what an open send's accounts hold of it."""
        for account in kept.accounts:
            self._credit(account, -account.held(kept.row) if kept.row else 0)

    def _credit(self, account: Account, amount: int) -> None:
        credits = self._page.changes.accounts
        before = credits[account.name].amount if account.name in credits else 0
        credits[account.name] = Credit(before + amount, account.keep_seconds)

    def _keep(self, send_id: str, kept: Kept) -> None:
        self._page.sends[send_id] = self._page.changes.sends[send_id] = kept


def forgot(stored: Session | None, remembered: Session | None) -> bool:
    """The store has started again, empty or from an older copy. Neither figure falls otherwise."""
    if stored is None or remembered is None:
        return remembered is not None
    return stored.spent < remembered.spent and stored.total_at_us < remembered.total_at_us


def _exported(kept: Kept) -> Kept:
    if kept.settlement is None:  # its accounts still hold it, and a `Closing` may yet come
        return kept._replace(pending=False, notes="", mark=None)
    session = kept.settlement.session._replace(saved_state=None)  # it can be long
    settlement = kept.settlement._replace(session=session)
    return Kept(kept.owner, pending=False, adopted=kept.adopted, settlement=settlement)
