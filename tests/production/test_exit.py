import signal
import socket

import pytest

OPEN_IN_A_PHASE = """
    agent_spend.configure()
    agent_spend.phase("work").__enter__()
    spend(1, "s")
    leave_open(2)
"""
SIGNAL_AT = """
        def signal_at(line):
            def trace(frame, event, _):
                nonlocal line
                if frame.f_globals["__name__"].startswith("agent_spend"):
                    line -= 1
                    if line == 0:
                        sys.settrace(None)
                        signal.raise_signal(signal.SIGTERM)
                    return trace

            sys.settrace(trace)
"""


def assert_all_was_exported(service):
    assert service.costs == [1, 2]
    assert service.values("agent_spend.outcome") == ["passed", "died"]
    assert service.values("agent_spend.unmetered") == [False, True]
    phase = service.sink.spans[0].attributes
    assert (phase["agent_spend.phase.outcome"], phase["agent_spend.phase.cost.usd"]) == ("died", 3)
    assert service.sink.total("agent_spend.cost") == 3
    assert sorted(it.value for it in service.sink.points("agent_spend.session.cost")) == [1, 2]


@pytest.mark.parametrize(("ending", "status"), [("pass", 0), ("sys.exit(7)", 7), ("1 / 0", 1)])
def test_exit_with_a_send_open(service, ending, status):
    assert service.start(f"{OPEN_IN_A_PHASE}    {ending}").wait(120) == status
    assert_all_was_exported(service)


def test_exit_when_the_providers_were_made_after_the_first_send(service):
    service.run_quietly("""
        from opentelemetry import metrics, trace
        from opentelemetry.exporter.otlp.proto.http.metric_exporter import OTLPMetricExporter
        from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
        from opentelemetry.sdk.metrics import MeterProvider
        from opentelemetry.sdk.metrics.export import PeriodicExportingMetricReader
        from opentelemetry.sdk.trace import TracerProvider, export

        spend(1)
        provider = TracerProvider()
        provider.add_span_processor(export.BatchSpanProcessor(OTLPSpanExporter()))
        trace.set_tracer_provider(provider)
        reader = PeriodicExportingMetricReader(OTLPMetricExporter())
        metrics.set_meter_provider(MeterProvider([reader]))
        leave_open(2)
    """)
    assert service.costs == [2]
    assert service.sink.total("agent_spend.cost") == 3


def test_a_thread_that_outlasts_the_main_one_finishes_its_send(service):
    service.run_quietly("""
        def work():
            with agent_spend.send("acme") as send:
                threading.main_thread().join()
                send.report(Usage(cost_usd=1))
            leave_open(2)

        agent_spend.configure()
        threading.Thread(target=work).start()
    """)
    assert service.costs == [1, 2]
    assert service.values("agent_spend.unmetered") == [False, True]


@pytest.mark.parametrize("protocol", ["grpc", "http/protobuf"])
def test_sigterm_exports_and_still_kills(service, protocol):
    status, _ = service.terminate(
        OPEN_IN_A_PHASE + "    wait_for_signal()", **service.sink.env(protocol)
    )
    assert status == -signal.SIGTERM
    assert_all_was_exported(service)


def test_sigterm_when_every_send_is_on_another_thread_of_an_event_loop(service):
    source = """
        import asyncio

        async def main():
            await asyncio.to_thread(leave_open, 2)
            print("ready", flush=True)
            await asyncio.sleep(600)

        asyncio.run(main())
    """
    status, _ = service.terminate(source, launcher=["opentelemetry-instrument"])
    assert (status, service.costs) == (-signal.SIGTERM, [2])


@pytest.mark.parametrize("collector", ["refuses", "never answers"])
@pytest.mark.slow
def test_sigterm_does_not_wait_for_a_dead_collector(service, collector):
    with socket.socket() as dead:
        dead.bind(("127.0.0.1", 0))
        if collector == "never answers":
            dead.listen()
        status, _ = service.terminate(
            OPEN_IN_A_PHASE + "    wait_for_signal()",
            OTEL_EXPORTER_OTLP_ENDPOINT=f"http://127.0.0.1:{dead.getsockname()[1]}",
            OTEL_EXPORTER_OTLP_TIMEOUT="3600",
        )
    assert status == -signal.SIGTERM


