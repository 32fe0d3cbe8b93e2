"""Exports each session's cost as a gauge, in bounded memory however many sessions there are."""

import threading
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
    """Each collection has the sessions that changed, then the active ones, by cost."""

    def __init__(self, meter: Meter) -> None:
        self.clear()
        self._ever_exported: set[_Key] = set()
        self.instrument = meter.create_observable_gauge(
            "agent_spend.session.cost", [self._observe], "{USD}", "A session's spend so far"
        )

    def clear(self) -> None:
        self._lock = threading.Lock()  # between the worker and a collecting thread
        self._changed: dict[_Key, _Reading] = {}
        self._exported: dict[_Key, _Reading] = {}

    def update(self, record: Record, cost: int) -> None:
        """Sends with no session share a series, which shows the most expensive recent one."""
        labels = for_metrics(record.labels)
        key = record.runtime, record.session_id or labels
        with self._lock:
            highest = self._changed.get(key) or self._exported.get(key)
            if not record.session_id and highest is not None and highest.cost > cost:
                return
            self._changed[key] = _Reading(cost, time.monotonic(), labels)
            if len(self._changed) > MAX_WAITING + MAX_NEW:
                self._changed = _most_expensive(self._changed, MAX_WAITING)

    def _select(self) -> dict[_Key, _Reading]:
        with self._lock:
            chosen = _most_expensive(self._changed, MAX_NEW)
            for key in chosen:
                del self._changed[key]
            active_since = time.monotonic() - IDLE_SECONDS
            active = {
                key: reading
                for key, reading in self._exported.items()
                if key not in chosen and reading.changed_at > active_since
            }
            self._exported = chosen | _most_expensive(active, MAX_EXPORTED - len(chosen))
            return self._exported

    def _observe(self, _: CallbackOptions) -> Iterable[Observation]:
        released = sdk_state.forget(self.instrument)
        for key, reading in self._select().items():
            if released or self._has_room(key):
                session = {names.SESSION: key[1]} if isinstance(key[1], str) else {}
                attributes = {names.RUNTIME: key[0], **session, **dict(reading.labels)}
                yield Observation(dollars(reading.cost), attributes)

    def _has_room(self, key: _Key) -> bool:
        """For a provider that never releases a session: stop before it leaks or overflows."""
        if len(self._ever_exported) < MAX_EXPORTED:
            self._ever_exported.add(key)
        elif key not in self._ever_exported:
            message = "this meter provider holds %d sessions at most; later ones have only spans"
            warn_once("gauge", message, MAX_EXPORTED)
        return key in self._ever_exported


def _most_expensive(readings: dict[_Key, _Reading], limit: int) -> dict[_Key, _Reading]:
    """Return the sessions with the highest cost and, among equals, the newest."""
    return dict(sorted(readings.copy().items(), key=itemgetter(1), reverse=True)[:limit])
