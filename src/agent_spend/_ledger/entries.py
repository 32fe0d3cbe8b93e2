"""What the engine writes in the ledger, and what it gets back.

Posting an entry twice changes nothing. A send's entries come in the order `Open`, `Charged`,
`Closing`, `Exported`; any of them may be repeated or left out, and `Counted` may come at any time.
From its first `Open` or its `Closing` until its `Exported`, a send is *pending*: its process owns
it, and another may adopt it if that process dies.
"""

from collections.abc import Mapping
from typing import NamedTuple

from agent_spend._model.billing import is_exempt
from agent_spend._model.events import Numbered
from agent_spend._model.parts import Part, with_cost
from agent_spend._model.record import Billing, Labels, Outcome, Reason
from agent_spend._model.totals import Claim, Session, Settlement

WATCHED = "watch-"
"""Begins the id of a send that was found in session files. Every watcher gives it the same id."""


def is_watched(send_id: str | None) -> bool:
    return send_id is not None and send_id.startswith(WATCHED)


class Row(NamedTuple):
    """One send in the history."""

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
    """Format 1 has none of the fields from here on."""
    billing: Billing | None = None
    provider: str | None = None
    parts: tuple[Part, ...] = ()
    """Once the row is settled, their costs add up to its own."""

    def settled(self, settlement: Settlement) -> "Row":
        reason = self.reason
        if settlement.no_baseline and reason is None:
            reason = "ledger_unavailable" if settlement.in_doubt else "no_baseline"
        estimated = self.estimated or settlement.estimated
        parts = self.parts and with_cost(self.parts, settlement.cost or 0, self.weights)
        return self._replace(reason=reason, estimated=estimated, cost=settlement.cost, parts=parts)


class Account(NamedTuple):
    """Where a shared budget's spend for one period is kept."""

    name: str
    keep_seconds: int
    assumed: int = 0
    surplus_only: bool = False
    """Of a closed send it gets only what is assumed beyond the cost: the session has the rest."""
    since_ns: int | None = None
    """If set, an account that is new starts from the history's sends since then..."""
    label: tuple[str, str] | None = None
    """...or from those of them that have this label."""
    charged_only: bool = False

    def held(self, so_far: Row) -> int:
        """What an open send adds."""
        return 0 if is_exempt(so_far.billing, self.charged_only) else so_far.cost or 0

    def amount(self, settled: Row) -> int:
        """What a closed send adds. An unmetered one counts for `assumed` at least."""
        if is_exempt(settled.billing, self.charged_only):
            return 0
        cost = settled.cost or 0
        return max(cost, self.assumed if settled.reason else 0) - (cost if self.surplus_only else 0)


class Destination(NamedTuple):
    """Where a process exports its sends, and under which resource. It holds no secret."""

    endpoint: str = ""
    """A fingerprint of the endpoint. Empty if nothing is exported."""
    name: str = ""
    """The endpoint as it is shown to people."""
    resource: str = "{}"
    """The resource attributes. The ledger does not read them."""


class Waiting(NamedTuple):
    """The closed sends that one endpoint has not received. Money is in nanodollars."""

    endpoint: str
    name: str
    sends: int = 0
    cost: int = 0
    given_up_sends: int = 0
    given_up_cost: int = 0


class Open(NamedTuple):
    """A send is under way. This replaces its last `Open`, in the accounts too."""

    send_id: str
    started_ns: int
    row: Row
    """`cost` is its cost so far, which each account holds until the send is closed. `ended_ns` is
    when it last changed."""
    notes: str
    """What an adopter needs besides the charges. The ledger does not read it."""
    accounts: tuple[Account, ...] = ()


class Charged(NamedTuple):
    """Priced charges, each with a key. A key belongs to the first send that posts it.

    That send's fuller copy replaces the one that is kept, at the earlier of their places.
    """

    send_id: str
    charges: tuple[Numbered, ...]


class Closing(NamedTuple):
    """A send has ended: settle its claim, add its row, and replace what the accounts held."""

    send_id: str
    row: Row
    claim: Claim
    at_us: int = 0
    """When it was first offered to the ledger."""
    notes: str = ""
    accounts: tuple[Account, ...] = ()
    late: bool = False
    """Set by the ledger, on one that has waited out a fault."""


class Counted(NamedTuple):
    """How much of a pending send the counters have. The ledger does not read it."""

    send_id: str
    mark: str


class Exported(NamedTuple):
    """Nothing of a closed send is left to export, so it is no longer pending."""

    send_id: str


Entry = Open | Charged | Closing | Counted | Exported


class Receipt(NamedTuple):
    """The answer to one entry."""

    lost: bool = False
    """Another process took this one for dead and adopted the send. The entry changed nothing."""
    taken: frozenset[str] = frozenset()
    """For `Charged`: the keys that belong to other sends."""
    watched: frozenset[str] = frozenset()
    """Those of them that a watcher has booked."""
    expired: frozenset[str] = frozenset()
    """For `Charged`: the keys that are so old that they may have been booked and pruned."""
    session: Session | None = None
    """For `Open`: what is known of its session, which leaves out open sends."""
    settlement: Settlement | None = None
    """For `Closing`, unless it is lost. A repeat gets the first one's."""


class Pending(NamedTuple):
    """A send that a dead process left, as the ledger has it."""

    send_id: str
    row: Row
    notes: str
    accounts: tuple[Account, ...]
    charges: tuple[Numbered, ...]
    mark: str | None
    settlement: Settlement | None
    """Set if it was closed."""
    destination: Destination | None = None
    """None if its process did not say."""


class Recovered(NamedTuple):
    """A `Closing` that waited out a fault has now been written."""

    send_id: str
    row: Row
    """As the store settled it."""
    left_out: int
    """How much more it cost than its receipt said at the time. Often nothing."""
    session_cost: int
