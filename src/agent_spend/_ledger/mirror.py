"""What this process knows of the ledger, and the answers that it gives while the store cannot."""

import time
from collections.abc import Sequence

from agent_spend._base.recent import Recent
from agent_spend._ledger.backlog import Answered, Backlog
from agent_spend._ledger.entries import Charged, Closing, Entry, Exported, Open, Receipt
from agent_spend._ledger.page import Changes, Page, SessionKey, charges_in, session_key
from agent_spend._ledger.posting import CLOCK_SLACK_NS, Posting, forgot
from agent_spend._model.totals import Claim, Session, Settlement, settle

_MIRRORED = 10_000


class Mirror:
    def __init__(self, owner: str) -> None:
        self._owner = owner
        self.backlog = Backlog()
        self.sessions: Recent[SessionKey, Session] = Recent(_MIRRORED)
        """As the store last gave them."""
        self.accounts: Recent[str, int] = Recent(_MIRRORED)
        self.pending: dict[str, Open | None] = {}
        """This owner's sends in the store, each with the `Open` that its accounts hold."""
        self._ahead: Recent[SessionKey, Session] = Recent(_MIRRORED)  # with the backlog's sends
        self._keys: Recent[str, str] = Recent(2 * _MIRRORED)  # each charge's send
        self._settled: Recent[str, Settlement] = Recent(_MIRRORED // 10)

    def written(self, entries: Sequence[Entry], receipts: Sequence[Receipt], page: Page) -> None:
        """Follow what the store has just taken."""
        for entry, receipt in zip(entries, receipts, strict=True):
            self.backlog.remove(entry.send_id)
            if receipt.lost or isinstance(entry, Exported):
                self.pending.pop(entry.send_id, None)
            elif receipt.settlement:
                self._settled.put(entry.send_id, receipt.settlement)
        for key, session in page.sessions.items():
            if key in page.changes.sessions or not forgot(session, self.sessions.get(key)):
                self.sessions.put(key, session)
        for charge_key, booked in page.charges.items():
            self._keys.put(charge_key, booked.send_id)
        self.changed(page.changes)
        for send_id, kept in page.sends.items():
            if kept.pending and kept.owner == self._owner:
                self.pending[send_id] = kept.as_open(send_id)

    def changed(self, changes: Changes) -> None:
        for name, credit in changes.accounts.items():
            self.accounts.put(name, max(0, self.accounts.get(name, 0) + credit.amount))

    def session(self, key: SessionKey, stored: Session | None) -> Session | None:
        """The mirror is ahead of a store that has missed a send, unless others have moved on."""
        if forgot(stored, remembered := self.sessions.get(key)):
            stored = remembered
        if stored and stored.total_at_us * 1000 > time.time_ns() + CLOCK_SLACK_NS:
            stored = stored._replace(total_at_us=0)
        ahead = self._ahead.get(key) if key in self.backlog.sessions else None
        if ahead and (stored is None or ahead.total_at_us >= stored.total_at_us):
            return ahead
        return stored

    def defer(self, entry: Entry, page: Page, *, blind: bool, shared: bool) -> Receipt:
        """Answer from `page`, which is what could be read, and put the entry in the backlog.

        If `blind`, the store may know more. If `shared`, it may have changed what we remember.
        """
        kept = page.sends.get(entry.send_id)
        if kept is not None and kept.owner != self._owner:
            return Receipt(lost=True)
        written = self.pending.get(entry.send_id)
        if isinstance(entry, Charged):
            return self._defer_charges(entry, page, written)
        if not isinstance(entry, Open | Closing):
            self.backlog.add(entry, written)
            return Receipt()
        key = session_key(entry.row)
        session = self.session(key, page.sessions.get(key)) if key else None
        answered = self.backlog.answered(entry.send_id)
        settled = answered.settlement if answered else self._settled.get(entry.send_id)
        settled = settled or (kept.settlement if kept else None)
        if isinstance(entry, Open):
            if settled is None:
                self.backlog.add(entry, written)
            return Receipt(session=session)
        if settled is None:
            in_doubt = key is not None and blind and (shared or session is None)
            settled = self._defer_closing(entry, session, written, in_doubt=in_doubt)
        return Receipt(settlement=settled)

    def _defer_charges(self, entry: Charged, page: Page, written: Open | None) -> Receipt:
        receipt = Posting(page, self._owner, time.time_ns(), {}).post(entry)
        keys = {key for key, _ in charges_in(entry)} - receipt.taken - receipt.expired
        taken = {key for key in keys if self._keys.get(key, entry.send_id) != entry.send_id}
        keys -= taken
        for key in keys:
            self._keys.put(key, entry.send_id)
        ours = (told for told in entry.charges if getattr(told.event, "key", None) in keys)
        self.backlog.add(entry._replace(charges=tuple(ours)), written)
        return receipt._replace(taken=receipt.taken | taken)

    def _defer_closing(
        self, entry: Closing, session: Session | None, written: Open | None, *, in_doubt: bool
    ) -> Settlement:
        if in_doubt:
            # Only what needs no baseline is exported. The store will work out the rest for itself.
            session = (session or Session())._replace(total=None)
        settlement = settle(session, entry.claim, entry.at_us)._replace(in_doubt=in_doubt)
        answered = Answered(settlement, entry.row.settled(settlement))
        if not in_doubt:
            entry = entry._replace(row=answered.row, claim=_as_exported(entry.claim, settlement))
        if key := session_key(entry.row):
            self._ahead.put(key, settlement.session)
        self.backlog.add(entry._replace(late=True), written, answered)
        return settlement


def _as_exported(claim: Claim, settlement: Settlement) -> Claim:
    """A claim that makes the store record what was exported, not work it out a second time."""
    session = settlement.session
    return Claim(
        own=settlement.cost,
        last=None if claim.last is None else session.total,
        credit=claim.credit if claim.last is None else session.credit,
        credit_estimated=session.credit_estimated,
        resumed=claim.resumed,
        saved_state=claim.saved_state,
        began_us=claim.began_us,
    )
