"""The spans of a send's requests and subagents, for AGENT_SPEND_DETAIL=requests."""

from collections import defaultdict
from collections.abc import Iterable

from opentelemetry.trace import Span, SpanKind

from agent_spend._export import names, settings, spans
from agent_spend._export.children import Children, Pace
from agent_spend._model.events import Charge
from agent_spend._model.record import Record

_MAX_SUBAGENTS = 200


class RequestSpans:
    def __init__(self, children: Children, pace: Pace) -> None:
        self._children, self._pace = children, pace
        self._subagents: dict[str, Span] = {}

    def resume(self, charges: Iterable[Charge]) -> None:
        for charge in sorted(charges, key=self._paid_ns):
            self._subagent(charge)

    def add(self, charge: Charge, record: Record) -> None:
        """Runtimes say only when a request was paid, so its span has no length."""
        parent, at_ns = self._subagent(charge), self._paid_ns(charge)
        if not self._pace.admits(self._children.started):
            return
        model = charge.model or record.model
        attributes: dict[str, spans.Value | None] = {
            names.OPERATION: "chat",
            names.MODEL: model,
            names.REQUEST_TIER: charge.tier,
            names.REQUEST_PROVISIONAL: not charge.final or None,
            **spans.conversation(record),
            **spans.costing(names.REQUEST_COST, charge.cost, charge.estimated),
        }
        if charge.agent:
            attributes[names.AGENT_NAME] = charge.agent
        # A backend has the send's settled figures, and would add its own price of these to them.
        is_repeated = settings.backends() or not settings.shows_usage(record)
        token_names = names.REQUEST_TOKENS if is_repeated else names.TOKENS
        attributes.update(zip(token_names, charge.tokens or (), strict=False))
        name, identity = f"chat {model}" if model else "chat", ("request", charge.key)
        self._children.start(name, identity, attributes, at_ns, parent, SpanKind.CLIENT).end(at_ns)

    def end(self, charges: Iterable[Charge], record: Record) -> None:
        by_agent: defaultdict[str | None, list[Charge]] = defaultdict(list)
        for charge in charges:
            by_agent[charge.agent].append(charge)
        for name, span in self._subagents.items():
            costs = [charge.cost for charge in by_agent[name] if charge.cost is not None]
            cost = {names.SUBAGENT_COST: spans.usd(sum(costs) if costs else None)}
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
