"""`agent-spend hook RUNTIME MOMENT`: tells an agent's hook whether a budget is used up.

`agent-spend setup hooks` installs it. It runs at every step, so it imports no engine and no prices.
"""

import json
import os
import sys
from collections.abc import Sequence
from contextlib import closing, suppress
from typing import get_args

from agent_spend._base import labels
from agent_spend._base.values import NANOS_PER_USD, Json, obj, text
from agent_spend._cli.background_watch import BackgroundWatch
from agent_spend._contract.agent_settings import Moment
from agent_spend._engine import shared_budgets
from agent_spend._engine.shared_budgets import BudgetUse
from agent_spend._ledger import open_store
from agent_spend._model.budgets import Budget, Rule, budgets_for, is_exempt
from agent_spend._model.settings import configured_rules
from agent_spend._sources import registry

_AMPLE_BUDGET = 10 * NANOS_PER_USD
"""With this much left of every budget, a hook does not wait for the last request to be recorded."""


def main(argv: list[str]) -> int:
    runtime = registry.named(argv[0]) if len(argv) == 2 else None
    moment = next((it for it in get_args(Moment) if [it] == argv[1:]), None)
    if runtime is None or runtime.settings is None or moment is None:
        print("agent-spend hook: only `agent-spend setup hooks` uses this", file=sys.stderr)
        return 1  # some agents treat status 2 as a refusal
    settings, event = runtime.settings(os.environ), read_event()
    watch = BackgroundWatch(settings.folder)
    rules = [rule for rule in configured_rules() if not rule.warn_only]
    if moment != "prompt":
        rules = [rule for rule in rules if rule.stop and moment == "step" and settings.stops_turns]
    reason = None
    try:
        session_id = text(settings.session_id(event))
        if rules:
            reason = _refusal(runtime.name, session_id, event, moment, rules, watch)
        # If a step's hook follows at once, it would have to wait for this watch. It starts its own.
        if reason or not (moment == "prompt" and settings.step_follows_prompt):
            watch.start(session_id)
    except Exception as error:  # the agent goes on, unless a budget fails closed
        print(f"agent-spend hook: {type(error).__name__}: {error}", file=sys.stderr)
        reason = reason or _fail_closed(rules, "the hook failed; run `agent-spend doctor`")
    if reason:
        print(json.dumps(settings.refusal(moment, f"agent-spend: {reason}")))
    return 0


def read_event() -> Json:
    """Read the JSON object that an agent passes on stdin. Anything else reads as empty."""
    with suppress(ValueError, RecursionError):
        return obj(json.loads(sys.stdin.buffer.read()))
    return {}


def budget_uses(
    runtime: str, session_id: str | None, event: Json, rules: Sequence[Rule], *, admitting: bool
) -> list[BudgetUse]:
    """Read the use of the budgets that a session falls under."""
    own, _ = labels.read_labels(os.environ.get(labels.SETTING, ""), str(event.get("cwd") or "."))
    wanted = list(budgets_for(rules, runtime, session_id, tuple(own.items())))
    return shared_budgets.read_once(wanted, admitting=admitting)


def _refusal(
    runtime: str,
    session_id: str | None,
    event: Json,
    moment: Moment,
    rules: Sequence[Rule],
    watch: BackgroundWatch,
) -> str | None:
    """Return why a budget does not let the agent go on, or None."""

    def read() -> list[BudgetUse]:
        uses = budget_uses(runtime, session_id, event, rules, admitting=True)
        each_turn = [rule for rule in rules if rule.kind == "send" and moment == "step"]
        return uses + [_turn_use(rule, runtime, session_id) for rule in each_turn]

    uses, is_in_time = read(), True
    if any(use.budget.rule.limit - use.spent < _AMPLE_BUDGET for use in uses):
        is_in_time, uses = watch.wait(), read()
    if refusal := shared_budgets.refusal(uses, set()):
        return str(refusal)
    if is_in_time and not watch.has_failed():
        return None
    problem = "the session files were not recorded; `agent-spend watch --once` shows why"
    return _fail_closed([use.budget.rule for use in uses], problem)


def _turn_use(rule: Rule, runtime: str, session_id: str | None) -> BudgetUse:
    """Read the cost of the session's newest open turn."""
    with closing(open_store()) as store:
        rows = [send.row for send in store.open_sends()]
    own = [row for row in rows if (row.runtime, row.session_id) == (runtime, session_id)][-1:]
    cost = sum(row.cost or 0 for row in own if not is_exempt(row.billing, rule.charged_only))
    return BudgetUse(Budget(rule), "", cost, certain=True)


def _fail_closed(rules: Sequence[Rule], problem: str) -> str | None:
    """Return a refusal that names the problem, if any of the budgets fails closed."""
    rule = next((rule for rule in rules if rule.fail_closed), None)
    return rule and f"the budget {rule.as_setting()} cannot be checked: {problem}"
