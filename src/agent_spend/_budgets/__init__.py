"""Budgets that processes share through the ledger. Loads before `agent-spend run` starts its child.

So nothing here imports OpenTelemetry, and with no budget set nothing else is imported either.
"""

import os
from collections.abc import Iterable, Mapping
from contextlib import suppress

SETTING = "AGENT_SPEND_BUDGETS"


def preflight(
    runtime: str, session_id: str | None, labels: Mapping[str, str] | Iterable[tuple[str, str]]
) -> str | None:
    """Why a command must not start, or None. `labels` add to those of AGENT_SPEND_LABELS."""
    setting = os.environ.get(SETTING)
    if not setting:
        return None
    from agent_spend._budgets import shared
    from agent_spend._budgets.setting import parse_budgets
    from agent_spend._labels import parse_labels

    try:
        rules = parse_budgets(setting)
    except ValueError as error:
        return f"{SETTING} cannot be read: {error}"
    inherited = {}
    with suppress(ValueError):  # the send warns of it
        inherited = parse_labels(os.environ.get("AGENT_SPEND_LABELS", ""))
    in_force = tuple((inherited | dict(labels)).items())
    return shared.refusal(shared.read(rules, runtime, session_id, in_force) or ())
