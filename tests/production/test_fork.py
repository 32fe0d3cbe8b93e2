import urllib.request

import pytest

# Python 3.12 warns of a fork in any process that exports from a thread.
QUIET = {"PYTHONWARNINGS": "ignore::DeprecationWarning"}


def assert_counted_once(service, costs):
    sink = service.sink
    assert sorted(service.costs) == sorted(costs)
    for metric in "agent_spend.cost", "agent_spend.send.cost":
        assert sink.total(metric) == sum(costs)
    assert sink.total("agent_spend.sends") == len(costs)


def processes(service):
    return {p.resource["service.instance.id"] for p in service.sink.points("agent_spend.cost")}


@pytest.mark.parametrize("protocol", ["grpc", "http/protobuf"])
def test_a_forked_child_exports_only_its_own(service, protocol):
    source = """
        agent_spend.configure()
        with agent_spend.send("acme", session_id="s") as send:
            send.report(Usage(session_cost_usd=1))
        spend(8, "the parent's")
        with agent_spend.phase("work"), agent_spend.send("acme") as send:
            send.report(Usage(cost_usd=2))
            child = os.fork()
        if child:
            assert os.waitpid(child, 0)[1] == 0
        with agent_spend.send("acme", session_id="s") as send:
            send.report(Usage(session_cost_usd=1.75 if child else 1.25))
    """
    service.run(source, **service.sink.env(protocol))
    assert_counted_once(service, [1, 8, 2, 0.25, 0.5])
    assert service.sink.total("agent_spend.phases") == 1
    assert len(processes(service)) == 2
    gauge = service.sink.points("agent_spend.session.cost")
    assert sorted(point.value for point in gauge) == [1.25, 1.75, 2, 8]


@pytest.mark.slow
@pytest.mark.parametrize("method", ["fork", "spawn", "forkserver"])
def test_multiprocessing(service, method):
    source = f"""
        import concurrent.futures, multiprocessing

        agent_spend.configure()

        @agent_spend.phase("work")
        def work(cost):
            spend(cost)

        if __name__ == "__main__":
            context = multiprocessing.get_context({method!r})
            spend(1)
            process = context.Process(target=leave_open, args=[2])
            process.start()
            process.join()
            with context.Pool(2) as pool:  # leaving this block terminates the workers
                pool.map(work, [4] * 6)
            with concurrent.futures.ProcessPoolExecutor(1, context) as pool:
                pool.submit(work, 8).result()
    """
    service.run_quietly(source, **QUIET)
    assert_counted_once(service, [1, 2, *[4] * 6, 8])


@pytest.mark.slow
def test_a_child_that_is_terminated_at_birth_dies_and_exports_nothing(service):
    source = """
        agent_spend.configure()
        spend(1)
        for _ in range(30):
            if (child := os.fork()) == 0:
                time.sleep(20)
                os._exit(0)
            os.kill(child, signal.SIGTERM)
            assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == -signal.SIGTERM
    """
    service.run_quietly(source, **QUIET)
    assert_counted_once(service, [1])


@pytest.mark.slow
def test_forking_while_other_threads_send(service):
    source = """
        import contextvars

        def keep_sending():
            while not done.is_set():
                with agent_spend.send("busy"):
                    pass

        agent_spend.configure()
        done = threading.Event()
        with agent_spend.phase("work"):
            for _ in range(2):
                threading.Thread(target=contextvars.copy_context().run, args=[keep_sending]).start()
            for _ in range(10):
                if (child := os.fork()) == 0:
                    spend(1)
                    sys.exit()
                assert os.waitpid(child, 0)[1] == 0
            done.set()
    """
    service.run(source, OTEL_TRACES_EXPORTER="none")
    assert service.sink.total("agent_spend.cost") == 10


FIRST_USES = [
    ("_api.adapters", "agent_spend.send"),
    ("_api.adapters", "Send('acme').end('passed')"),
    ("_runtimes.claude.stream", "agent_spend.LineReader(['claude', '-p', 'Hi']).close(0)"),
    ("_runtimes.claude.hooks", "import claude_agent_sdk"),
]


