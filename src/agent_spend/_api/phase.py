"""Provides `phase`, a named part of the work. Its span is its sends' parent, and has their sums."""

import time
from dataclasses import dataclass
from typing import Literal, get_args

from opentelemetry import trace
from opentelemetry.context import get_current

from agent_spend._api.blocks import Activity, Block
from agent_spend._base.finalisers import is_cancellation
from agent_spend._base.guard import guarded
from agent_spend._base.labels import check_name
from agent_spend._base.values import dollars
from agent_spend._engine.groups import PhaseSums
from agent_spend._engine.scope import scope_of, with_scope
from agent_spend._engine.worker import Lane
from agent_spend._export import spans, telemetry
from agent_spend._model.refusal import BudgetExceeded
from agent_spend._sources.channels import engine

PhaseOutcome = Literal["passed", "failed", "died", "aborted", "cancelled", "ceiling", "send_budget"]


@dataclass(frozen=True)
class PhaseSummary:
    """Holds the figures of a phase's span. A send that is still open counts as unmetered."""

    name: str
    outcome: PhaseOutcome | None
    """None while the phase is open and has none set."""
    cost_usd: float | None
    """A lower bound if any send is unmetered; None if there were sends and no cost is known."""
    sends: int
    unmetered_sends: int
    input_tokens: int
    output_tokens: int
    cache_read_tokens: int
    cache_write_tokens: int


class Phase(Activity):
    """Represents one entry into a `phase` block. Its sums include the phases inside it."""

    def __init__(self, name: str, started_ns: int | None = None) -> None:
        self.name = name
        self._engine, self._telemetry = engine(), telemetry.current()
        self.worker, self.lane = self._engine.worker, Lane()
        self._outcome: PhaseOutcome | None = None
        self._left = False
        self._final: PhaseSummary | None = None
        scope = scope_of(get_current())
        self._sums = PhaseSums(name, scope.labels, depth=len(scope.phases))
        span = guarded(spans.start_phase)(self._telemetry.tracer, self._sums, started_ns)
        self._span = span or trace.INVALID_SPAN
        inside = scope._replace(phases=(*scope.phases, self._sums))
        super().__init__(with_scope(trace.set_span_in_context(self._span), inside))
        self.worker.post(self.lane, self._open)

    def set_outcome(self, outcome: PhaseOutcome) -> None:
        """Say how the phase went. This holds however the block is then left."""
        if outcome not in get_args(PhaseOutcome):
            choices = ", ".join(get_args(PhaseOutcome))
            raise ValueError(f"{outcome!r} is not an outcome; choose from {choices}")
        if self._left or self._final is not None:
            raise RuntimeError(f"the phase {self.name!r} has ended; set its outcome in the block")
        self._outcome = outcome

    @property
    def summary(self) -> PhaseSummary:
        """Return the sums so far. They are final once the block is left."""
        if self._final is None:
            self._engine.worker.wait_fully(self.lane)
        return self._final or self._summarise()

    def finish(self, error: BaseException | None) -> None:
        self._left = True
        self._engine.worker.post(self.lane, self._end, error, time.time_ns())

    # On the worker

    def _open(self) -> None:
        self._engine.phases[self._sums] = lambda: self._export("died", None, time.time_ns())

    async def _end(self, error: BaseException | None, at_ns: int) -> None:
        await self._engine.after_sends(self._sums.open)
        self._engine.recorder.write_ended()
        error_type = None if error is None else type(error).__qualname__
        self._export(self._outcome_of(error), error_type, at_ns)

    def _export(self, outcome: PhaseOutcome, error_type: str | None, at_ns: int) -> None:
        if self._engine.phases.pop(self._sums, None) is None:
            return
        self._outcome = outcome = self._outcome or outcome
        self._final, sums = self._summarise(), self._sums
        count = self._telemetry.counters.count_phase
        sums.outcome = outcome
        count(self.name, outcome, sums.labels, sums.own_cost, 1)
        sums.count_late = lambda cost: count(self.name, outcome, sums.labels, cost, 0)
        spans.end_phase(self._span, sums, outcome, error_type, at_ns)

    def _summarise(self) -> PhaseSummary:
        sums = self._sums
        return PhaseSummary(
            name=self.name,
            outcome=self._outcome,
            cost_usd=None if sums.known_cost is None else dollars(sums.known_cost),
            sends=sums.sends,
            unmetered_sends=sums.sends - sums.metered,
            input_tokens=sums.tokens.input,
            output_tokens=sums.tokens.output,
            cache_read_tokens=sums.tokens.cache_read,
            cache_write_tokens=sums.tokens.cache_write,
        )

    def _outcome_of(self, error: BaseException | None) -> PhaseOutcome:
        while isinstance(error, BaseExceptionGroup):  # from a task group
            errors: tuple[BaseException, ...] = error.exceptions
            error = next((e for e in errors if not is_cancellation(e)), errors[0])
        if error is None:
            return "passed"
        if isinstance(error, BudgetExceeded):
            return "send_budget" if error.limit == "sends" else "ceiling"
        if is_cancellation(error):
            return "cancelled"
        if not isinstance(error, Exception):
            return "aborted"
        return "died" if self._sums.last_send_died else "failed"


class phase(Block[Phase]):
    """Groups the sends inside under one span, which ends before control leaves the block.

    with agent_spend.phase("review") as review:
        ...
        review.set_outcome("failed")
    print(review.summary.cost_usd)
    """

    def __init__(self, name: str) -> None:
        super().__init__()
        self._name = check_name("a phase's name", name)

    def _start(self) -> Phase:
        return Phase(self._name)
