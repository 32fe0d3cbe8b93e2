"""Turns a session's running total into one send's cost, which is called settling.

The rule does no I/O. The ledger applies it in the transaction that closes a send.
"""

from typing import NamedTuple

from agent_spend._base.values import NANOS_PER_USD
from agent_spend._model.record import discounted

MAX_SEND_COST = 100_000 * NANOS_PER_USD
"""A send said to cost more than this is a corrupt report."""
SessionKey = tuple[str, str]
"""A runtime and its id for a session."""


class Session(NamedTuple):
    """What a ledger remembers of a session."""

    spent: int = 0
    """The cost of all its closed sends."""
    total: int | None = None
    """The runtime's last running total."""
    ahead: int = 0
    """Dollars that are recorded, but that no running total has included yet."""
    ahead_estimated: bool = False
    saved_state: str | None = None
    """See `SendInfo.saved_state`."""
    total_at_us: int = 0
    """When the send that gave `total` was first offered to the ledger."""
    subtracted: bool = False
    """That send was charged all that the total had grown by."""
    subscription: int = 0
    """The part of `spent` that a subscription covers."""


class Claim(NamedTuple):
    """What one send knows of its cost before the ledger is asked."""

    own: int | None = None
    """Dollars that need no baseline."""
    first: int | None = None
    """The send's first running total, if its growth over the baseline is part of the cost."""
    growth: int = 0
    """How much the total grew within the send, after `first`."""
    floor: int = 0
    """Reported dollars that the totals should cover."""
    fallback: int | None = None
    """All that is known of what the totals cover, for when there is no baseline."""
    last: int | None = None
    """The running total to remember."""
    ahead: int = 0
    """The part of `own` that a later total will cover."""
    ahead_estimated: bool = False
    resumed: bool = False
    """The session began before this send, so a total that the ledger never saw is inherited."""
    restarts: bool = True
    """A total that falls has restarted from zero."""
    saved_state: str | None = None
    began_us: int | None = None
    """When the send began. A total that was stored since then is of a concurrent send."""
    discount: float = 0
    """On the growth up to `first`. The other dollars, but for `last`, already have it."""


class Settlement(NamedTuple):
    session: Session
    cost: int | None
    no_baseline: bool = False
    estimated: bool = False
    """An earlier estimate was taken off the cost."""
    in_doubt: bool = False
    """The ledger could not say what it knows of the session."""


def settle(session: Session | None, claim: Claim, at_us: int = 0, late: bool = False) -> Settlement:
    """Works out a send's cost from its claim and from what is known of its session.

    `at_us` is when it was first offered to the ledger. A `late` claim has waited for an outage to
    end, and what it knew of its cost has been exported.
    """
    if session is None:
        session = Session(total=None if claim.resumed else 0)
    if late and at_us < session.total_at_us:
        return _settle_exported(session, claim)
    began_us = at_us if claim.began_us is None else claim.began_us
    if began_us < session.total_at_us and _falls(session.total, claim):
        return _settle_overtaken(session, claim, at_us)
    if at_us < session.total_at_us and claim.last is None and claim.ahead and session.subtracted:
        cost = max(0, (claim.own or 0) - claim.ahead)  # a later send's total has paid for the rest
        return Settlement(session._replace(spent=session.spent + cost), cost, no_baseline=True)
    return _settle_in_turn(session, claim, at_us)


def _settle_in_turn(session: Session, claim: Claim, at_us: int) -> Settlement:
    cost, first, ahead = claim.own, claim.first, session.ahead
    no_baseline = estimated = False
    increase = None if first is None else _increase(session.total, first, claim)
    if increase is not None:
        if _falls(session.total, claim):
            ahead = 0  # the total that would have covered it is gone
        derived = max(claim.floor, increase - ahead)
        estimated = session.ahead_estimated and ahead > 0
        ahead += derived - increase
        cost = (cost or 0) + derived
    elif claim.last is not None:
        ahead = 0
        if first is not None:
            cost, no_baseline = known_cost(claim), True
    if claim.last is not None:
        session = session._replace(
            total=claim.last,
            total_at_us=max(at_us, session.total_at_us),
            subtracted=increase is not None,
        )
    session = session._replace(
        spent=session.spent + (cost or 0),
        ahead=ahead + claim.ahead,
        ahead_estimated=(session.ahead_estimated and ahead > 0) or claim.ahead_estimated,
        saved_state=session.saved_state if claim.saved_state is None else claim.saved_state,
    )
    return Settlement(session, cost, no_baseline, estimated)


def _settle_overtaken(session: Session, claim: Claim, at_us: int) -> Settlement:
    """Settles a total that is below a concurrent send's, and must not be taken for a reset."""
    last = max(claim.last or 0, session.total or 0)
    if claim.first is not None:
        beyond = claim._replace(first=last, growth=0, floor=0, last=last)
        settled = _settle_in_turn(session, beyond, at_us)
        return settled._replace(no_baseline=settled.no_baseline or not session.subtracted)
    # Its own dollars are right, unless the other send was charged for them as growth.
    cost = claim.own
    if paid_for := bool(cost and session.subtracted):
        cost = 0
    return Settlement(session._replace(spent=session.spent + (cost or 0)), cost, paid_for)


def known_cost(claim: Claim) -> int | None:
    """Returns what a send cost at least, whatever its baseline."""
    if claim.first is not None and (claim.growth or claim.fallback is not None):
        return (claim.own or 0) + max(claim.growth, claim.fallback or 0)
    return claim.own


def _falls(baseline: int | None, claim: Claim) -> bool:
    opening = claim.last if claim.first is None else claim.first
    return opening is not None and baseline is not None and opening < baseline


def _settle_exported(session: Session, claim: Claim) -> Settlement:
    """Settles a send whose cost is exported already, after a later send has moved the baseline.

    If the later send was charged for this one too, the next increase gives that back.
    """
    cost = known_cost(claim)
    charged_twice = claim.ahead if claim.last is None else cost or 0
    session = session._replace(spent=session.spent + (cost or 0))
    if session.subtracted and charged_twice:
        session = session._replace(ahead=session.ahead + charged_twice, ahead_estimated=True)
    return Settlement(session, cost, claim.first is not None)


def _increase(baseline: int | None, first: int, claim: Claim) -> int | None:
    """Returns how far the running total moved, or None if that is unknown."""
    if baseline is None:
        return None
    if first < baseline:
        if not claim.restarts:
            return None
        baseline = 0
    increase = discounted(first - baseline, claim.discount) + claim.growth
    return increase if increase <= MAX_SEND_COST else None
