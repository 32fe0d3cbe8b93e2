"""Defines the events that describe a send. An event is made once, and then only read.

Decoders and adapters make events. `send_events` keeps them, and `tally` turns them into a cost.
Money is in nanodollars.
"""

from collections.abc import Mapping
from typing import Any, Literal, NamedTuple

from agent_spend._model.record import Billing, Labels, Origin, Outcome, Reason, Tokens


class Trace(NamedTuple):
    """Locates a send's span, so that another process can export it in the same place."""

    trace_id: int
    span_id: int
    parent_id: int | None
    sampled: bool


class Started(NamedTuple):
    """Says that a send began."""

    id: str
    runtime: str
    started_ns: int
    agent_name: str | None = None
    phase: str | None = None
    labels: Labels = ()
    unprompted: bool = False
    """It holds spend that no prompt caused, and is not counted as a send."""
    trace: Trace | None = None
    origin: Origin = "hook"
    billing: Billing | None = None
    """By its process's setting, for when the runtime does not say."""


class Location(NamedTuple):
    """Leads another process to a send's requests in the session files, should this one die."""

    env: Mapping[str, str]
    """The variables that `Runtime.files` needs. They are stored, so none may be a secret."""
    group: str
    since_ns: int
    """Earlier requests belong to earlier sends."""
    prompted_ns: int = 0
    """A turn that is prompted after this time begins a later send."""
    turn_ids: tuple[str, ...] = ()
    """The send's turns, if they are known. They replace `prompted_ns`."""
    runtime: str | None = None
    """The runtime that wrote the files, if it is not the send's."""
    options: Mapping[str, Any] | None = None
    """JSON for a runtime that replaces `SessionFiles.recover`."""


class SendInfo(NamedTuple):
    """Describes a send. None says nothing, and a later value replaces an earlier one."""

    session_id: str | None = None
    model: str | None = None
    """The main model. Without one, it is the first that was charged."""
    provider: str | None = None
    """A `gen_ai.provider.name`. It selects the price list for the charges that come after it."""
    resumed: bool | None = None
    """The session may have spent money before this send. By default it has not."""
    restarts: bool | None = None
    """A running total that falls began again at zero, as by default. Else it is a new baseline."""
    covered_later: bool | None = None
    """The session's next running total will include charges made after its last, as by default."""
    saved_state: str | None = None
    """Where the runtime's own count stands, beyond its dollars. The session's next send starts
    from it if the session files are out of reach. Its form is part of the ledger's format."""
    billing: Billing | None = None
    """Set it only if the runtime says so. A missing API key does not show a subscription."""
    location: Location | None = None
    traced_elsewhere: bool | None = None
    """Other instrumentations may export its requests' tokens, so our spans must not repeat them."""
    project: str | None = None
    """The agent's working folder, if it is not this process's. The ledger keeps the Git repository
    that the folder belongs to. It is not exported."""
    branch: str | None = None
    """Given with `project`. By default, it is read from the repository."""

    def updated(self, later: "SendInfo") -> "SendInfo":
        return SendInfo._make(
            old if new is None else new for old, new in zip(self, later, strict=True)
        )


Basis = Literal[
    "billed",  # the runtime knows what was paid
    "listed",  # from the runtime's own price list, which the user's price file beats
    "negotiated",  # the same, but at rates that already have any discount
    "estimated",  # from tokens, or in doubt
    "guessed",  # at a price that may be another model's, so it may be too high or too low
    "in_total",  # only tokens to count: the dollars arrive in a total
]


class Charge(NamedTuple):
    """One model request. With tokens and no `cost`, it is priced from them."""

    key: str | None = None
    """Names the request among all runtimes and sessions, whichever source reports it. See
    `request_key`. None if it is reported only once, so that its position in its send names it."""
    at_ns: int = 0
    """When it was paid, by the runtime's clock if that says. Zero means now."""
    model: str | None = None
    tokens: Tokens | None = None
    cost: int | None = None
    basis: Basis = "billed"
    tier: str | None = None
    agent: str | None = None
    """The subagent that made it."""
    final: bool = True
    """False while counts may be placeholders. A final copy replaces one that is not."""
    covered: bool = True
    """False if no running total will include it, as for a request to the user's own key."""
    unpriced: bool = False
    """Set by pricing: some or all of it has no known price."""
    regional: bool = False
    """It was held to a region at a premium that its model's id does not show."""
    summed: bool = False
    """It may be several requests, so a long request's rates do not apply. If it is long enough for
    them, its price is a lower bound."""

    @property
    def estimated(self) -> bool:
        return self.basis in ("estimated", "guessed")

    @property
    def fullness(self) -> tuple[bool, int, int]:
        """Of two copies of a request, the fuller one counts."""
        return self.final, sum(self.tokens or ()), -1 if self.cost is None else self.cost


FREE = Charge(cost=0)
"""Says that a send has cost nothing so far, which is not the same as saying nothing."""


class SessionTotal(NamedTuple):
    """Gives the session's running total. Its growth replaces the charges before it."""

    amount: int
    baseline_only: bool = False
    """Store the total and export it, but take the cost from the requests."""
    start: int | None = None
    """Where it stood before this send, if the session files say. It replaces the baseline."""
    listed: bool = False
    """It is at list price."""
    discount: float = 0
    """Set by pricing: the part of its growth that is not paid. Baselines stay at list price."""


class SendTotal(NamedTuple):
    """The whole cost of this send alone, in parts. It replaces all of its charges."""

    parts: tuple[Charge, ...]


class Unmetered(NamedTuple):
    """Something may have been spent that cannot be priced, so the send is unmetered."""

    reason: Reason


class Nested(NamedTuple):
    """What the sends inside an adapter's send have cost, which its reports may include."""

    in_session: int
    elsewhere: int
    certain: bool
    """The adapter has said that its reports include them."""


class Ended(NamedTuple):
    """Says how a send ended. No outcome makes it unmetered: only `Unmetered` does."""

    outcome: Outcome
    error_type: str | None = None
    at_ns: int = 0
    """Zero means now."""
    stopped_by: str | None = None


Event = SendInfo | Charge | SessionTotal | SendTotal | Unmetered | Nested | Ended


class Numbered(NamedTuple):
    """Holds an event and its position among its send's events."""

    place: int
    event: Event


def request_key(runtime: str, session_id: str, *names: object) -> str:
    """Make a request's key from the session that paid, and names that identify it there.

    That is normally the provider's id. A gateway can repeat or omit ids, so add something that
    every source agrees on and that differs between requests, such as the count of input tokens.
    """
    return "/".join(map(str, (runtime, session_id, *names)))
