"""Divides a send by when it paid, for which model and through which agent.

Reports read these parts and no requests. A total can replace a send's charges, so the requests only
say how it is divided: the parts always add up to the send's own cost and tokens.
"""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from operator import add
from typing import NamedTuple

from agent_spend._model.events import Charge
from agent_spend._model.record import Tokens, split
from agent_spend._model.tally import ROUNDING, Tally

MAIN_AGENT = "main"
QUARTER_HOUR_NS = 900 * 10**9
"""Every time zone's midnight falls on one."""
_MAX_TOKENS = 10**13
"""A higher count is absurd, and would overflow the totals."""


class Part(NamedTuple):
    """One agent's requests to one model within a quarter of an hour."""

    before_ns: int
    """How long before the send's end the last of them was paid."""
    model: str
    agent: str | None = None
    """None for what no request explains, which belongs to the send's end."""
    cost: int = 0
    uncached: int = 0
    cache_read: int = 0
    cache_write: int = 0
    output: int = 0


def parts_of(found: Tally, started_ns: int, ended_ns: int) -> tuple[Part, ...]:
    """Returns one part or more for each model, with the costs of their requests."""
    by_model: dict[str, list[Part]] = {model: [] for model in found.weights}
    for part in _gathered(found, started_ns, ended_ns):
        by_model[part.model].append(part)
    for model, parts in by_model.items():
        counts = _counts(found.tokens.get(model))
        for field, count in zip(Part._fields[4:], counts, strict=True):
            _fit(parts, model, field, count)
    return tuple(part for model, parts in by_model.items() for part in parts or [Part(0, model)])


def with_cost(parts: Sequence[Part], cost: int, weights: Mapping[str, int]) -> tuple[Part, ...]:
    """Fits the parts to the send's cost. Each model gets the share that it has on the counter."""
    fitted = []
    for model, share in split(cost, weights).items():
        own = [part for part in parts if part.model == model]
        _fit(own, model, "cost", share, slack=ROUNDING)
        fitted += own or [Part(0, model)]
    return tuple(fitted)


def whole(cost: int, weights: Mapping[str, int]) -> list[Part]:
    """Returns the parts of a send whose requests are unknown."""
    return [Part(0, model, None, share) for model, share in split(cost, weights).items()]


def _gathered(found: Tally, started_ns: int, ended_ns: int) -> Iterable[Part]:
    groups: defaultdict[tuple[int, str, str], list[tuple[int, Charge]]] = defaultdict(list)
    models = {request.model for request in found.requests}
    known_as = {it: _nearest(it or found.info.model or "", found.weights) for it in models}
    for request in found.requests:
        at_ns = min(max(request.at_ns, started_ns), ended_ns)  # the runtime's clock may be off
        model = known_as[request.model]
        agent = request.agent or MAIN_AGENT
        groups[at_ns // QUARTER_HOUR_NS, model, agent].append((at_ns, request))
    for (_, model, agent), requests in groups.items():
        last_ns, cost, counts = 0, 0, _counts(None)
        for at_ns, request in requests:
            last_ns, cost = max(last_ns, at_ns), cost + max(0, request.cost or 0)
            counts = tuple(map(add, counts, _counts(request.tokens)))
        yield Part(ended_ns - last_ns, model, agent, cost, *counts)


def _nearest(model: str, known: Mapping[str, int]) -> str:
    """Finds a model among those known. A request and a total can spell it in two ways."""
    if model in known:
        return model
    from difflib import get_close_matches  # on the worker; few sends need it, and no hook does

    return get_close_matches(model, known, n=1, cutoff=0)[0]


def _counts(tokens: Tokens | None) -> tuple[int, ...]:
    it = tokens or Tokens()
    counts = it.uncached, it.cache_read, it.cache_write, it.output
    return counts if max(counts) < _MAX_TOKENS else (0, 0, 0, 0)


def _fit(parts: list[Part], model: str, field: str, target: int, slack: int = 0) -> None:
    """Makes a field add up to `target`, by scaling the parts down or adding one for the rest."""
    amounts = {index: getattr(part, field) for index, part in enumerate(parts)}
    rest = target - sum(amounts.values())
    if not rest:
        return
    if parts and rest <= slack:
        amounts = split(target, amounts)
    else:
        if not parts or parts[-1].agent is not None:
            parts.append(Part(0, model))
        amounts = {len(parts) - 1: getattr(parts[-1], field) + rest}
    for index, amount in amounts.items():
        parts[index] = parts[index]._replace(**{field: amount})  # type: ignore[arg-type]
