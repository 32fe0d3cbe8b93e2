"""Helpers for writing a runtime: checked values, files, processes, prices and warnings."""

from datetime import datetime
from typing import TYPE_CHECKING

from agent_spend._base.file_readers import (
    Tail,
    convert,
    decode,
    offset_before,
    parse,
    read_backwards,
    read_sqlite,
    size,
)
from agent_spend._base.finalisers import is_cancellation, restore
from agent_spend._base.folders import has_changed, modified_ns
from agent_spend._base.forks import installed_version
from agent_spend._base.guard import guarded, log_fault, warn_once
from agent_spend._base.processes import (
    ancestors,
    command_line,
    descendants,
    is_alive,
    open_files,
    pid_namespace,
    processes_named,
    start_time,
)
from agent_spend._base.values import ROUNDING, Json, Recent, count, items, obj, text, usd
from agent_spend._model.events import request_key
from agent_spend._model.record import split
from agent_spend._model.usage import Usage, charge_of

if TYPE_CHECKING:
    from agent_spend._pricing.prices import Quote

__all__ = [
    "ROUNDING", "Json", "Recent", "Tail", "ancestors", "command_line", "convert", "count", "decode",
    "descendants", "guarded", "has_changed", "has_own_price", "installed_version", "is_alive",
    "is_cancellation", "is_listed", "items", "log_fault", "modified_ns", "obj", "offset_before",
    "open_files", "parse", "pid_namespace", "processes_named", "quote", "read_backwards",
    "read_sqlite", "request_key", "restore", "size", "split", "start_time", "text", "time_ns",
    "usd", "warn_once",
]  # fmt: skip


def time_ns(timestamp: object) -> int:
    """Return an ISO 8601 time as Unix nanoseconds, to the millisecond, or zero if it is none."""
    if not isinstance(timestamp, str):
        return 0
    try:
        at_ns = round(datetime.fromisoformat(timestamp).timestamp() * 1000) * 10**6
    except (ValueError, OverflowError, OSError):
        return 0
    return at_ns if 0 < at_ns < 2**63 else 0


def quote(usage: Usage, provider: str | None = None) -> "Quote":
    """Price a request's tokens before any discount, to compare with the runtime's own figure."""
    from agent_spend._pricing import prices

    return prices.quote(charge_of(usage), usage.provider or provider)


def has_own_price(model: str) -> bool:
    """Return whether the user's price file has rates for a model."""
    from agent_spend._pricing import price_file

    return price_file.configured().terms_for(model).rates is not None


def is_listed(model: str, provider: str | None = None) -> bool:
    """Return whether the public price list has a model."""
    from agent_spend._pricing import listing

    return listing.find(model, provider) is not None
