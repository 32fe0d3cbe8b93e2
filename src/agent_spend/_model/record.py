"""Defines a send's result. Spans, metrics, phases and budgets all read it, so they agree."""

from collections.abc import Iterable, Mapping
from operator import add, sub
from typing import Literal, NamedTuple, TypeVar

K = TypeVar("K")

Outcome = Literal["passed", "failed", "died", "cancelled"]

Reason = Literal[
    "no_result",  # the send ended before the runtime reported on it
    "cut_request",  # a model request was cut off, and its price is unknown
    "no_usage",  # the send finished, but the runtime gave no usage for some or all of it
    "no_baseline",  # a running total arrived, and what it started from is unknown
    "unpriced",  # tokens of a model that has no price
    "guessed_price",  # a price is a guess. Only with this reason can the cost be above the bill
    "invalid",  # a malformed or absurd report
    "nested",  # an adapter's report may or may not include the sends inside it
    "ledger_unavailable",  # the shared ledger that holds the baseline did not answer
]

Origin = Literal[
    "hook",  # an SDK's hooks, or an adapter
    "run",  # a CLI's lines
    "watch",  # session files alone
    "history",  # the same, from before the first watch. It is never exported
]

Billing = Literal["api", "subscription"]
"""Whether a send's dollars are really charged, or are what a flat-rate plan's use would cost."""

Labels = tuple[tuple[str, str], ...]
"""The user's labels, sorted by key."""

UNKNOWN_MODEL = UNKNOWN_BILLING = "unknown"


class Tokens(NamedTuple):
    """Token counts. `input` includes cache reads and writes; `output` includes reasoning."""

    input: int = 0
    output: int = 0
    cache_read: int = 0
    cache_write: int = 0
    cache_write_1h: int = 0
    """The part of `cache_write` that is kept for an hour."""
    web_searches: int = 0

    @property
    def uncached(self) -> int:
        return self.input - self.cache_read - self.cache_write

    @property
    def consistent(self) -> bool:
        whole, output, read, write, write_1h, searches = self
        in_range = 0 <= write_1h <= write and 0 <= read <= whole - write
        return in_range and output >= 0 and searches >= 0

    def plus(self, other: "Tokens") -> "Tokens":
        return Tokens._make(map(add, self, other))

    def minus(self, other: "Tokens") -> "Tokens":
        return Tokens._make(map(sub, self, other))

    def since(self, earlier: "Tokens") -> "Tokens | None":
        """Return how far a running total has grown, or None if it cannot come from `earlier`."""
        growth = self.minus(earlier)
        return growth if growth.consistent else None

    @staticmethod
    def sum(parts: "Iterable[Tokens | None]") -> "Tokens":
        return Tokens(*map(sum, zip(*filter(None, parts), strict=True)))


class Record(NamedTuple):
    """A send as it ended, or as it stands so far. Money is in nanodollars."""

    runtime: str
    session_id: str | None
    model: str | None
    provider: str | None
    outcome: Outcome
    error_type: str | None
    reason: Reason | None
    """Why the send is unmetered; None if it is metered."""
    cost: int | None
    estimated: bool
    cost_by_model: Mapping[str, int]
    tokens_by_model: Mapping[str, Tokens]
    tokens: Tokens | None
    session_cost: int | None
    reported_total: int | None
    unprompted: bool
    phase: str | None
    labels: Labels
    started_ns: int
    ended_ns: int
    stopped_by: str | None = None
    """The budget that stopped it."""
    billing: Billing | None = None
    traced_elsewhere: bool = False


def discounted(cost: int, discount: float) -> int:
    return cost - round(cost * discount)


def split(cost: int, weights: Mapping[K, int]) -> dict[K, int]:
    """Share a cost, as between models, in proportion to weights, losing nothing to rounding."""
    if len(weights) == 1:
        return dict.fromkeys(weights, cost)
    whole = sum(weights.values())
    shares = {model: cost * weight // (whole or 1) for model, weight in weights.items()}
    shares[max(weights, key=weights.__getitem__)] += cost - sum(shares.values())
    return shares
