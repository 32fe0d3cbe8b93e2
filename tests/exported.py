"""In-process telemetry, read the way a backend would."""

from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import InMemoryMetricReader
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

from tests.internals import catch_up, restart, run_out_of_time

__all__ = ["TOLERANCE", "Exported", "catch_up", "is_exact_or_flagged", "restart", "run_out_of_time"]

TOLERANCE = 1e-6


class Exported:
    def __init__(self):
        self._exporter = InMemorySpanExporter()
        self.tracer_provider = TracerProvider(shutdown_on_exit=False)
        self.tracer_provider.add_span_processor(SimpleSpanProcessor(self._exporter))
        self._reader = InMemoryMetricReader()
        self.meter_provider = MeterProvider([self._reader], shutdown_on_exit=False)

    @property
    def spans(self):
        catch_up()
        return self.spans_so_far

    @property
    def spans_so_far(self):
        """Without waiting for the worker."""
        return list(self._exporter.get_finished_spans())

    @property
    def sends(self):
        """The spans of sends and of unprompted spend, in the order in which they started."""
        found = [span for span in self.spans if "agent_spend.unmetered" in span.attributes]
        return sorted(found, key=lambda span: span.start_time)

    @property
    def phases(self):
        return [span for span in self.spans if "agent_spend.phase.outcome" in span.attributes]

    def values(self, attribute):
        """One attribute of every send; None where it is absent."""
        return [span.attributes.get(attribute) for span in self.sends]

    @property
    def costs(self):
        return self.values("agent_spend.cost.usd")

    @property
    def reasons(self):
        return self.values("agent_spend.unmetered.reason")

    @property
    def outcomes(self):
        return self.values("agent_spend.outcome")

    def points(self, name):
        catch_up()
        return self.points_so_far(name)

    def points_so_far(self, name):
        data = self._reader.get_metrics_data()
        return [
            point
            for resource in (data.resource_metrics if data else ())
            for scope in resource.scope_metrics
            for metric in scope.metrics
            if metric.name == name
            for point in metric.data.data_points
        ]

    def total(self, name, where=None):
        wanted = (where or {}).items()
        return sum(p.value for p in self.points(name) if wanted <= p.attributes.items())


def is_exact_or_flagged(attributes, billed_usd):
    """The promise, for one send. An unmetered send's cost is a lower bound."""
    cost = attributes.get("agent_spend.cost.usd")
    if attributes["agent_spend.unmetered"]:
        return (cost or 0) <= billed_usd + TOLERANCE
    return (
        attributes["agent_spend.cost.source"] == "estimated" or abs(cost - billed_usd) <= TOLERANCE
    )
