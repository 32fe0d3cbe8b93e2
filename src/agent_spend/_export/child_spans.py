"""Makes the spans inside a send's span: of its requests, its subagents and its usage."""

import hashlib
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence

from opentelemetry.context import Context
from opentelemetry.trace import Span, SpanKind, Tracer, set_span_in_context

from agent_spend._base.guard import warn_once
from agent_spend._engine.output import HasRequests
from agent_spend._export import names, settings, spans
from agent_spend._model.events import Charge, Started
from agent_spend._model.record import Record, Tokens, split

_AT_ONCE = 1000
"""A batch span processor holds 2,048 spans, and then drops the oldest, even those of sends."""
_MAX_SUBAGENTS = 200
_MAX_SHARES = 1000
_PLACEHOLDER_SECONDS = 10.0
"""Some placeholders are never replaced, and a runaway made of them must still show."""


class RateLimit:
    """Keeps a burst of small spans from pushing those of sends out of the SDK's queue."""

    def __init__(self, flush: Callable[[], object]) -> None:
        self._flush = flush
        self._count, self._until = 0, 0.0

    def has_room(self, started: Started) -> bool:
        """Make room by a flush, but not for a hook, whose caller must not wait for an exporter."""
        if started.origin == "hook":
            if (now := time.monotonic()) >= self._until:
                self._count, self._until = 0, now + 1
        elif self._count >= _AT_ONCE:
            self._flush()
            self._count = 0
        self._count += 1
        return self._count <= _AT_ONCE


class ChildSpans:
    """Starts the spans inside one send's."""

    def __init__(self, tracer: Tracer, send: Span, started: Started) -> None:
        self._tracer, self._send, self.started = tracer, send, started

    def start(
        self,
        name: str,
        identity: object,
        attributes: Mapping[str, spans.Value | None],
        started_ns: int,
        parent: Span | None = None,
        kind: SpanKind = SpanKind.INTERNAL,
    ) -> Span:
        """Start a span whose id follows from the send's and `identity`, also after recovery."""
        send, started = self._send.get_span_context(), self.started
        digest = hashlib.sha256(repr((send.span_id, identity)).encode()).digest()
        tracer = spans.with_ids(self._tracer, send.trace_id, int.from_bytes(digest[:8]))
        common = {
            names.RUNTIME: started.runtime,
            names.AGENT_NAME: started.agent_name or started.runtime,
            names.PHASE: started.phase,
        }
        known = spans.known({**common, **attributes, **dict(started.labels)})
        above = set_span_in_context(parent or self._send, Context())
        return tracer.start_span(name, above, kind, known, start_time=started_ns)


class RequestSpanWriter:
    """Makes the spans of AGENT_SPEND_DETAIL=requests, which cannot be changed or taken back."""

    def __init__(self, children: ChildSpans, limit: RateLimit) -> None:
        self._children, self._limit = children, limit
        self._subagents: dict[str, Span] = {}
        self._waiting: dict[str, float] = {}
        """By key, until when a fuller copy of the request is waited for."""
        self._done: set[str | None] = set()

    def note(self, keys: Iterable[str]) -> None:
        due = time.monotonic() + _PLACEHOLDER_SECONDS
        for key in keys:
            if key not in self._done:
                self._waiting.setdefault(key, due)

    def resume(self, charges: list[Charge], *, ended: bool) -> None:
        """Skip what a dead process has exported, which is all but an open send's placeholders."""
        self._done.update(charge.key for charge in charges if charge.final or ended)
        for charge in sorted(charges, key=self._paid_ns):
            self._subagent(charge)
        self.note(charge.key for charge in charges if charge.key)

    def update(self, send: HasRequests, record: Record, *, ended: bool) -> None:
        now = time.monotonic()
        for key, due in list(self._waiting.items()):
            if (charge := send.own_charge(key)) is not None:
                if not (charge.final or ended or now >= due):
                    continue
                self._add(charge, record)
            del self._waiting[key]
            self._done.add(key)
        if ended:
            self._end_subagents(send.own_charges(), record)

    def _add(self, charge: Charge, record: Record) -> None:
        """Make a span with no length, since runtimes say only when a request was paid."""
        parent, at_ns = self._subagent(charge), self._paid_ns(charge)
        if not self._limit.has_room(self._children.started):
            message = "over %s requests in a second; some get no span, and their sends are right"
            warn_once("request spans", message, f"{_AT_ONCE:,}")
            return
        model = charge.model or record.model
        attributes: dict[str, spans.Value | None] = {
            names.OPERATION: "chat",
            names.MODEL: model,
            "agent_spend.request.tier": charge.tier,
            "agent_spend.request.provisional": not charge.final or None,
            **spans.conversation(record),
            **spans.cost_attributes("agent_spend.request.cost.usd", charge.cost, charge.estimated),
        }
        if charge.agent:
            attributes[names.AGENT_NAME] = charge.agent
        # A backend has the send's settled figures, and would add its own price of these to them.
        is_repeated = settings.backends() or not settings.shows_usage(record)
        token_names = names.REQUEST_TOKENS if is_repeated else names.TOKENS
        attributes.update(zip(token_names, charge.tokens or (), strict=False))
        name, identity = f"chat {model}" if model else "chat", ("request", charge.key)
        self._children.start(name, identity, attributes, at_ns, parent, SpanKind.CLIENT).end(at_ns)

    def _end_subagents(self, charges: Iterable[Charge], record: Record) -> None:
        by_agent: defaultdict[str | None, list[Charge]] = defaultdict(list)
        for charge in charges:
            by_agent[charge.agent].append(charge)
        for name, span in self._subagents.items():
            costs = [charge.cost for charge in by_agent[name] if charge.cost is not None]
            cost = {"agent_spend.subagent.cost.usd": spans.usd(sum(costs) if costs else None)}
            span.set_attributes(spans.known({**spans.conversation(record), **cost}))
            span.end(max(map(self._paid_ns, by_agent[name]), default=record.ended_ns))

    def _subagent(self, charge: Charge) -> Span | None:
        if not (name := charge.agent):
            return None
        if name not in self._subagents and len(self._subagents) < _MAX_SUBAGENTS:
            attributes = {names.OPERATION: "invoke_agent", names.AGENT_NAME: name}
            self._subagents[name] = self._children.start(
                f"invoke_agent {name}", ("subagent", name), attributes, self._paid_ns(charge)
            )
        return self._subagents.get(name)

    def _paid_ns(self, charge: Charge) -> int:
        return max(charge.at_ns, self._children.started.started_ns)


def add_usage(
    children: ChildSpans,
    limit: RateLimit,
    record: Record,
    charges: Iterable[Charge],
    before_end: Callable[[Span], None],
) -> None:
    """Repeat a send's final figures as model calls, for the backends that add up only those.

    The spans of requests cannot serve: they are gone before the send's own figure corrects them.
    """
    chosen = settings.backends()
    longest = min((backend.longest for backend in chosen if backend.longest), default=None)
    rows = [backend.on_usage for backend in chosen]
    for number, (model, cost, tokens) in enumerate(_parts(record, list(charges), longest)):
        attributes: dict[str, spans.Value | None] = {
            names.OPERATION: "chat",
            names.MODEL: model,
            **spans.conversation(record),
            **dict(zip(names.TOKENS, tokens or (), strict=False)),
            **settings.backend_attributes(rows, model, cost, tokens),
        }
        limit.has_room(children.started)  # it holds money, so it is made in any case
        span = children.start(f"usage {model}", ("usage", number), attributes, record.started_ns)
        before_end(span)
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
    """Yield each request that really was long, and then the rest in even parts that are not."""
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
