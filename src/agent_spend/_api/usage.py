"""`Usage`: what an adapter reports, and the facts that it comes to."""

from collections.abc import Iterator
from dataclasses import dataclass
from decimal import Decimal
from uuid import UUID

from agent_spend._base.wire import count, text, usd
from agent_spend._model.events import Charge, Event, SessionTotal, Unmetered
from agent_spend._model.record import Tokens


@dataclass(frozen=True, kw_only=True)
class Usage:
    """What a runtime said of a send. Tokens are priced only when no dollars are given.

    The values come from a runtime, so a bad one raises nothing: it makes the send unmetered.
    """

    session_id: str | None = None
    cost_usd: float | Decimal | None = None
    """The cost of this report alone."""
    session_cost_usd: float | Decimal | None = None
    """The session's running total."""
    model: str | None = None
    input_tokens: int | None = None
    """Cache reads and writes included."""
    output_tokens: int | None = None
    cache_read_tokens: int | None = None
    cache_write_tokens: int | None = None


def session_of(usage: Usage) -> str | None:
    given: object = usage.session_id
    return text(str(given) if isinstance(given, UUID | int) else given)


def spend_in(usage: Usage) -> Iterator[Event]:
    """Nothing if it says nothing of cost."""
    model, tokens = text(usage.model), _tokens(usage)
    cost, total = usd(usage.cost_usd), usd(usage.session_cost_usd)
    if usage.cost_usd is None and usage.session_cost_usd is None:
        if tokens is not None:
            yield Charge(model=model, tokens=tokens)
        return
    if cost is not None:
        yield Charge(model=model, tokens=tokens, cost=cost)
    elif tokens is not None:
        yield Charge(model=model, tokens=tokens, basis="in_total")
    if total is not None:
        yield SessionTotal(total, baseline_only=cost is not None)
    if (cost is None) != (usage.cost_usd is None):
        yield Unmetered("invalid")
    if (total is None) != (usage.session_cost_usd is None):
        yield Unmetered("invalid")


def _tokens(usage: Usage) -> Tokens | None:
    given = (
        usage.input_tokens,
        usage.output_tokens,
        usage.cache_read_tokens,
        usage.cache_write_tokens,
    )
    if all(value is None for value in given):
        return None
    counts = (0 if value is None else count(value) for value in given)
    return Tokens(*(-1 if value is None else value for value in counts))  # -1 is inconsistent