@pytest.mark.slow
def test_sigterm_at_any_line_of_a_send_loses_nothing(service):
    """Each forked child gets the signal at another line of ours, whatever lock is held there."""
    output = service.run_quietly(
        SIGNAL_AT
        + """
        def child(line):
            spend(1, str(line))
            with agent_spend.send("acme", session_id=str(line)) as send:
                send.report(Usage(cost_usd=2))
                signal_at(line)
            sys.settrace(None)
            print(line, flush=True)
            signal.raise_signal(signal.SIGTERM)

        agent_spend.configure()
        for line in [*range(1, 60, 2), *range(60, 600, 30), 10**6]:
            if (pid := os.fork()) == 0:
                child(line)
            assert os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]) == -signal.SIGTERM
    """,
        PYTHONWARNINGS="ignore::DeprecationWarning",
    )
    assert output.split()[-1] == "1000000"
    lines = [*range(1, 60, 2), *range(60, 600, 30), 10**6]
    found = list(zip(service.values("gen_ai.conversation.id"), service.costs, strict=True))
    assert found == [(str(line), cost) for line in lines for cost in (1, 2)]
    assert service.sink.total("agent_spend.cost") == 3 * 49


@pytest.mark.slow
def test_sigterm_at_any_line_of_a_sends_start_loses_nothing(service):
    """Under budgets and in a phase, where a send's start waits for the worker."""
    output = service.run_quietly(
        SIGNAL_AT
        + """
        def child(line):
            leave_open(1)
            with agent_spend.budget(max_cost_usd=1000, key="k"), agent_spend.budget(max_sends=9):
                with agent_spend.phase("work") as phase:
                    signal_at(line)
                    phase.summary
                    agent_spend.send("other").__enter__()
                    sys.settrace(None)
            print(line, flush=True)
            signal.raise_signal(signal.SIGTERM)

        agent_spend.configure()
        for line in [*range(1, 400, 14), 10**6]:
            if (pid := os.fork()) == 0:
                child(line)
            assert os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]) == -signal.SIGTERM
    """,
        PYTHONWARNINGS="ignore::DeprecationWarning",
    )
    assert output.split()[-1] == "1000000"
    assert service.sink.total("agent_spend.cost") == 30


@pytest.mark.parametrize("order", ["handle(); start()", "start(); handle()"])
def test_a_handler_of_the_programs_is_left_alone(service, order):
    """Also one that calls the handler that it replaced."""
    status, output = service.terminate(f"""
        def handle():
            def on_sigterm(*args):
                if callable(before):
                    before(*args)
                print("draining")
                spend(4)
                sys.exit(5)

            before = signal.signal(signal.SIGTERM, on_sigterm)

        def start():
            agent_spend.configure()
            spend(1)

        {order}
        wait_for_signal()
    """)
    assert (status, output) == (5, "draining\n")
    assert service.costs == [1, 4]


@pytest.mark.parametrize(
    ("last", "env"), [("pass", {"AGENT_SPEND_SIGTERM": "off"}), ("agent_spend.uninstrument()", {})]
)
def test_the_sigterm_handler_can_be_turned_off(service, last, env):
    source = f"""{OPEN_IN_A_PHASE}
    {last}
    assert signal.getsignal(signal.SIGTERM) == signal.SIG_DFL
    wait_for_signal()
    """
    assert service.terminate(source, **env)[0] == -signal.SIGTERM
    assert 2 not in service.costs


@pytest.mark.slow
def test_exit_with_hundreds_of_sends_open_inside_another(service):
    """They are ended some at a time, and the outer one must still know what they cost."""
    service.run_quietly("""
        agent_spend.configure()
        outer = agent_spend.send("team", includes_nested=True).__enter__()
        inner = [agent_spend.send("acme", includes_nested=False) for _ in range(450)]
        for send in inner:
            send.__enter__().report(Usage(cost_usd=1))
        outer.report(Usage(cost_usd=457))
    """)
    assert sorted(service.costs) == [1] * 450 + [7]
    assert service.sink.total("agent_spend.cost") == 457
