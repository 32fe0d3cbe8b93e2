"""Defines what the engine writes in the ledger and gets back. Money is in nanodollars.

A send's entries come in the order `Open`, `Closing`, `Exported`. Any of them may be repeated or
left out, and `Counted` may come at any time. From its first entry until `Exported` a send is
*pending*: its process owns it, and another may adopt it if that process dies.
"""

from collections.abc import Mapping
from typing import NamedTuple

from agent_spend._model.budgets import Period
from agent_spend._model.events import Numbered
from agent_spend._model.record import Billing, Labels, Outcome, Reason
from agent_spend._model.tally import Part, with_cost
from agent_spend._model.totals import Session, SessionKey, Settlement, UnsettledCost

WATCHED = "watch-"
"""Begins the id of a send that was found in session files. Every watcher gives it the same id."""


def is_watched(send_id: str | None) -> bool:
    return send_id is not None and send_id.startswith(WATCHED)


class Row(NamedTuple):
    """One send, as reports see it."""

    ended_ns: int
    runtime: str
    session_id: str | None
    phase: str | None
    labels: Labels
    weights: Mapping[str, int]
    """Each model's share of the cost, for `split`. Never empty."""
    outcome: Outcome
    unprompted: bool
    reason: Reason | None
    estimated: bool
    cost: int | None = None
    send_id: str | None = None
    billing: Billing | None = None
    provider: str | None = None
    parts: tuple[Part, ...] = ()
    """Once the row is settled, their costs add up to its own."""
    project: str | None = None
    branch: str | None = None

    @property
    def session(self) -> SessionKey | None:
        return (self.runtime, self.session_id) if self.session_id else None

    def settled(self, settlement: Settlement) -> "Row":
        reason = self.reason
        if settlement.no_baseline and reason is None:
            reason = "ledger_unavailable" if settlement.in_doubt else "no_baseline"
        estimated = self.estimated or settlement.estimated
        parts = self.parts and with_cost(self.parts, settlement.cost or 0, self.weights)
        return self._replace(reason=reason, estimated=estimated, cost=settlement.cost, parts=parts)


class Account(NamedTuple):
    """A total that only the sends under one budget add to, such as that of a budget with a key."""

    name: str
    per: Period | None = None
    assumed: int = 0
    """If set, the account gets only what an unmetered send's known cost is below this."""


class Destination(NamedTuple):
    """Where a process exports its sends, and under which resource. It holds no secret."""

    endpoint: str = ""
    """A fingerprint of the endpoint. Empty if nothing is exported."""
    name: str = ""
    """The endpoint as it is shown to people."""
    resource: str = "{}"
    """The resource attributes. The ledger does not read them."""


class Undelivered(NamedTuple):
    """The sends that one endpoint has not received."""

    endpoint: str
    name: str
    sends: int = 0
    cost: int = 0
    """Both are of closed sends, whether or not their owners are alive."""
    given_up_sends: int = 0
    given_up_cost: int = 0
    orphaned_sends: int = 0
    orphaned_cost: int = 0
    """Both are of the open and closed sends of dead owners."""


class Open(NamedTuple):
    """Says that a send is under way. It replaces the send's last `Open`."""

    send_id: str
    started_ns: int
    row: Row
    """`cost` is its cost so far, and `ended_ns` is when it last changed."""
    notes: str
    """What an adopter needs besides the charges. The ledger does not read it."""
    accounts: tuple[Account, ...] = ()
    charges: tuple[Numbered, ...] = ()
    """The requests that are new or have changed. A key belongs to the first send that posts it."""
    destination: Destination | None = None
    late: bool = False
    """Set by the ledger on an entry that waited for an outage to end. It is never refused."""


class Closing(NamedTuple):
    """Says that a send has ended. The ledger settles its cost and adds it to the totals."""

    send_id: str
    row: Row
    unsettled: UnsettledCost
    at_us: int = 0
    """When it was first offered to the ledger."""
    notes: str = ""
    accounts: tuple[Account, ...] = ()
    charges: tuple[Numbered, ...] = ()
    destination: Destination | None = None
    """If its endpoint is empty, the send stops being pending at once."""
    unpriced: tuple[tuple[str, str | None], ...] = ()
    """The models, each with its service tier, whose requests had no price."""
    late: bool = False


class Counted(NamedTuple):
    """Says how much of a pending send has been delivered, in a form that only the engine reads."""

    send_id: str
    progress: str


class Exported(NamedTuple):
    """Says that all of a closed send has been delivered, so that it is no longer pending."""

    send_id: str


Entry = Open | Closing | Counted | Exported


class Receipt(NamedTuple):
    """The answer to one entry."""

    lost: bool = False
    """Another process owns the send, as after an adoption. The entry changed nothing."""
    again: bool = False
    """The entry changed nothing, and must be posted again without the keys that are `taken`."""
    taken: frozenset[str] = frozenset()
    """The keys of the entry's charges that belong to other sends."""
    watched: frozenset[str] = frozenset()
    """Those of them that a watcher has recorded."""
    session: Session | None = None
    """For `Open`: what is known of its session, without the open sends."""
    settlement: Settlement | None = None
    """For `Closing`. A repeat gets the first one's cost."""


class Orphan(NamedTuple):
    """A send that a dead process left."""

    send_id: str
    row: Row
    notes: str
    accounts: tuple[Account, ...]
    charges: tuple[Numbered, ...]
    progress: str | None
    settlement: Settlement | None
    """Set if it was closed."""
    destination: Destination | None = None
    """None if its process did not say."""


class WrittenLate(NamedTuple):
    """A `Closing` that waited for an outage to end, and has now been written."""

    send_id: str
    row: Row
    """As the store settled it."""
    left_out: int
    """How much more it cost than its receipt said at the time. Often nothing."""
    session_cost: int
