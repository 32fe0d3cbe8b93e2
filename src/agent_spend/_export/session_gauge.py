"""Exports each session's cost as a gauge, in bounded memory however many sessions there are."""

import time
from collections.abc import Iterable
from operator import itemgetter
from typing import NamedTuple

from opentelemetry.metrics import CallbackOptions, Meter, Observation

from agent_spend._base.guard import warn_once
from agent_spend._base.wire import dollars
from agent_spend._export import names, sdk_state
from agent_spend._export.settings import for_metrics
from agent_spend._model.record import Labels, Record

MAX_EXPORTED = 1900  # below the SDK's limit of 2,000 attribute sets
MAX_NEW = 1500  # leaves room for the expensive sessions that did not change
MAX_WAITING = 10_000
IDLE_SECONDS = 30 * 60

_Key = tuple[str, str | Labels]
"""The runtime, and the session or else the labels."""


class _Reading(NamedTuple):
    cost: int
    changed_at: float
    labels: Labels


class SessionGauge:
    """Exports the sessions that changed, and then the active ones, the most expensive first."""

    def __init__(self, meter: Meter) -> None:
        self.clear()
        self._ever_exported: set[_Key] = set()
        self.instrument = meter.create_observable_gauge(
            "agent_spend.session.cost", [self._observe], "{USD}", "A session's spend so far"
        )

    def clear(self) -> None:
        self._changed: dict[_Key, _Reading] = {}
        self._exported: dict[_Key, _Reading] = {}

    def update(self, record: Record, cost: int) -> None:
        """Note a session's cost. Sends with no session share a series, which has the highest."""
        labels = for_metrics(record.labels)
        key = record.runtime, record.session_id or labels
        highest = self._changed.get(key) or self._exported.get(key)
        if record.session_id or highest is None or highest.cost <= cost:
            self._changed[key] = _Reading(cost, time.monotonic(), labels)
        if len(self._changed) > MAX_WAITING + MAX_NEW:
            self._changed = _most_expensive(self._changed, MAX_WAITING)

    def select(self) -> None:
        """Choose the sessions for the next collection."""
        chosen = _most_expensive(self._changed, MAX_NEW)
        self._changed = {key: it for key, it in self._changed.items() if key not in chosen}
        since = time.monotonic() - IDLE_SECONDS
        before = self._exported.items()
        active = {key: it for key, it in before if key not in chosen and it.changed_at > since}
        self._exported = chosen | _most_expensive(active, MAX_EXPORTED - len(chosen))

    def _observe(self, _: CallbackOptions) -> Iterable[Observation]:
        released = sdk_state.forget(self.instrument)
        for key, reading in self._exported.items():
            if released or self._has_room(key):
                session = {names.SESSION: key[1]} if isinstance(key[1], str) else {}
                attributes = {names.RUNTIME: key[0], **session, **dict(reading.labels)}
                yield Observation(dollars(reading.cost), attributes)

    def _has_room(self, key: _Key) -> bool:
        """Say whether a provider that never releases a session can take this one."""
        if len(self._ever_exported) < MAX_EXPORTED:
            self._ever_exported.add(key)
        elif key not in self._ever_exported:
            message = "this meter provider holds %d sessions at most; later ones have only spans"
            warn_once("gauge", message, MAX_EXPORTED)
        return key in self._ever_exported


def _most_expensive(readings: dict[_Key, _Reading], limit: int) -> dict[_Key, _Reading]:
    """Return the sessions with the highest cost and, among equals, the newest."""
    return dict(sorted(readings.items(), key=itemgetter(1), reverse=True)[:limit])
