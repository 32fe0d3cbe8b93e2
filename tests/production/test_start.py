"""The ways to turn it on, each in a process of its own."""

import json

import pytest

ADAPTER = """
    class Adapter:
        def send(self):
            return 1.25

    agent_spend.wrap(Adapter, "send", runtime="acme", usage=lambda cost: Usage(cost_usd=cost))
    Adapter().send()
"""
PROTOCOLS = pytest.mark.parametrize("protocol", ["grpc", "http/protobuf"])


@PROTOCOLS
def test_configure_exports_by_the_standard_variables(service, protocol):
    source = "\n    agent_spend.configure(); agent_spend.configure()" + ADAPTER
    service.run_quietly(source, OTEL_SERVICE_NAME="bot", **service.sink.env(protocol))
    assert service.costs == [service.sink.total("agent_spend.cost")] == [1.25]
    assert service.sink.sends[0].resource["service.name"] == "bot"


@PROTOCOLS
def test_opentelemetry_instrument_with_only_an_adapter(service, protocol):
    service.run_quietly(
        ADAPTER,
        launcher=["opentelemetry-instrument"],
        **service.sink.env(protocol),
    )
    assert service.costs == [service.sink.total("agent_spend.cost")] == [1.25]


def test_configure_keeps_a_provider_of_the_programs(service):
    output = service.run_quietly("""
        from opentelemetry import trace
        from opentelemetry.sdk.trace import TracerProvider, export

        provider = TracerProvider()
        provider.add_span_processor(export.SimpleSpanProcessor(export.ConsoleSpanExporter()))
        trace.set_tracer_provider(provider)
        agent_spend.configure()
        spend(1)
    """)
    assert json.loads(output)["name"] == "invoke_agent acme"
    assert (service.costs, service.sink.total("agent_spend.cost")) == ([], 1)


@pytest.mark.slow
def test_configure_with_other_exporters(service):
    output = service.run_quietly(
        "agent_spend.configure(); spend(1)",
        OTEL_TRACES_EXPORTER="console",
        OTEL_METRICS_EXPORTER="none",
    )
    assert json.loads(output)["attributes"]["agent_spend.cost.usd"] == 1
    assert service.sink.spans == service.sink.points("agent_spend.cost") == []


@pytest.mark.parametrize(
    "setting", [{"OTEL_METRICS_EXPORTER": "statsd"}, {"OTEL_EXPORTER_OTLP_PROTOCOL": "http"}]
)
def test_configure_names_a_setting_that_it_cannot_follow(service, setting):
    process = service.start("agent_spend.configure()", **setting)
    assert f"ValueError: {next(iter(setting))}" in process.communicate()[1]


@PROTOCOLS
@pytest.mark.parametrize(
    ("variable", "value"),
    [
        ("OTEL_EXPORTER_OTLP_HEADERS", "Authorization: Bearer hunter2"),
        ("OTEL_EXPORTER_OTLP_METRICS_HEADERS", "Authorization: Bearer hunter2"),
        ("OTEL_EXPORTER_OTLP_COMPRESSION", "zstd"),
        ("OTEL_CONFIG_FILE", "otel.yaml"),
    ],
)
def test_configure_names_a_setting_that_it_goes_on_without(service, protocol, variable, value):
    env = service.sink.env(protocol) | {variable: value}
    [warning] = service.run("agent_spend.configure(); spend(1)", **env)[1].splitlines()
    assert (variable in warning, "hunter2" in warning) == (True, False)
    assert service.costs == [service.sink.total("agent_spend.cost")] == [1]


@PROTOCOLS
def test_configure_does_not_quote_a_header_that_cannot_be_sent(service, protocol):
    env = service.sink.env(protocol) | {"OTEL_EXPORTER_OTLP_HEADERS": "x-key=a%0Ahunter2"}
    [warning] = service.run("agent_spend.configure(); spend(1)", **env)[1].splitlines()
    assert ("OTEL_EXPORTER_OTLP_HEADERS" in warning, "hunter2" in warning) == (True, False)


@PROTOCOLS
@pytest.mark.parametrize("compression", ["none", "gzip"])
def test_configure_takes_the_standard_compressions(service, protocol, compression):
    env = service.sink.env(protocol) | {"OTEL_EXPORTER_OTLP_COMPRESSION": compression}
    service.run_quietly("agent_spend.configure(); spend(1)", **env)
    assert service.costs == [service.sink.total("agent_spend.cost")] == [1]


@pytest.mark.slow
def test_configure_exports_metrics_sooner_than_the_sdk_would(service):
    service.start("agent_spend.configure(); spend(1); wait_for_signal()")
    service.sink.wait_for(lambda: len(service.sink.requests["metrics"]) >= 2)  # the SDK's: 2 min
    assert service.sink.total("agent_spend.cost") == 1


@pytest.mark.parametrize("start", ["pass", "agent_spend.instrument()", "agent_spend.configure()"])
def test_without_an_sdk_the_api_works_and_says_nothing(service, start):
    source = f"""
        {start}
        with agent_spend.phase("work") as work:
            spend(1)
        leave_open(2)
        print(work.summary.cost_usd)
    """
    assert service.run_quietly(source, OTEL_SDK_DISABLED="true") == "1.0\n"
    assert service.sink.spans == []


@pytest.mark.slow
def test_instrumenting_twice_and_uninstrumenting_mid_send(service):
    source = """
        agent_spend.instrument()
        agent_spend.configure()
        with agent_spend.send("acme") as send:
            agent_spend.uninstrument()
            send.report(Usage(cost_usd=1))
        agent_spend.instrument()
        spend(2)
    """
    service.run_quietly(source, launcher=["opentelemetry-instrument"])
    assert service.costs == [1, 2]
    assert service.sink.total("agent_spend.cost") == 3


def test_instrumenting_loads_no_agent_sdk_and_no_prices(service):
    loaded = set(service.run_quietly("agent_spend.instrument(); print(*sys.modules)").split())
    sdks = {"claude_agent_sdk", "openai_codex", "copilot", "opencode_ai", "acp"}
    assert {"agent_spend", "opentelemetry.trace"} <= loaded
    assert not loaded & {*sdks, "genai_prices", "pydantic", "grpc", "opentelemetry.sdk.trace"}
