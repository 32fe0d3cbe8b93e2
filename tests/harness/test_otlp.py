import socket
import sys
from urllib.parse import urlsplit

import pytest

from harness.otlp import OtlpSink
from harness.sandbox import Sandbox

PROGRAM = """
from opentelemetry import metrics, trace

tracer, meter = trace.get_tracer("test"), metrics.get_meter("test")
cost = meter.create_counter("cost")
with tracer.start_as_current_span("phase"):
    with tracer.start_as_current_span("send", attributes={"agent_spend.unmetered": False}) as span:
        span.set_status(trace.StatusCode.ERROR)
        meter.create_histogram("duration").record(1.5)
cost.add(1, {"agent_spend.runtime": "a"})
metrics.get_meter_provider().force_flush()
cost.add(2, {"agent_spend.runtime": "a"})
cost.add(0.5, {"agent_spend.runtime": "b"})
"""


def export(sink, protocol, **env):
    with Sandbox() as box:
        argv = ["opentelemetry-instrument", sys.executable, "-c", PROGRAM]
        env |= {"OTEL_PYTHON_DISABLED_INSTRUMENTATIONS": "agent_spend"}
        done = box.run(argv, **sink.env(protocol), **env)
    assert (done.returncode, done.stderr) == (0, "")


@pytest.mark.slow
@pytest.mark.parametrize("protocol", ["http/protobuf", "grpc"])
def test_the_sink_keeps_what_the_real_exporters_send_across_an_outage(protocol):
    with OtlpSink() as sink:
        export(sink, protocol, OTEL_SERVICE_NAME="first")
        phase, send = sink.spans
        assert sink.wait_for(lambda: sink.sends) == [send]
        assert (phase.parent_id, send.parent_id, send.status) == (None, phase.span_id, "ERROR")
        assert send.resource["service.name"] == "first"
        assert (sink.total("cost"), sink.total("cost", runtime="a")) == (3.5, 3)
        assert [(point.value, point.count) for point in sink.points("duration")] == [(1.5, 1)]

        endpoint = sink.endpoint(protocol)
        sink.stop()
        with pytest.raises(ConnectionRefusedError):
            socket.create_connection(("127.0.0.1", urlsplit(endpoint).port))
        with socket.socket() as stranger, pytest.raises(OSError, match="in use"):
            stranger.bind(("127.0.0.1", urlsplit(endpoint).port))
        sink.start()
        assert sink.endpoint(protocol) == endpoint

        export(sink, protocol, OTEL_SERVICE_NAME="second", OTEL_EXPORTER_OTLP_COMPRESSION="gzip")
        assert (len(sink.sends), sink.total("cost")) == (2, 7)


def test_waiting_in_vain_raises():
    with OtlpSink() as sink, pytest.raises(TimeoutError):
        sink.wait_for(lambda: sink.sends, timeout=0.01)
