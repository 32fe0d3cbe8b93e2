"""A send's span."""

from opentelemetry.context import Context
from opentelemetry.trace import Span, SpanKind, StatusCode, Tracer

from agent_spend._accounting.record import Labels, Record
from agent_spend._telemetry import names
from agent_spend._wire import dollars


def start(
    tracer: Tracer,
    parent: Context,
    runtime: str,
    agent_name: str | None,
    labels: Labels,
    started_ns: int,
) -> Span:
    attributes = {names.OPERATION: "invoke_agent", names.RUNTIME: runtime}
    attributes.update(labels)
    if agent_name:
        attributes[names.AGENT_NAME] = agent_name
    name = f"invoke_agent {agent_name or runtime}"
    return tracer.start_span(name, parent, SpanKind.CLIENT, attributes, start_time=started_ns)


def end(span: Span, record: Record) -> None:
    if span.is_recording():
        span.set_attributes(_attributes(record))
        if record.error_type:
            span.set_status(StatusCode.ERROR)  # no description: error texts can quote the prompt
    span.end(record.ended_ns)


def _attributes(record: Record) -> dict[str, str | bool | float]:
    found: dict[str, str | bool | float] = {
        names.OUTCOME: record.outcome,
        names.UNMETERED: record.reason is not None,
    }
    for name, value in (
        (names.UNMETERED_REASON, record.reason),
        (names.UNPROMPTED, record.unprompted),
        (names.SESSION, record.session_id),
        (names.MODEL, record.model),
        (names.PROVIDER, record.provider),
        (names.PHASE, record.phase),
        (names.ERROR_TYPE, record.error_type),
    ):
        if value:
            found[name] = value
    if record.cost is not None:
        found[names.COST] = dollars(record.cost)
        found[names.COST_SOURCE] = "estimated" if record.estimated else "reported"
    if record.session_cost is not None:
        found[names.SESSION_COST] = dollars(record.session_cost)
    if record.reported_total is not None:
        found[names.SESSION_REPORTED_COST] = dollars(record.reported_total)
    if record.tokens is not None:
        found.update(zip(names.TOKENS, record.tokens, strict=False))
    return found
