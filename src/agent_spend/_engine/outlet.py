"""What the engine needs of the layer that exports. The sources hand it one with each send."""

from collections.abc import Iterable
from typing import Protocol

from opentelemetry.context import Context
from opentelemetry.trace import INVALID_SPAN, Span, SpanContext

from agent_spend._engine.shared_budgets import Use
from agent_spend._model.counting import Amounts
from agent_spend._model.events import Charge, Started
from agent_spend._model.record import Labels, Record


class RequestSpans(Protocol):
    """The spans of one send's requests, and of the subagents that made them."""

    def resume(self, charges: Iterable[Charge]) -> None:
        """A dead process had these, and has left their subagents' spans open."""

    def add(self, charge: Charge, record: Record) -> None: ...

    def end(self, charges: Iterable[Charge], record: Record) -> None: ...


class Outlet(Protocol):
    """A send's span and `RequestSpans` start on the caller's thread. The worker does the rest."""

    @property
    def is_connected(self) -> bool:
        """False if what is exported goes nowhere, as without an OpenTelemetry SDK."""

    def start_span(self, started: Started, parent: Context) -> Span: ...

    def revive_span(self, started: Started) -> Span:
        """A dead process's span, with the ids that it had there."""

    def request_spans(self, span: Span, started: Started) -> RequestSpans | None:
        """None if they are not wanted."""

    def add_usage(
        self, span: Span, started: Started, record: Record, charges: Iterable[Charge]
    ) -> None:
        """Repeat a send's figures where a backend looks for them, before its span ends."""

    def end_span(self, span: Span, record: Record) -> None: ...

    def count(self, record: Record, more: Amounts, span: SpanContext) -> None: ...

    def count_session(self, record: Record, cost: int) -> None: ...

    def count_phase(
        self, name: str, outcome: str, labels: Labels, cost: int, count: int
    ) -> None: ...

    def watch_budgets(self, uses: Iterable[Use]) -> None: ...

    def providers(self) -> list[object]:
        """What is to be flushed before the process dies."""


class Nowhere(Outlet):
    """For history, which would look like a spike on a counter."""

    @property
    def is_connected(self) -> bool:
        return False

    def start_span(self, started: Started, parent: Context) -> Span:
        return INVALID_SPAN

    def revive_span(self, started: Started) -> Span:
        return INVALID_SPAN

    def providers(self) -> list[object]:
        return []

    def _drop(self, *_: object, **__: object) -> None:
        pass

    request_spans = add_usage = end_span = _drop
    count = count_session = count_phase = watch_budgets = _drop
