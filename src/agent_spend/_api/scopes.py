"""Provides `labels`, `budget` and `phase`, which apply to the sends inside a block."""

import math
import time
from dataclasses import dataclass
from typing import Literal, get_args

from opentelemetry import trace
from opentelemetry.context import get_current

from agent_spend._api.blocks import Activity, Block
from agent_spend._base.finalisers import is_cancellation
from agent_spend._base.guard import guarded
from agent_spend._base.labels import check_label, check_name
from agent_spend._base.values import MAX_USD, NANOS_PER_USD, dollars
from agent_spend._contract.decoder import Decoder
from agent_spend._engine.scope import BlockBudget, BlockLimits, PhaseSums, scope_of, with_scope
from agent_spend._engine.worker import JobQueue
from agent_spend._export import spans, telemetry
from agent_spend._export.telemetry import connect, engine
from agent_spend._model.budgets import BudgetExceeded, Period, Rule

PhaseOutcome = Literal["passed", "failed", "died", "aborted", "cancelled", "ceiling", "send_budget"]


class labels(Block[Activity]):
    """Adds labels to the spans and metrics of the sends inside. An inner value replaces an outer.

    with agent_spend.labels(team="search"):
        ...
    """

    def __init__(self, /, **values: str | float) -> None:
        super().__init__()
        self._labels = {key: check_label(key, value) for key, value in values.items()}

    def _start(self) -> Activity:
        context = get_current()
        return Activity(with_scope(context, scope_of(context).with_labels(self._labels)))


class budget(Block[Activity]):
    """Limits the sends inside. Once a limit is reached, the next send raises `BudgetExceeded`.

    With `stop`, the limits of cost and time also end the running sends, whose calls then raise it
    too. Nested budgets all apply. With a `key`, every block of that key on the same ledger draws on
    one `max_cost_usd`, which starts again each `per`.

    `warn_only` logs instead of refusing. An unmetered send counts for `unmetered_cost_usd` at
    least. A shared budget that is `fail_closed` refuses sends while the ledger is unavailable.
    With `charged_only`, the limit of cost ignores sends on a subscription.
    """

    def __init__(
        self,
        *,
        max_sends: int | None = None,
        max_cost_usd: float | None = None,
        max_seconds: float | None = None,
        key: str | None = None,
        per: Period | None = None,
        warn_only: bool = False,
        fail_closed: bool = False,
        unmetered_cost_usd: float = 0,
        stop: bool = False,
        charged_only: bool = False,
    ) -> None:
        super().__init__()
        if max_sends is None and max_cost_usd is None and max_seconds is None:
            raise ValueError("a budget needs max_sends, max_cost_usd or max_seconds")
        if isinstance(max_sends, float):
            raise TypeError(f"max_sends must be a whole number, not {max_sends!r}")
        sends, seconds = _limit("max_sends", max_sends), _limit("max_seconds", max_seconds)
        cost = round(_limit("max_cost_usd", max_cost_usd) * NANOS_PER_USD, 0)
        assumed = _assumed(unmetered_cost_usd)
        if (assumed or charged_only) and max_cost_usd is None:
            option = "unmetered_cost_usd" if assumed else "charged_only"
            raise ValueError(f"{option} needs max_cost_usd")
        _check_stop(stop, warn_only, has_limit=max_cost_usd is not None or max_seconds is not None)
        self._limits: BlockLimits | Rule
        if key is None:
            if per is not None or fail_closed:
                raise ValueError("per and fail_closed are for a shared budget; give it a key")
            self._limits = BlockLimits(sends, cost, seconds, warn_only, assumed, stop, charged_only)
            return
        if max_sends is not None or max_seconds is not None:
            raise ValueError("a key shares only max_cost_usd; nest a budget for sends or seconds")
        if cost == math.inf:
            raise ValueError("a shared budget needs a finite max_cost_usd")
        if per is not None and per not in get_args(Period):
            raise ValueError(f"per must be 'hour', 'day' or 'month', not {per!r}")
        key = check_name("key", key)
        self._limits = Rule(
            "key", key, int(cost), per, None, warn_only, fail_closed, assumed, stop, charged_only
        )

    def _start(self) -> Activity:
        scope = scope_of(context := get_current())
        if isinstance(self._limits, Rule):
            scope = scope._replace(rules=(*scope.rules, self._limits))
        else:
            scope = scope._replace(block_budgets=(*scope.block_budgets, BlockBudget(self._limits)))
        return Activity(with_scope(context, scope))


def check_budgets() -> None:
    """Raise `BudgetExceeded` if a send that started here would be refused. This makes no send.

    It waits for one read of the ledger. Budgets for a session do not apply, as there is none yet.
    """
    connect(lambda _: Decoder()).admit("", None, refusable=True, sends=0)


def _check_stop(stop: bool, warn_only: bool, *, has_limit: bool) -> None:
    if not isinstance(stop, bool):
        raise TypeError(f"stop must be True or False, not {stop!r}")
    if stop and warn_only:
        raise ValueError("a budget cannot both stop sends and only warn")
    if stop and not has_limit:
        raise ValueError("stop needs max_cost_usd or max_seconds")


def _limit(name: str, value: object) -> float:
    if value is None:
        return math.inf
    if isinstance(value, bool) or not hasattr(value, "__float__"):
        raise TypeError(f"{name} must be a number, not {value!r}")
    if not float(value) >= 0:
        raise ValueError(f"{name} must be zero or more, not {value!r}")
    return float(value)


def _assumed(value: float | None) -> int:
    amount = 0 if value is None else _limit("unmetered_cost_usd", value)
    if amount > MAX_USD:
        raise ValueError(f"unmetered_cost_usd must be at most {MAX_USD}, not {value!r}")
    return round(amount * NANOS_PER_USD)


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
        self.worker, self.queue = self._engine.worker, JobQueue()
        self._outcome: PhaseOutcome | None = None
        self._left = False
        self._final: PhaseSummary | None = None
        scope = scope_of(get_current())
        self._sums = PhaseSums(name, scope.labels, depth=len(scope.phases))
        span = guarded(spans.start_phase)(self._telemetry.tracer, self._sums, started_ns)
        self._span = span or trace.INVALID_SPAN
        inside = scope._replace(phases=(*scope.phases, self._sums))
        super().__init__(with_scope(trace.set_span_in_context(self._span), inside))
        self.worker.post(self.queue, self._open)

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
            self._engine.worker.wait_fully(self.queue)
        return self._final or self._summarise()

    def finish(self, error: BaseException | None) -> None:
        self._left = True
        self._engine.worker.post(self.queue, self._end, error, time.time_ns())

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