@pytest.mark.slow
@pytest.mark.parametrize(("module", "use"), FIRST_USES)
def test_forking_while_another_thread_loads_a_part_of_ours(service, module, use):
    source = f"""
        from importlib.machinery import PathFinder
        from agent_spend.plugin import Send

        def first_use():
            {use}

        class Slowly:
            def find_spec(self, name, path, target):
                if name == "agent_spend.{module}":
                    spec = PathFinder.find_spec(name, path)
                    run = spec.loader.exec_module
                    spec.loader.exec_module = lambda it: [loading.set(), time.sleep(0.5), run(it)]
                    return spec

        loading = threading.Event()
        agent_spend.configure()
        sys.meta_path.insert(0, Slowly())
        threading.Thread(target=first_use).start()
        assert loading.wait(60)
        if (child := os.fork()) == 0:
            signal.alarm(60)
            __import__("agent_spend.{module}")
            spend(1)
            sys.exit()
        assert os.waitpid(child, 0)[1] == 0
    """
    service.run(source)
    assert service.sink.total("agent_spend.cost") == 1


def test_a_fork_right_after_the_first_send_prints_nothing(service):
    """filelock adds fork hooks as it loads, which fail if that happens during a fork."""
    source = """
        class Slowly:
            def find_spec(self, name, path, target):
                if name == "filelock":
                    loading.set()
                    time.sleep(0.5)

        loading = threading.Event()
        sys.meta_path.insert(0, Slowly())
        agent_spend.configure()
        leave_open(1)
        assert loading.wait(60)
        if (child := os.fork()) == 0:
            os._exit(0)
        os.waitpid(child, 0)
    """
    service.run_quietly(source, PYTHONWARNINGS="ignore::DeprecationWarning")
    assert service.sink.total("agent_spend.cost") == 1


@pytest.mark.slow
def test_forking_while_another_thread_declares_the_metrics(service):
    source = """
        from opentelemetry.sdk.metrics import Meter

        def slowly(*args, **options):
            declaring.set()
            time.sleep(0.25)
            return create(*args, **options)

        declaring, create = threading.Event(), Meter.create_histogram
        Meter.create_histogram = slowly
        agent_spend.configure()
        threading.Thread(target=spend, args=[1]).start()
        assert declaring.wait(60)
        if (child := os.fork()) == 0:
            spend(2)
            sys.exit()
        assert os.waitpid(child, 0)[1] == 0
    """
    service.run_quietly(source, **QUIET)
    assert_counted_once(service, [1, 2])


@pytest.mark.slow
def test_a_child_of_a_busy_process_still_collects_garbage(service):
    source = """
        import gc

        def keep_allocating():
            while not done.is_set():
                [[] for _ in range(20_000)]

        agent_spend.instrument()
        kept, done = [[] for _ in range(200_000)], threading.Event()
        threading.Thread(target=keep_allocating, daemon=True).start()
        for _ in range(20):
            time.sleep(0.002)
            if (child := os.fork()) == 0:
                cycle = []
                cycle.append(cycle)
                del cycle
                os._exit(0 if gc.collect() else 1)
            print(os.waitpid(child, 0)[1])
        done.set()
    """
    assert service.run_quietly(source, **QUIET).split() == ["0"] * 20


def test_forking_while_metrics_are_being_collected(service):
    source = """
        from opentelemetry import metrics

        def pause(_):
            if os.getpid() == parent:
                collecting.set()
                forked.wait()
            return []

        parent, collecting, forked = os.getpid(), threading.Event(), threading.Event()
        agent_spend.configure()
        spend(1)
        metrics.get_meter("app").create_observable_gauge("slow", [pause])
        threading.Thread(target=metrics.get_meter_provider().force_flush).start()
        collecting.wait()
        if (child := os.fork()) == 0:
            spend(2)
            sys.exit()
        forked.set()
        assert os.waitpid(child, 0)[1] == 0
    """
    service.run_quietly(source, **QUIET)
    assert_counted_once(service, [1, 2])


@pytest.mark.slow
@pytest.mark.parametrize("protocol", ["grpc", "http/protobuf"])
def test_gunicorn_with_a_preloaded_application(service, protocol):
    service.write("""
        spend(100)

        def app(environ, start_response):
            spend(1, "s")
            start_response("200 OK", [])
            return [b"ok"]
    """)
    address = f"127.0.0.1:{service.box.reserve_port()}"
    options = ["--preload", "--workers=2", "--max-requests=4", f"--bind={address}"]
    server = service.box.popen(
        ["opentelemetry-instrument", "gunicorn", *options, "app:app"], **service.sink.env(protocol)
    )
    assert any("Listening at" in line for line in server.stderr)
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    for _ in range(10):
        with direct.open(f"http://{address}", timeout=120) as response:
            assert response.read() == b"ok"
    server.terminate()
    errors = server.communicate(timeout=120)[1]
    assert server.returncode == 0, errors

    assert_counted_once(service, [100, *[1] * 10])
    assert len(processes(service)) >= 4
    assert service.values("agent_spend.session.cost.usd")[-1] == 10
