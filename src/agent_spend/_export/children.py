"""What the spans inside a send's span have in common."""

import hashlib
import time
from collections.abc import Callable, Mapping

from opentelemetry.context import Context
from opentelemetry.trace import Span, SpanKind, Tracer, set_span_in_context

from agent_spend._base.guard import warn_once
from agent_spend._export import names, spans
from agent_spend._model.events import Started

_AT_ONCE = 1000
"""A batch span processor holds 2,048 spans, and then drops the oldest, be they sends."""


class Pace:
    """Keeps a burst of small spans from pushing those of sends out of the SDK's queue."""

    def __init__(self, flush: Callable[[], object]) -> None:
        self._flush = flush
        self._count, self._until = 0, 0.0

    def has_room(self, started: Started) -> bool:
        """Makes room by a flush, but not for a hook: its caller must not wait for an exporter."""
        if started.origin == "hook":
            if (now := time.monotonic()) >= self._until:
                self._count, self._until = 0, now + 1
        elif self._count >= _AT_ONCE:
            self._flush()
            self._count = 0
        self._count += 1
        return self._count <= _AT_ONCE

    def admits(self, started: Started) -> bool:
        if not (room := self.has_room(started)):
            message = "over %s requests in a second; some get no span, and their sends are right"
            warn_once("request spans", message, f"{_AT_ONCE:,}")
        return room


class Children:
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
        """Its id follows from the send's and `identity`, so an adopter gives it the same one."""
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
