"""OTLP export requests, decoded into plain values. Ids are hex and times are Unix nanoseconds."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from opentelemetry.proto.collector.metrics.v1.metrics_service_pb2 import ExportMetricsServiceRequest
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
from opentelemetry.proto.common.v1.common_pb2 import AnyValue, KeyValue
from opentelemetry.proto.metrics.v1.metrics_pb2 import Metric
from opentelemetry.proto.trace.v1 import trace_pb2


@dataclass(frozen=True)
class Span:
    name: str
    attributes: dict[str, Any]
    resource: dict[str, Any]
    trace_id: str
    span_id: str
    parent_id: str | None
    kind: str  # INTERNAL, CLIENT, ...
    status: str  # UNSET, OK or ERROR
    status_message: str
    events: list[tuple[str, dict[str, Any]]]  # name and attributes
    start: int
    end: int


@dataclass(frozen=True)
class Point:
    metric: str
    unit: str
    attributes: dict[str, Any]
    resource: dict[str, Any]
    value: float  # of a histogram, its sum
    count: int | None  # only a histogram has one
    exemplar_span_ids: list[str]
    time: int


def decode_spans(body: bytes) -> Iterator[Span]:
    for group in ExportTraceServiceRequest.FromString(body).resource_spans:
        resource = _attributes(group.resource.attributes)
        for scope in group.scope_spans:
            yield from (_span(span, resource) for span in scope.spans)


def decode_points(body: bytes) -> Iterator[Point]:
    for group in ExportMetricsServiceRequest.FromString(body).resource_metrics:
        resource = _attributes(group.resource.attributes)
        for scope in group.scope_metrics:
            for metric in scope.metrics:
                yield from _points(metric, resource)


def _span(span: trace_pb2.Span, resource: dict[str, Any]) -> Span:
    return Span(
        name=span.name,
        attributes=_attributes(span.attributes),
        resource=resource,
        trace_id=span.trace_id.hex(),
        span_id=span.span_id.hex(),
        parent_id=span.parent_span_id.hex() or None,
        kind=trace_pb2.Span.SpanKind.Name(span.kind).removeprefix("SPAN_KIND_"),
        status=trace_pb2.Status.StatusCode.Name(span.status.code).removeprefix("STATUS_CODE_"),
        status_message=span.status.message,
        events=[(event.name, _attributes(event.attributes)) for event in span.events],
        start=span.start_time_unix_nano,
        end=span.end_time_unix_nano,
    )


def _points(metric: Metric, resource: dict[str, Any]) -> Iterator[Point]:
    kind = metric.WhichOneof("data") or "sum"
    is_histogram = kind.endswith("histogram")
    for point in getattr(metric, kind).data_points:
        yield Point(
            metric=metric.name,
            unit=metric.unit,
            attributes=_attributes(point.attributes),
            resource=resource,
            value=point.sum if is_histogram else getattr(point, point.WhichOneof("value")),
            count=point.count if is_histogram else None,
            exemplar_span_ids=[exemplar.span_id.hex() for exemplar in point.exemplars],
            time=point.time_unix_nano,
        )


def _attributes(pairs: Iterable[KeyValue]) -> dict[str, Any]:
    return {pair.key: _value(pair.value) for pair in pairs}


def _value(value: AnyValue) -> Any:
    kind = value.WhichOneof("value")
    if kind == "array_value":
        return [_value(item) for item in value.array_value.values]
    return getattr(value, kind) if kind else None
