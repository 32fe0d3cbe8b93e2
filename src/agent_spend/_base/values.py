"""Checks values from outside. Whatever is missing, mistyped or absurd reads as None."""

from decimal import Decimal
from typing import Any

Json = dict[str, Any]

NANOS_PER_USD = 10**9
"""Money is a whole number of billionths of a dollar everywhere but in exported telemetry."""

MAX_USD = 1_000_000
MAX_TOKENS = 10**10
MAX_TEXT = 512


def obj(value: object) -> Json:
    """Return the value if it is a JSON object, or else an empty one."""
    return value if isinstance(value, dict) else {}


def items(value: object) -> list[Any]:
    """Return the value if it is a JSON array, or else an empty one."""
    return value if isinstance(value, list) else []


def text(value: object) -> str | None:
    """Return the value if it is an id or a name that is safe to store and to export."""
    if isinstance(value, str) and 0 < len(value) <= MAX_TEXT and value.isprintable():
        return value
    return None


def count(value: object) -> int | None:
    """Return the value if it can be a number of tokens or requests."""
    return value if type(value) is int and 0 <= value <= MAX_TOKENS else None


def usd(value: object) -> int | None:
    """Return an amount in dollars as nanodollars."""
    if type(value) is float and 0 <= value <= MAX_USD:  # nearly always
        return round(value * NANOS_PER_USD)
    if isinstance(value, Decimal):
        value = float(value) if value.is_finite() else None
    if isinstance(value, int | float) and not isinstance(value, bool) and 0 <= value <= MAX_USD:
        return round(value * NANOS_PER_USD)
    return None


def dollars(nanos: int) -> float:
    return nanos / NANOS_PER_USD
