"""Reads the setting that says whether dollars are really charged, if the runtime does not."""

import os

from agent_spend._base.guard import warn_once
from agent_spend._base.labels import unquoted
from agent_spend._model.record import Billing

SETTING = "AGENT_SPEND_BILLING"
UNKNOWN = "unknown"

_WORDS: dict[str, Billing | None] = {
    "api": "api",
    "subscription": "subscription",
    UNKNOWN: None,
    "": None,
}


def read(setting: str) -> Billing | None:
    """Read the setting, or raise `ValueError`."""
    if (word := unquoted(setting).lower()) not in _WORDS:
        raise ValueError(f"{SETTING} must be api or subscription, not {setting!r:.40}")
    return _WORDS[word]


def configured() -> Billing | None:
    try:
        return read(os.environ.get(SETTING, ""))
    except ValueError as error:
        warn_once("billing", "%s; it is ignored", str(error))
        return None


def is_exempt(billing: Billing | None, charged_only: bool) -> bool:
    """Return whether a budget ignores a send. Dollars of an unknown kind may be charged."""
    return charged_only and billing == "subscription"
