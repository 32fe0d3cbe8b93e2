"""Checks values from outside, and limits how many are kept.

Whatever is missing, mistyped or absurd reads as None.
"""

from collections import OrderedDict
from decimal import Decimal
from typing import Any, TypeVar

Json = dict[str, Any]

NANOS_PER_USD = 10**9
"""Money is a whole number of billionths of a dollar everywhere but in exported telemetry."""

ROUNDING = 1000
"""The nanodollars by which two floating-point sums of the same costs may differ."""
MAX_USD = 1_000_000
MAX_TOKENS = 10**10
MAX_TEXT = 512
K = TypeVar("K")
V = TypeVar("V")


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


class Recent(OrderedDict[K, V]):
    """Keeps the keys that were `put` last."""

    def __init__(self, capacity: int = 1000) -> None:  # `pickle` calls it with no argument
        super().__init__()
        self._capacity = capacity

    def put(self, key: K, value: V) -> None:
        self[key] = value
        self.move_to_end(key)
        if len(self) > self._capacity:
            self.popitem(last=False)
