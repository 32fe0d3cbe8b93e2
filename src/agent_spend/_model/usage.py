"""Defines `Usage`, in which a runtime reports what it spent, and checks its values."""

from decimal import Decimal
from operator import attrgetter
from typing import Any, Self, get_args
from uuid import UUID

import msgspec

from agent_spend._base.values import count, dollars, text, usd
from agent_spend._model.events import Basis, Charge, Ended, Event, SendInfo, SessionTotal, Unmetered
from agent_spend._model.record import Billing, Outcome, Reason, Tokens

_SOURCES, _OUTCOMES, _REASONS = get_args(Basis), get_args(Outcome), get_args(Reason)
_BILLINGS = (None, *get_args(Billing))


class Usage(msgspec.Struct, frozen=True, kw_only=True, repr_omit_defaults=True, gc=False):
    """Describes one model request. Its tokens are priced only when no dollars are given.

    The values come from a runtime, so a bad one raises nothing: it makes the send unmetered.
    """

    session_id: str | None = None
    cost_usd: float | Decimal | None = None
    """The cost of this report alone."""
    session_cost_usd: float | Decimal | None = None
    """The session's running total."""
    model: str | None = None
    input_tokens: int | None = None
    """All input, including cache reads and writes."""
    output_tokens: int | None = None
    cache_read_tokens: int | None = None
    cache_write_tokens: int | None = None
    cache_write_1h_tokens: int | None = None
    """The part of the cache writes that is kept for an hour."""
    web_searches: int | None = None
    request_id: str | None = None
    """Identifies the request among all sessions and runtimes. Reports with one id count once."""
    at_ns: int = 0
    """When the request was made, in Unix nanoseconds. Zero means now."""
    provider: str | None = None
    """A `gen_ai.provider.name`, which selects the price list."""
    service_tier: str | None = None
    subagent: str | None = None
    regional: bool = False
    """The request was kept in one region, at a higher price that the model's id does not show."""
    cost_source: Basis = "billed"
    is_final: bool = True
    """False while the counts may still change. A final report with the same id replaces it."""
    is_sum: bool = False
    """The counts may cover several requests, so the rates for a long request do not apply."""
    in_session_total: bool = True
    """False if no running total will include the request."""

    @classmethod
    def of(cls, tokens: Tokens | None = None, cost: int | None = None, **fields: Any) -> Self:
        """Make a report from `Tokens` and a cost in nanodollars."""
        if tokens is not None:
            fields.update(zip(_COUNTS, tokens, strict=True))
        if cost is not None:
            fields["cost_usd"] = dollars(cost)
        return cls(**fields)

    def replace(self, **fields: Any) -> Self:
        """Return a copy with other values. `tokens` and `cost` can be given as for `of`."""
        if "tokens" in fields:
            fields |= dict(zip(_COUNTS, fields.pop("tokens") or [None] * 6, strict=True))
        if "cost" in fields:
            fields["cost_usd"] = None if (cost := fields.pop("cost")) is None else dollars(cost)
        return msgspec.structs.replace(self, **fields)

    @property
    def tokens(self) -> Tokens | None:
        """The counts, or None if there are none. A bad count reads as -1, which is inconsistent."""
        given = _counts_of(self)
        if given.count(None) == len(given):
            return None
        return Tokens._make([0 if n is None else -1 if count(n) is None else n for n in given])

    @property
    def cost(self) -> int | None:
        """`cost_usd` in nanodollars."""
        return None if self.cost_usd is None else usd(self.cost_usd)

    @property
    def fullness(self) -> tuple[bool, int, int]:
        """Of two reports of one request, the one with the higher value counts."""
        return self.is_final, sum(self.tokens or ()), -1 if (cost := self.cost) is None else cost


Report = Usage | SendInfo | SessionTotal | Unmetered | Ended
"""Anything that a runtime can report of a send."""

FREE = Usage(cost_usd=0)
"""Says that a send has cost nothing so far. A send with no report at all is unmetered."""

_COUNTS = Usage.__struct_fields__[4:10]
_counts_of = attrgetter(*_COUNTS)


def id_text(given: object) -> str | None:
    """Return an id as text, or None if it cannot be stored and exported."""
    return text(str(given) if isinstance(given, UUID | int) else given)


def is_time(value: object) -> bool:
    """Return whether a value is a time in Unix nanoseconds that a span and the ledger can hold."""
    return type(value) is int and 0 <= value < 2**63


def charge_of(usage: Usage) -> Charge:
    """Return the request that a report describes, with its values checked."""
    return Charge(
        key=id_text(usage.request_id),
        at_ns=usage.at_ns if is_time(usage.at_ns) else 0,
        model=text(usage.model),
        tokens=usage.tokens,
        cost=usage.cost,
        basis=usage.cost_source if usage.cost_source in _SOURCES else "estimated",
        tier=text(usage.service_tier),
        agent=text(usage.subagent),
        final=bool(usage.is_final),
        covered=bool(usage.in_session_total),
        regional=bool(usage.regional),
        summed=bool(usage.is_sum),
    )


def events_of(usage: Usage) -> list[Event]:
    """Return what a report says about cost, which may be nothing."""
    charge, found = charge_of(usage), list[Event]()
    has_dollars = usage.cost_usd is not None or usage.session_cost_usd is not None
    if charge.cost is not None or (charge.tokens is not None and not has_dollars):
        found.append(charge)
    elif charge.tokens is not None:
        found.append(charge._replace(basis="in_total"))
    if has_dollars:
        if (total := usd(usage.session_cost_usd)) is not None:
            found.append(SessionTotal(total, baseline_only=charge.cost is not None))
        bad_cost = charge.cost is None and usage.cost_usd is not None
        if bad_cost or (total is None and usage.session_cost_usd is not None):
            found.append(Unmetered("invalid"))
    return found


def check(event: Event) -> None:
    """Raise `TypeError` for a report that would break the batch in which it is written."""
    texts: tuple[object, ...] = ()
    if isinstance(event, Ended):
        is_sound, texts = event.outcome in _OUTCOMES and is_time(event.at_ns), (event.error_type,)
    elif isinstance(event, SendInfo):
        is_sound = event.billing in _BILLINGS
        texts = event.session_id, event.model, event.provider, event.saved_state
        texts += event.project, event.branch
    elif isinstance(event, SessionTotal):
        is_sound = is_time(event.amount) and is_time(event.start or 0)  # the same range
    elif isinstance(event, Unmetered):
        is_sound = event.reason in _REASONS
    else:
        is_sound = isinstance(event, Event)
    if not (is_sound and all(isinstance(it, str | None) for it in texts)):
        raise TypeError(f"a send cannot take the report {event!r:.200}")
