"""Keeps the counters' sums, so that they are exact, bounded, and empty again after a fork."""

from collections.abc import Iterable

from opentelemetry.metrics import CallbackOptions, Meter, Observation

from agent_spend._base.guard import warn_once
from agent_spend._export import names, settings

Series = tuple[tuple[str, str | bool | None], ...]
"""A series' attributes. Those that are None are left out."""

OTHER = "_other"
MAX_VALUES = 200
MAX_SERIES = 1500  # below the SDK's 2,000, past which it drops every label
_ALWAYS_KEPT = {names.OUTCOME, names.UNMETERED, names.COST_SOURCE, names.BILLING, names.TOKEN_TYPE}
_OURS = {names.RUNTIME, names.MODEL, names.PHASE, names.PHASE_OUTCOME}
_WAY_OUT = (
    f". To keep a label off the metrics, name it in {settings.OFF_METRICS};"
    " `agent-spend report` still has all of its values"
)


class ValueCap:
    """Lets each label take a limited number of values; later ones all become `_other`."""

    def __init__(self) -> None:
        self._seen: dict[str, set[str]] = {}

    def apply(self, series: Series) -> Series:
        return tuple(
            (key, self.value(key, value) if isinstance(value, str) else value)
            for key, value in series
        )

    def value(self, key: str, value: str) -> str:
        if key not in self._seen and len(self._seen) >= MAX_VALUES:
            return OTHER
        seen = self._seen.setdefault(key, set())
        if value not in seen:
            if len(seen) >= MAX_VALUES:
                message = "the label %r has more than %d values; metrics show the rest as %r"
                way_out = "" if key in _OURS else _WAY_OUT
                warn_once(("label", key), message + way_out, key, MAX_VALUES, OTHER)
                return OTHER
            seen.add(value)
        return value


class Sum:
    """A sum of integers, exported in units of `scale`. Only the worker adds to it.

    If an amount is taken back after its export, the counter stands still until it is reached again.
    """

    def __init__(
        self, meter: Meter, cap: ValueCap, name: str, unit: str, description: str, scale: int = 1
    ) -> None:
        self._cap = cap
        self._scale = scale
        self.clear()
        self.instrument = meter.create_observable_counter(name, [self._observe], unit, description)

    def add(self, series: Series, amount: int) -> None:
        self._sums[series if series in self._sums else self._admit(series)] += amount

    def clear(self) -> None:
        self._sums: dict[Series, int] = {}
        self._exported: dict[Series, int] = {}

    def _admit(self, series: Series) -> Series:
        series = self._cap.apply(series)
        if series not in self._sums and len(self._sums) >= MAX_SERIES:
            message = "labels have more than %d combinations; metrics show the rest without them"
            warn_once("series", message + _WAY_OUT, MAX_SERIES)
            kept = (pair for pair in series if pair[0] in _ALWAYS_KEPT)
            series = ((names.RUNTIME, OTHER), *kept)
        self._sums.setdefault(series, 0)
        return series

    def _observe(self, _: CallbackOptions) -> Iterable[Observation]:
        for series, owed in self._sums.copy().items():
            amount = self._exported[series] = max(owed, self._exported.get(series, 0))
            attributes = {key: value for key, value in series if value is not None}
            yield Observation(amount if self._scale == 1 else amount / self._scale, attributes)
