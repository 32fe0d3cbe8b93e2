"""Adds up one send's events, and divides the sum by time, model and agent.

A `SendTotal` replaces every charge. A `SessionTotal` replaces the charges before it, which then
only say how the models share its growth, and what the send cost at least.

Reports read a send's parts, and no requests. Since a total can replace the charges, the requests
only say how it is divided: the parts always add up to the send's own cost and tokens.
"""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from operator import add
from typing import NamedTuple

from agent_spend._base.values import ROUNDING
from agent_spend._model.events import (
    Charge,
    Ended,
    Event,
    Nested,
    SendInfo,
    SendTotal,
    SessionTotal,
    Unmetered,
)
from agent_spend._model.record import UNKNOWN_MODEL, Reason, Tokens, discounted, split
from agent_spend._model.totals import MAX_SEND_COST, Session, UnsettledCost, settle

_MAX_MODELS = 64
MAIN_AGENT = "main"
QUARTER_HOUR_NS = 900 * 10**9
"""Every time zone's midnight falls on one."""
_MAX_TOKENS = 10**13
"""A higher count is absurd, and would overflow the totals."""


class Tally(NamedTuple):
    info: SendInfo
    unsettled: UnsettledCost
    reason: Reason | None
    """Why the send is unmetered, as far as its own events show."""
    estimated: bool
    fallback_estimated: bool
    """Whether `unsettled.fallback` is an estimate."""
    weights: dict[str, int]
    """Each model's share of the cost. Never empty."""
    tokens: dict[str, Tokens]
    nested: Nested | None
    ended: Ended | None
    requests: list[Charge]
    """Those that have keys, also where a total has replaced them."""


def is_about_cost(event: Event) -> bool:
    """Return whether an event is about cost. Without one, a send's cost is unknown, not zero."""
    if isinstance(event, Charge):
        return event.cost is not None or event.unpriced
    return isinstance(event, SendTotal) or (
        isinstance(event, SessionTotal) and not event.baseline_only
    )


def tally(events: Sequence[Event]) -> Tally:
    """Add up events that are priced and in order."""
    info, nested, ended = SendInfo(), None, None
    for event in events:
        if isinstance(event, SendInfo):
            info = info.updated(event)
        elif isinstance(event, Nested):
            nested = event
        elif isinstance(event, Ended):
            ended = ended or event
    sums = _Sums(info.model)
    for event in _counting(events):
        sums.take(event)
    if ended is not None and not any(map(is_about_cost, events)):
        sums.take(Unmetered("no_usage" if ended.outcome == "passed" else "no_result"))
    own = sums.own.joined(sums.tail)
    reason = sums.reason or ("unpriced" if own.unpriced else None)
    weights = sums.weights or {sums.model or UNKNOWN_MODEL: 0}
    return Tally(
        info=info._replace(model=sums.model),
        unsettled=sums.unsettled(info),
        reason="guessed_price" if own.guessed else reason,  # the others promise a lower bound
        estimated=own.estimated,
        fallback_estimated=sums.covered.estimated,
        weights=weights if len(weights) > 1 else dict.fromkeys(weights, 1),
        tokens={} if nested else sums.tokens,  # the sends inside export theirs
        nested=nested,
        ended=ended,
        requests=[event for event in events if isinstance(event, Charge) and event.key is not None],
    )


def less_nested(found: Tally, session: Session | None) -> Tally:
    """Subtract what the sends inside have recorded, so that it is not recorded again."""
    unsettled, nested = found.unsettled, found.nested
    if nested is None:
        return found
    # Settling takes the session's own sends off a running total.
    inside = nested.elsewhere + (nested.in_session if unsettled.first is None else 0)
    gross = settle(session, unsettled, session.total_at_us if session else 0)
    if not inside or gross.cost is None:
        return found
    reason = found.reason or ("no_baseline" if gross.no_baseline else None)
    if not nested.certain and abs(gross.cost - inside) > ROUNDING:
        reason = reason or "nested"
    net = unsettled._replace(own=max(0, gross.cost - inside), first=None, growth=0)
    return found._replace(unsettled=net, reason=reason)


def _counting(events: Sequence[Event]) -> Iterable[Event]:
    whole = next((event for event in reversed(events) if isinstance(event, SendTotal)), None)
    if whole is None:
        return events
    return [*whole.parts, *(event for event in events if not isinstance(event, Charge))]


class _Subtotal(NamedTuple):
    """The charges between two running totals, added up."""

    cost: int | None = None
    reported: int = 0
    estimated: bool = False
    unpriced: bool = False
    guessed: bool = False

    def joined(self, other: "_Subtotal") -> "_Subtotal":
        return _Subtotal(
            self.cost if other.cost is None else (self.cost or 0) + other.cost,
            self.reported + other.reported,
            self.estimated or other.estimated,
            self.unpriced or other.unpriced,
            self.guessed or other.guessed,
        )


