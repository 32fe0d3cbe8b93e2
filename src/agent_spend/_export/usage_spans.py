"""Repeats a send's settled figures as model calls, for the backends that add up only those.

The spans of requests cannot serve: they are gone before the send's own figure corrects them.
"""

from collections.abc import Iterable, Iterator, Sequence

from agent_spend._export import backends, names, spans
from agent_spend._export.children import Children, Pace
from agent_spend._model.events import Charge
from agent_spend._model.record import Record, Tokens, split

_MAX_SHARES = 1000


def add(
    children: Children,
    pace: Pace,
    chosen: Sequence[backends.Backend],
    record: Record,
    charges: Iterable[Charge],
) -> None:
    longest = min((backend.longest for backend in chosen if backend.longest), default=None)
    rows = [backend.on_usage for backend in chosen]
    for number, (model, cost, tokens) in enumerate(_parts(record, list(charges), longest)):
        attributes: dict[str, spans.Value | None] = {
            names.OPERATION: "chat",
            names.MODEL: model,
            **spans.conversation(record),
            **dict(zip(names.TOKENS, tokens or (), strict=False)),
            **backends.attributes(rows, model, cost, tokens),
        }
        pace.has_room(children.started)  # it holds money, so it is made in any case
        span = children.start(f"usage {model}", ("usage", number), attributes, record.started_ns)
        span.end(record.ended_ns)


def _parts(
    record: Record, charges: Sequence[Charge], longest: int | None
) -> Iterator[tuple[str, int | None, Tokens | None]]:
    for model in sorted({*record.cost_by_model, *record.tokens_by_model}):
        cost = None if record.cost is None else record.cost_by_model.get(model, 0)
        tokens = record.tokens_by_model.get(model)
        if tokens is None or longest is None or tokens.input <= longest:
            if cost or tokens:
                yield model, cost, tokens
            continue
        own = (it for it in charges if (it.model or record.model) == model and not it.summed)
        shares = list(_shares(tokens, (it.tokens for it in own if it.tokens), longest))
        costs = split(cost or 0, {str(n): share.input for n, share in enumerate(shares)})
        for part, share in zip(costs.values(), shares, strict=True):
            yield model, None if cost is None else part, share


def _shares(whole: Tokens, requests: Iterable[Tokens], longest: int) -> Iterator[Tokens]:
    """Each request that really was long, and then the rest in even parts that are not."""
    for request in requests:
        if request.input > longest and whole.minus(request).consistent:
            whole = whole.minus(request)
            yield request
    short_writes = whole.cache_write - whole.cache_write_1h
    sums = whole.uncached, whole.output, whole.cache_read, short_writes, whole.cache_write_1h
    count = min(whole.input // (longest - len(sums)) + 1, _MAX_SHARES)  # with room for rounding
    for part in range(count if any(sums) else 0):
        fresh, output, read, short, long = ((number + part) // count for number in sums)
        yield Tokens(fresh + read + short + long, output, read, short + long, long)
