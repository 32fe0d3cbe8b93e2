"""Checks shared budgets from a short-lived process, as `agent-spend run` does before its child.

Nothing here imports OpenTelemetry, and with no budget set nothing else is imported either.
"""

import os
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from agent_spend._model.budgets import Rule
    from agent_spend._model.record import Labels

SETTING = "AGENT_SPEND_BUDGETS"


def configured_rules() -> tuple["Rule", ...]:
    """Returns the setting's budgets. One that cannot be read is left out, with a warning."""
    setting = os.environ.get(SETTING)
    if not setting:
        return ()
    from agent_spend._base.guard import warn_once
    from agent_spend._model.budget_setting import read_budgets

    rules, mistakes = read_budgets(setting)
    for mistake in mistakes:
        message = "an entry of %s is ignored, and limits nothing: %s"
        warn_once(("budget setting", mistake), message, SETTING, mistake)
    return rules


def preflight(
    runtime: str, session_id: str | None, labels: Mapping[str, str] | Iterable[tuple[str, str]]
) -> str | None:
    """Returns why a command must not start, or None. `labels` add to AGENT_SPEND_LABELS."""
    setting = os.environ.get(SETTING)
    if not setting:
        return None
    from agent_spend._base.labels import read_labels
    from agent_spend._model.budget_setting import parse_budgets

    try:
        rules = parse_budgets(setting)
    except ValueError as error:
        return f"{SETTING} cannot be read: {error}"
    inherited, _ = read_labels(os.environ.get("AGENT_SPEND_LABELS", ""))  # the send names mistakes
    in_force = tuple((inherited | dict(labels)).items())
    return _check(rules, runtime, session_id, in_force)


def _check(
    rules: tuple["Rule", ...], runtime: str, session_id: str | None, labels: "Labels"
) -> str | None:
    """Reads the ledger without the engine, whose thread and imports would delay the start."""
    from agent_spend._base.guard import guarded
    from agent_spend._engine import shared_budgets
    from agent_spend._ledger import open_store
    from agent_spend._ledger.ledger import Ledger
    from agent_spend._model.budget_matching import shares

    ledger, wanted = Ledger(open_store()), list(shares(rules, runtime, session_id, labels))
    uses = guarded(shared_budgets.read)(ledger, wanted, admitting=True)
    guarded(ledger.close)()
    refusal = shared_budgets.refusal(uses or (), warned=set())
    return None if refusal is None else str(refusal)