class _Sums:
    def __init__(self, model: str | None) -> None:
        self.model = model
        self.reason: Reason | None = None
        self.weights: dict[str, int] = {}
        self.tokens: dict[str, Tokens] = {}
        self.own = _Subtotal()  # right as they are
        self.covered = _Subtotal()  # replaced by a total
        self.tail = _Subtotal()  # since the last total
        self._first: int | None = None
        self._last: int | None = None
        self._growth = 0
        self._discount = 0.0

    def take(self, event: Event) -> None:
        if isinstance(event, Charge):
            self._charge(event)
        elif isinstance(event, Unmetered):
            self.reason = self.reason or event.reason
        elif isinstance(event, SessionTotal) and event.baseline_only:
            self._keep_baseline(event.amount)
        elif isinstance(event, SessionTotal):
            self._last = event.start if self._last is None else self._last
            self._total(event.amount, event.discount)

    def unsettled(self, info: SendInfo) -> UnsettledCost:
        ahead = _Subtotal() if info.covered_later is False else self.tail
        return UnsettledCost(
            own=self.own.joined(self.tail).cost,
            first=self._first,
            growth=self._growth,
            floor=self.covered.reported,
            fallback=self.covered.cost,
            last=self._last,
            ahead=ahead.cost or 0,
            ahead_estimated=bool(ahead.cost) and ahead.estimated,
            resumed=info.resumed is True,
            restarts=info.restarts is not False,
            saved_state=info.saved_state,
            discount=self._discount,
        )

    def _charge(self, charge: Charge) -> None:
        cost, tokens, estimated = charge.cost, charge.tokens, charge.estimated
        if tokens is not None:
            model = self._name(charge.model)
            self.tokens[model] = self.tokens.get(model, Tokens()).plus(tokens)
        before = self.tail if charge.covered else self.own
        if not 0 <= (cost or 0) <= MAX_SEND_COST - (before.cost or 0):
            self.take(Unmetered("invalid"))
            return
        if cost:
            model = self._name(charge.model)
            self.weights[model] += cost
        reported = 0 if estimated else cost or 0
        guessed = charge.basis == "guessed"
        after = before.joined(_Subtotal(cost, reported, estimated, charge.unpriced, guessed))
        if charge.covered:
            self.tail = after
        else:
            self.own = after

    def _total(self, total: int, discount: float) -> None:
        last = self._last
        growth = discounted(total - last if last and total >= last else total, discount)
        if last is None:
            self._first, self._discount = total, discount
        elif growth > MAX_SEND_COST - self._growth:
            self.take(Unmetered("invalid"))
            return
        elif self._first is None:  # the send knows its own baseline, from an explained total
            grown = max(self.tail.reported, growth)
            self.tail = _Subtotal(grown, grown)
            if grown and not any(self.weights.values()):
                self.weights[self._name(None)] = grown
            self._keep_baseline(total)
            return
        else:
            self._growth += growth
        self._last = total
        self.covered, self.tail = self.covered.joined(self.tail), _Subtotal()

    def _keep_baseline(self, total: int) -> None:
        self._last = total
        self.own, self.tail = self.own.joined(self.tail), _Subtotal()

    def _name(self, model: str | None) -> str:
        self.model = self.model or model
        name = model or self.model or UNKNOWN_MODEL
        if name not in self.weights and len(self.weights) >= _MAX_MODELS:
            name = UNKNOWN_MODEL
        self.weights.setdefault(name, 0)
        return name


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
    """Return one part or more for each model, with the costs of their requests."""
    by_model: dict[str, list[Part]] = {model: [] for model in found.weights}
    for part in _gathered(found, started_ns, ended_ns):
        by_model[part.model].append(part)
    for model, parts in by_model.items():
        counts = _counts(found.tokens.get(model))
        for field, count in zip(Part._fields[4:], counts, strict=True):
            _fit(parts, model, field, count)
    return tuple(part for model, parts in by_model.items() for part in parts or [Part(0, model)])


def with_cost(parts: Sequence[Part], cost: int, weights: Mapping[str, int]) -> tuple[Part, ...]:
    """Fit the parts to the send's cost. Each model gets the share that it has on the counter."""
    fitted = []
    for model, share in split(cost, weights).items():
        own = [part for part in parts if part.model == model]
        _fit(own, model, "cost", share, slack=ROUNDING)
        fitted += own or [Part(0, model)]
    return tuple(fitted)


def whole(cost: int, weights: Mapping[str, int]) -> list[Part]:
    """Return the parts of a send whose requests are unknown."""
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
    """Find a model among those known. A request and a total can spell it in two ways."""
    if model in known:
        return model
    from difflib import get_close_matches  # on the worker; few sends need it, and no hook does

    return get_close_matches(model, known, n=1, cutoff=0)[0]


def _counts(tokens: Tokens | None) -> tuple[int, ...]:
    it = tokens or Tokens()
    counts = it.uncached, it.cache_read, it.cache_write, it.output
    return counts if max(counts) < _MAX_TOKENS else (0, 0, 0, 0)


def _fit(parts: list[Part], model: str, field: str, target: int, slack: int = 0) -> None:
    """Make a field add up to `target`, by scaling the parts down or adding one for the rest."""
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
