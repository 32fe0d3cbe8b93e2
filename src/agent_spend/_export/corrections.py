"""Changes our metrics on their way out, where a backend would otherwise add them up wrongly."""

import time
import uuid
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from opentelemetry.sdk.metrics.export import (
    AggregationTemporality,
    HistogramDataPoint,
    MetricsData,
    NumberDataPoint,
    Sum,
)
from opentelemetry.sdk.resources import Resource

from agent_spend._export import names

_NEW_INSTANCE_AFTER_SECONDS = 86_400.0


class Corrections:
    """Corrects the exports of one set of counters, in two cases.

    The SDK forgets a delta whose export failed, so it is added to the next. And a backend forgets
    a series that was silent for days, as on a sleeping laptop, and would count its total again.
    So after a day of silence the counters go on from zero, as a new instance.
    """

    def __init__(self) -> None:
        self._unsent_deltas: dict[object, float] = {}
        self._arrived: tuple[MetricsData, float] | None = None
        self._start: dict[object, Any] = {}
        self._instance: Resource | None = None

    def arrived(self, uncorrected: MetricsData) -> None:
        self._unsent_deltas, self._arrived = {}, (uncorrected, time.time())

    def apply(self, data: MetricsData) -> MetricsData:
        if self._arrived and time.time() > self._arrived[1] + _NEW_INSTANCE_AFTER_SECONDS:
            before, self._arrived = self._arrived[0], None
            self._start = {_key(m, p): p for m in _ours(before) for p in m.data.data_points}
            self._instance = Resource({names.INSTANCE: str(uuid.uuid4())})
        if self._instance is None and not any(map(_is_delta, _ours(data))):
            return data
        groups = []
        for group in data.resource_metrics:
            resource = group.resource.merge(self._instance) if self._instance else group.resource
            for scope in group.scope_metrics:
                if scope.scope.name == names.SCOPE:
                    ours = replace(scope, metrics=[*map(self._corrected, scope.metrics)])
                    groups.append(replace(group, resource=resource, scope_metrics=[ours]))
                else:
                    groups.append(replace(group, scope_metrics=[scope]))
        return MetricsData(groups)

    def _corrected(self, metric: Any) -> Any:
        points = list(metric.data.data_points)
        if not _is_delta(metric) and hasattr(metric.data, "aggregation_temporality"):
            points = [_since(self._start.get(_key(metric, point)), point) for point in points]
        elif isinstance(metric.data, Sum):
            for index, point in enumerate(points):
                key = _key(metric, point)
                value = self._unsent_deltas[key] = point.value + self._unsent_deltas.get(key, 0)
                points[index] = replace(point, value=value)
        return replace(metric, data=replace(metric.data, data_points=points))


def _ours(data: MetricsData) -> Iterator[Any]:
    scopes = (scope for group in data.resource_metrics for scope in group.scope_metrics)
    return (it for scope in scopes if scope.scope.name == names.SCOPE for it in scope.metrics)


def _is_delta(metric: Any) -> bool:
    return getattr(metric.data, "aggregation_temporality", None) == AggregationTemporality.DELTA


def _key(metric: Any, point: Any) -> object:
    return metric.name, frozenset(point.attributes.items())


def _since(start: Any, point: Any) -> Any:
    if isinstance(start, NumberDataPoint):
        rest: dict[str, Any] = {"value": round(point.value - start.value, 9)}
    elif isinstance(start, HistogramDataPoint):
        counts = [
            now - was for now, was in zip(point.bucket_counts, start.bucket_counts, strict=True)
        ]
        rest = {"count": sum(counts), "sum": point.sum - start.sum, "bucket_counts": counts}
    else:
        return point
    return replace(point, start_time_unix_nano=start.time_unix_nano, **rest)
