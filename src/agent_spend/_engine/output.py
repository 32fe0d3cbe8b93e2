"""Declares what the engine needs of the layer that exports. Each send has one output."""

from collections.abc import Iterable, Sequence
from typing import Protocol

from opentelemetry.context import Context
from opentelemetry.trace import INVALID_SPAN, Span, SpanContext

from agent_spend._engine.shared_budgets import BudgetUse
from agent_spend._ledger.entries import Destination, Orphan
from agent_spend._model.counting import Amounts
from agent_spend._model.events import Charge, Started
from agent_spend._model.record import Labels, Record


class RequestSpans(Protocol):
    """Makes the spans of one send's requests, and of the subagents that made them."""

    def note(self, keys: Iterable[str]) -> None:
        """Note the requests that are about to be offered to the ledger."""

    def resume(self, charges: list[Charge], *, ended: bool) -> None:
        """Go on from the requests that a dead process had."""

    def update(self, send: "HasRequests", record: Record, *, ended: bool) -> None:
        """Make the spans that are due. Call it once the ledger has answered."""


class HasRequests(Protocol):
    def own_charge(self, key: str) -> Charge | None: ...

    def own_charges(self) -> Iterable[Charge]: ...


class Counters(Protocol):
    """Holds the metrics of one meter provider."""

    def count(self, record: Record, more: Amounts, span: SpanContext) -> None: ...

    def count_session(self, record: Record, cost: int) -> None: ...

    def count_phase(
        self, name: str, outcome: str, labels: Labels, cost: int, count: int
    ) -> None: ...

    def watch_budgets(self, uses: Iterable[BudgetUse]) -> None: ...


class Output(Protocol):
    """Exports sends. A send's spans start on the caller's thread, and the worker does the rest."""

    @property
    def destination(self) -> Destination:
        """Where it exports to. The endpoint is empty if that is nowhere."""

    @property
    def counters(self) -> Counters:
        """Several outputs can share them."""

    @property
    def confirms_counters(self) -> bool:
        """True if it reports the exports that arrive. If not, collected counts as delivered."""

    @property
    def can_confirm(self) -> bool:
        """True while an exporter that reports its success is running."""

    @property
    def is_recovered(self) -> bool:
        """True if it exports in a dead process's name."""

    def for_orphans(self, sends: Sequence[Orphan]) -> "Output":
        """Return the output for these sends of one dead process."""

    def start_span(self, started: Started, parent: Context) -> Span: ...

    def restart_span(self, started: Started) -> Span:
        """Start a dead process's span again, with the ids that it had there."""

    def request_spans(self, span: Span, started: Started) -> RequestSpans | None:
        """Return None if they are not wanted."""

    def end_span(
        self, send_id: str, span: Span, started: Started, record: Record, charges: Iterable[Charge]
    ) -> bool:
        """End a send's span. Return True if its delivery will be reported."""

    def export_counters(self) -> None:
        """Collect and export the metrics now. It blocks."""

    def retry(self, recovered: Sequence["Output"]) -> None:
        """In the background, send lost spans again and export these outputs' counters."""

    def flush(self, recovered: Sequence["Output"], deadline: float, *, last: bool) -> None:
        """Export everything now, and wait until the monotonic deadline at most.

        After the `last` flush, what has not arrived is left to another process.
        """


class NoOutput(Output, Counters):
    """Exports nothing. It is for history, which would look like a spike on a counter."""

    destination = Destination()
    confirms_counters = can_confirm = is_recovered = False

    @property
    def counters(self) -> Counters:
        return self

    def for_orphans(self, sends: Sequence[Orphan]) -> Output:
        return self

    def start_span(self, started: Started, parent: Context) -> Span:
        return INVALID_SPAN

    def restart_span(self, started: Started) -> Span:
        return INVALID_SPAN

    def end_span(self, *_: object, **__: object) -> bool:
        return False

    def _drop(self, *_: object, **__: object) -> None:
        pass

    request_spans = count = count_session = count_phase = watch_budgets = _drop
    export_counters = retry = flush = _drop
