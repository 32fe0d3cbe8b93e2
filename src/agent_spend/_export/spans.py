"""Makes the spans of sends and of phases."""

from collections.abc import Mapping
from copy import copy
from types import SimpleNamespace
from typing import Any, cast

from opentelemetry import trace
from opentelemetry.context import Context
from opentelemetry.trace import Span, SpanContext, SpanKind, StatusCode, TraceFlags, Tracer

from agent_spend._base.values import dollars
from agent_spend._engine.scope import PhaseSums
from agent_spend._export import names, settings
from agent_spend._model.events import Started
from agent_spend._model.record import Record

Value = str | bool | float


def start(tracer: Tracer, started: Started, parent: Context) -> Span:
    agent = started.agent_name or started.runtime
    attributes = {
        names.OPERATION: "invoke_agent",
        names.AGENT_NAME: agent,
        names.RUNTIME: started.runtime,
        "agent_spend.origin": started.origin,
        **dict(started.labels),
    }
    name = f"invoke_agent {agent}"
    return tracer.start_span(name, parent, SpanKind.CLIENT, attributes, None, started.started_ns)


def restart(tracer: Tracer, started: Started) -> Span:
    """Start a dead process's span with the ids that it had, so that a copy can be recognised."""
    parent = Context()
    if (ids := started.trace) is None:
        return start(tracer, started, parent)
    if not ids.sampled:
        return trace.INVALID_SPAN
    if ids.parent_id is not None:
        above = SpanContext(ids.trace_id, ids.parent_id, True, TraceFlags(TraceFlags.SAMPLED))
        parent = trace.set_span_in_context(trace.NonRecordingSpan(above), parent)
    return start(with_ids(tracer, ids.trace_id, ids.span_id), started, parent)


def with_ids(tracer: Tracer, trace_id: int, span_id: int) -> Tracer:
    """Return a tracer that gives spans these ids. One that is not the SDK's makes its own."""
    own: Any = copy(tracer)
    own.id_generator = SimpleNamespace(
        generate_trace_id=lambda: trace_id,
        generate_span_id=lambda: span_id,
        is_trace_id_random=lambda: False,
    )
    return cast(Tracer, own)


def end(span: Span, record: Record) -> None:
    if span.is_recording():
        span.set_attributes(_attributes(record))
        if record.error_type:
            span.set_status(StatusCode.ERROR)  # no description: error texts can quote the prompt
    span.end(record.ended_ns)


def _attributes(record: Record) -> dict[str, Value]:
    found: dict[str, Value | None] = {
        names.OUTCOME: record.outcome,
        names.UNMETERED: record.reason is not None,
        names.UNMETERED_REASON: record.reason,
        "agent_spend.unprompted": record.unprompted or None,
        "agent_spend.stopped_by": record.stopped_by,
        names.BILLING: record.billing or "unknown",
        names.MODEL: record.model,
        names.PHASE: record.phase,
        names.ERROR_TYPE: record.error_type,
        "agent_spend.session.cost.usd": usd(record.session_cost),
        "agent_spend.session.reported_cost.usd": usd(record.reported_total),
        **conversation(record),
        **cost_attributes("agent_spend.cost.usd", record.cost, record.estimated),
    }
    shows_usage = settings.shows_usage(record)
    if shows_usage and (rows := [backend.on_send for backend in settings.backends()]):
        found.update(settings.backend_attributes(rows, record.model, record.cost, record.tokens))
    token_names = names.TOKENS if shows_usage else names.SEND_TOKENS
    found.update(zip(token_names, record.tokens or (), strict=False))
    return known(found)


def conversation(record: Record) -> dict[str, str | None]:
    """Return the session and provider attributes. A user's label such as `session.id` wins."""
    labels = dict(record.labels)
    others = (it.session for it in settings.backends() if it.session and it.session not in labels)
    session = dict.fromkeys((names.SESSION, *others), record.session_id)
    return session | {"gen_ai.provider.name": record.provider}


def cost_attributes(name: str, cost: int | None, estimated: bool) -> dict[str, Value]:
    source = "estimated" if estimated else "reported"
    return {} if cost is None else {name: dollars(cost), names.COST_SOURCE: source}


def known(attributes: Mapping[str, Value | None]) -> dict[str, Value]:
    return {name: value for name, value in attributes.items() if value is not None}


def start_phase(tracer: Tracer, phase: PhaseSums, started_ns: int | None) -> Span:
    attributes = {names.PHASE: phase.name, **dict(phase.labels)}
    return tracer.start_span(f"phase {phase.name}", attributes=attributes, start_time=started_ns)


def end_phase(
    span: Span, phase: PhaseSums, outcome: str, error_type: str | None, ended_ns: int
) -> None:
    found: dict[str, Value | None] = {
        names.PHASE_OUTCOME: outcome,
        "agent_spend.phase.sends": phase.sends,
        "agent_spend.phase.unmetered_sends": phase.sends - phase.metered,
        "agent_spend.phase.cost.usd": usd(phase.known_cost),
    }
    span.set_attributes(known(found | dict(zip(names.PHASE_TOKENS, phase.tokens, strict=False))))
    if outcome not in ("passed", "cancelled"):
        span.set_attribute(names.ERROR_TYPE, error_type or outcome)
        span.set_status(StatusCode.ERROR)
    span.end(ended_ns)


def usd(nanos: int | None) -> float | None:
    return None if nanos is None else dollars(nanos)
