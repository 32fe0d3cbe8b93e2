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


class UnsettledCost(NamedTuple):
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


def settle(
    session: Session | None, unsettled: UnsettledCost, at_us: int = 0, late: bool = False
) -> Settlement:
    """Work out a send's cost from what it knows and from what is known of its session.

    `at_us` is when it was first offered to the ledger. A `late` send has waited for an outage to
    end, and what it knew of its cost has been exported.
    """
    if session is None:
        session = Session(total=None if unsettled.resumed else 0)
    if late and at_us < session.total_at_us:
        return _settle_exported(session, unsettled)
    began_us = at_us if unsettled.began_us is None else unsettled.began_us
    if began_us < session.total_at_us and _falls(session.total, unsettled):
        return _settle_overtaken(session, unsettled, at_us)
    if (
        at_us < session.total_at_us
        and unsettled.last is None
        and unsettled.ahead
        and session.subtracted
    ):
        cost = max(
            0, (unsettled.own or 0) - unsettled.ahead
        )  # a later send's total has paid for the rest
        return Settlement(session._replace(spent=session.spent + cost), cost, no_baseline=True)
    return _settle_in_turn(session, unsettled, at_us)


def _settle_in_turn(session: Session, unsettled: UnsettledCost, at_us: int) -> Settlement:
    cost, first, ahead = unsettled.own, unsettled.first, session.ahead
    no_baseline = estimated = False
    increase = None if first is None else _increase(session.total, first, unsettled)
    if increase is not None:
        if _falls(session.total, unsettled):
            ahead = 0  # the total that would have covered it is gone
        derived = max(unsettled.floor, increase - ahead)
        estimated = session.ahead_estimated and ahead > 0
        ahead += derived - increase
        cost = (cost or 0) + derived
    elif unsettled.last is not None:
        ahead = 0
        if first is not None:
            cost, no_baseline = known_cost(unsettled), True
    if unsettled.last is not None:
        session = session._replace(
            total=unsettled.last,
            total_at_us=max(at_us, session.total_at_us),
            subtracted=increase is not None,
        )
    session = session._replace(
        spent=session.spent + (cost or 0),
        ahead=ahead + unsettled.ahead,
        ahead_estimated=(session.ahead_estimated and ahead > 0) or unsettled.ahead_estimated,
        saved_state=session.saved_state if unsettled.saved_state is None else unsettled.saved_state,
    )
    return Settlement(session, cost, no_baseline, estimated)


def _settle_overtaken(session: Session, unsettled: UnsettledCost, at_us: int) -> Settlement:
    """Settle a total that is below a concurrent send's, and must not be taken for a reset."""
    last = max(unsettled.last or 0, session.total or 0)
    if unsettled.first is not None:
        beyond = unsettled._replace(first=last, growth=0, floor=0, last=last)
        settled = _settle_in_turn(session, beyond, at_us)
        return settled._replace(no_baseline=settled.no_baseline or not session.subtracted)
    # Its own dollars are right, unless the other send was charged for them as growth.
    cost = unsettled.own
    if paid_for := bool(cost and session.subtracted):
        cost = 0
    return Settlement(session._replace(spent=session.spent + (cost or 0)), cost, paid_for)


def known_cost(unsettled: UnsettledCost) -> int | None:
    """Return what a send cost at least, whatever its baseline."""
    if unsettled.first is not None and (unsettled.growth or unsettled.fallback is not None):
        return (unsettled.own or 0) + max(unsettled.growth, unsettled.fallback or 0)
    return unsettled.own


def _falls(baseline: int | None, unsettled: UnsettledCost) -> bool:
    opening = unsettled.last if unsettled.first is None else unsettled.first
    return opening is not None and baseline is not None and opening < baseline


def _settle_exported(session: Session, unsettled: UnsettledCost) -> Settlement:
    """Settle a send whose cost is exported already, after a later send has moved the baseline.

    If the later send was charged for this one too, the next increase gives that back.
    """
    cost = known_cost(unsettled)
    charged_twice = unsettled.ahead if unsettled.last is None else cost or 0
    session = session._replace(spent=session.spent + (cost or 0))
    if session.subtracted and charged_twice:
        session = session._replace(ahead=session.ahead + charged_twice, ahead_estimated=True)
    return Settlement(session, cost, unsettled.first is not None)


def _increase(baseline: int | None, first: int, unsettled: UnsettledCost) -> int | None:
    """Return how far the running total moved, or None if that is unknown."""
    if baseline is None:
        return None
    if first < baseline:
        if not unsettled.restarts:
            return None
        baseline = 0
    increase = discounted(first - baseline, unsettled.discount) + unsettled.growth
    return increase if increase <= MAX_SEND_COST else None
