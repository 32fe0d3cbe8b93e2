"""Keeps what a program's tests spend apart from its ledger, its telemetry and other tests."""

import os
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass

from opentelemetry.context import get_current
from opentelemetry.metrics import NoOpMeter, NoOpMeterProvider
from opentelemetry.trace import NoOpTracerProvider, Span

from agent_spend._api.instrument import instrument, is_instrumented, uninstrument
from agent_spend._base.guard import forget_warnings
from agent_spend._base.values import dollars
from agent_spend._engine import lifecycle
from agent_spend._engine.scope import attached, root_scope, with_scope
from agent_spend._export import telemetry
from agent_spend._export.metrics import Metrics
from agent_spend._model.events import Charge, Started
from agent_spend._model.record import Outcome, Reason, Record, Tokens
from agent_spend._model.settings import parse_budgets
from agent_spend._pricing import price_file

__all__ = ["RecordedSend", "Spend", "isolated"]

_PREFIX = "AGENT_SPEND_"


@dataclass(frozen=True)
class RecordedSend:
    """Holds the figures of a send that has ended."""

    runtime: str
    agent_name: str | None
    session_id: str | None
    model: str | None
    phase: str | None
    labels: Mapping[str, str]
    outcome: Outcome
    cost_usd: float | None
    unmetered_reason: Reason | None
    stopped_by: str | None
    input_tokens: int
    output_tokens: int


class _Recording(telemetry.Telemetry):
    """Keeps each send's record, and exports nothing."""

    def __init__(self) -> None:
        super().__init__(NoOpTracerProvider(), NoOpMeterProvider(), Metrics(NoOpMeter("")))
        self.ended: list[tuple[Started, Record]] = []

    def end_span(
        self, send_id: str, span: Span, started: Started, record: Record, charges: Iterable[Charge]
    ) -> bool:
        self.ended.append((started, record))
        return False


class Spend:
    """Shows what was spent inside an `isolated` block, both during it and after it."""

    def __init__(self, recording: _Recording) -> None:
        self._recording, self._engine = recording, telemetry.engine()

    @property
    def sends(self) -> list[RecordedSend]:
        """Return the sends that have ended, in the order in which they started."""
        return [_describe(started, record) for started, record in self._ended()]

    @property
    def cost_usd(self) -> float:
        """Return the cost of those sends. It is a lower bound if one of them is unmetered."""
        return dollars(sum(record.cost or 0 for _, record in self._ended()))

    def _ended(self) -> list[tuple[Started, Record]]:
        self._engine.catch_up()
        return sorted(self._recording.ended, key=lambda pair: pair[0].started_ns)


@contextmanager
def isolated(
    *,
    budgets: str = "",
    labels: str = "",
    baggage: str = "",
    billing: str = "",
    prices: str | os.PathLike[str] = "",
    stream_usage: str = "",
) -> Iterator[Spend]:
    """Meter the whole process with an empty ledger and no export, until the block ends.

        with agent_spend.testing.isolated(budgets="tenant=5/day") as spend:
            ...
        assert spend.cost_usd < 0.10

    Each keyword stands for the `AGENT_SPEND_*` variable of that name, and the others are unset.
    """
    parse_budgets(budgets)  # a mistake would leave the test with no limit
    given = {"BUDGETS": budgets, "LABELS": labels, "BAGGAGE": baggage, "BILLING": billing}
    given |= {"PRICES": os.fspath(prices), "STREAM_USAGE": stream_usage, "LEDGER": "memory"}
    given["SETTINGS"] = os.devnull  # for an `agent-spend` command that the test starts
    with ExitStack() as stack:
        stack.enter_context(lifecycle.paused())  # so that it never reads the block's settings
        stack.callback(_set, _set({_PREFIX + name: it for name, it in given.items() if it}))
        stack.enter_context(telemetry.replaced(recording := _Recording()))
        stack.enter_context(lifecycle.replaced(telemetry.current))
        stack.enter_context(attached(with_scope(get_current(), root_scope())))
        if not is_instrumented():
            stack.callback(uninstrument)
            instrument()
        yield Spend(recording)


def _set(settings: Mapping[str, str]) -> dict[str, str]:
    """Replace all of agent-spend's variables, and return the earlier ones."""
    earlier = {name: os.environ.pop(name) for name in list(os.environ) if name.startswith(_PREFIX)}
    os.environ.update(settings)
    root_scope.cache_clear()
    price_file.configured.cache_clear()
    forget_warnings()
    return earlier


def _describe(started: Started, record: Record) -> RecordedSend:
    tokens = record.tokens or Tokens()
    return RecordedSend(
        runtime=record.runtime,
        agent_name=started.agent_name,
        session_id=record.session_id,
        model=record.model,
        phase=record.phase,
        labels=dict(record.labels),
        outcome=record.outcome,
        cost_usd=None if record.cost is None else dollars(record.cost),
        unmetered_reason=record.reason,
        stopped_by=record.stopped_by,
        input_tokens=tokens.input,
        output_tokens=tokens.output,
    )
