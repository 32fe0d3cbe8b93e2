"""Provides `labels` and `budget`, which apply to the sends inside a block, and `check_budgets`."""

import math
from typing import get_args

from opentelemetry.context import get_current

from agent_spend._api.blocks import Activity, Block
from agent_spend._base.labels import check_label, check_name
from agent_spend._base.values import MAX_USD, NANOS_PER_USD
from agent_spend._contract.decoder import Decoder
from agent_spend._engine.block_budgets import BlockBudget, BlockLimits
from agent_spend._engine.scope import scope_of, with_scope
from agent_spend._model.budgets import Period, Rule
from agent_spend._sources.channels import connect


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
