"""A refused send never reaches the child."""

import pytest

from tests.ledger.servers import Redis
from tests.run.runner import SPEND, metered

REFUSED = 77
PROMPT = b'{"prompt": "hi"}\n'
ANSWER = """
with open("received", "wb", buffering=0) as received:
    for line in sys.stdin.buffer:
        received.write(line)
        print('{"cost": 0.25}' if b"prompt" in line else "{}", flush=True)
"""


@pytest.mark.slow
def test_a_used_up_budget_keeps_the_command_from_starting(run, sink):
    env = sink.env() | {"AGENT_SPEND_BUDGETS": "team=0.25/month"}
    assert run.finish(metered(SPEND, "--label", "team=search"), **env)[0] == 0
    code, stdout, stderr = run.finish(metered(SPEND, "--label", "team=search"), **env)
    assert (code, stdout) == (REFUSED, b"")
    [message] = stderr.splitlines()
    assert all(word in message for word in ("search", "$0.25", "used up"))
    assert run.finish(metered(SPEND, "--label", "team=ads"), **env)[0] == 0
    assert len(sink.sends) == 2


def test_a_budget_that_only_warns_lets_it_run(run):
    env = {"AGENT_SPEND_BUDGETS": "total=0.25/month warn-only"}
    run.finish(metered(SPEND), **env)
    code, stdout, stderr = run.finish(metered(SPEND), **env)
    assert (code, b"0.25" in stdout, stderr.count("used up")) == (0, True, 1)


@pytest.mark.slow
@pytest.mark.parametrize(
    "refused",
    [PROMPT + b"{}\n", PROMPT.strip(), b'{"prompt": "' + b"x" * (17 << 20) + b'"}\n'],
    ids=["line", "unterminated", "too-long-to-read"],
)
def test_a_refused_prompt_ends_the_input(run, sink, refused):
    command = metered(ANSWER, "--phase", "chat", runtime="toy")
    env = sink.env() | {"AGENT_SPEND_BUDGETS": "session=0.50"}
    process = run.start(command, **env)
    admitted = [PROMPT, PROMPT, b'{"interrupt": true}\r\n']
    for line in admitted:
        process.stdin.write(line)
        process.stdin.flush()
        process.stdout.readline()
    stdout, stderr = process.communicate(refused)
    assert (process.returncode, stdout) == (REFUSED, b"")
    assert all(word in stderr.decode() for word in ("session", "$0.5", "used up"))
    assert (run.box.cwd / "received").read_bytes() == b"".join(admitted)
    assert (len(sink.sends), sink.total("agent_spend.cost")) == (2, 0.5)
    assert sink.total("agent_spend.phases", **{"agent_spend.phase.outcome": "ceiling"}) == 1
    assert run.finish(command, **env)[:2] == (REFUSED, b"")  # it resumes the same session


def test_a_setting_that_cannot_be_read_keeps_the_command_from_starting(run):
    code, stdout, stderr = run.finish(metered(SPEND), AGENT_SPEND_BUDGETS="team=5/week")
    assert (code, stdout) == (REFUSED, b"")
    assert all(word in stderr for word in ("AGENT_SPEND_BUDGETS", "team=5/week"))


@pytest.mark.slow
def test_the_gauge_includes_the_run_itself(run, sink):
    env = sink.env() | {"AGENT_SPEND_BUDGETS": "team=1/month, session=2"}
    for _ in range(2):
        run.finish(metered(SPEND, "--label", "team=search"), **env)
    gauge = "agent_spend.budget.utilization"
    assert sorted(point.value for point in sink.points(gauge, team="search")) == [0.25, 0.5]
    sessions = sink.points(gauge, **{"agent_spend.budget.key": "session"})
    assert sorted(point.value for point in sessions) == [0.125, 0.25]


@pytest.mark.slow
def test_killed_runs_use_up_a_budget_that_assumes_their_cost(run):
    env = {"AGENT_SPEND_BUDGETS": "total=1/month unmetered=0.50"}
    killed = metered("os.kill(os.getpid(), signal.SIGKILL)")
    assert [run.finish(killed, **env)[0] == REFUSED for _ in range(3)] == [False, False, True]


def test_a_budget_in_redis_with_the_server_up_and_down(run, tmp_path):
    def status(setting):
        env = {"AGENT_SPEND_LEDGER": server.url, "AGENT_SPEND_BUDGETS": setting}
        code, stdout, stderr = run.finish(metered(SPEND), **env)
        assert bool(stdout) == (code == 0)
        return code, "unavailable" in stderr

    with Redis(tmp_path) as server:
        assert [status("total=0.25/month") for _ in range(2)] == [(0, False), (REFUSED, False)]
        with server.stopped():
            assert status("total=0.25/month") == (0, True)
            assert status("total=9/month fail-closed") == (REFUSED, True)
