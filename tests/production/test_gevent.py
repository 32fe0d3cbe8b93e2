"""gevent replaces threads and locks, before or after agent-spend has started its worker."""

import signal
import urllib.request
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.production.test_fork import assert_counted_once

PATCH = "from gevent import monkey; monkey.patch_all()"
INSTRUMENT = ["opentelemetry-instrument"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("launcher", "options", "set_up", "protocol"),
    [
        (INSTRUMENT, [], "", "grpc"),
        ([], ["--preload"], "agent_spend.configure(); spend(100)", "grpc"),
        ([], ["--preload"], f"{PATCH}; agent_spend.configure(); spend(100)", "http/protobuf"),
    ],
    ids=["opentelemetry-instrument", "preload", "preload of an application that patches"],
)
def test_gunicorn(service, launcher, options, set_up, protocol):
    service.write(f"""
        {set_up}

        def app(environ, start_response):
            with agent_spend.phase("request") as request:
                spend(1)
            start_response("200 OK", [])
            return [str(request.summary.cost_usd).encode()]
    """)
    address = f"127.0.0.1:{service.box.reserve_port()}"
    server = service.box.popen(
        [
            *launcher,
            "gunicorn",
            "-k",
            "gevent",
            "-t",
            "0",
            f"--bind={address}",
            *options,
            "app:app",
        ],
        **service.sink.env(protocol),
    )
    assert any("Listening at" in line for line in server.stderr)

    def get(_):
        direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with direct.open(f"http://{address}", timeout=90) as response:
            return response.read()

    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(get, range(16))) == [b"1.0"] * 16
    server.terminate()
    errors = server.communicate(timeout=120)[1]
    assert server.returncode == 0, errors
    assert "agent-spend:" not in errors
    assert_counted_once(service, [1] * 16 + [100] * bool(set_up))


@pytest.mark.parametrize("launcher", [INSTRUMENT, []], ids=["worker first", "patch first"])
def test_a_program_that_patches_itself_and_is_terminated(service, launcher):
    source = f"""
        {PATCH}
        import gevent

        agent_spend.configure()
        gevent.joinall([gevent.spawn(spend, 1) for _ in range(20)], raise_error=True)
        leave_open(2)
        print("ready", flush=True)
        time.sleep(600)
    """
    status, _ = service.terminate(source, launcher=launcher, PYTHONWARNINGS="ignore")
    assert status == -signal.SIGTERM
    assert_counted_once(service, [1] * 20 + [2])
