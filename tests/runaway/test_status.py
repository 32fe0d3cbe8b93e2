import os
from datetime import UTC, datetime, timedelta

import pytest

import agent_spend
from agent_spend import Usage
from harness.sandbox import Sandbox
from tests.core.support import spend
from tests.exported import restart
from tests.run.runner import until
from tests.runaway.support import status

BUDGETS = "team=10/day stop, session=5, total=100/month warn-only, send=3"


@pytest.fixture
def box():
    with Sandbox() as started:
        yield started


def settings():
    return {name: value for name, value in os.environ.items() if name.startswith("AGENT_SPEND_")}


@pytest.mark.parametrize("workers_have_budgets", [True, False])
def test_open_sends_and_what_is_left_of_each_budget(
    exported, shared_ledger, box, monkeypatch, workers_have_budgets
):
    monkeypatch.setenv("AGENT_SPEND_BUDGETS", BUDGETS if workers_have_budgets else "")
    restart()
    env = settings() | {"AGENT_SPEND_BUDGETS": BUDGETS}
    with agent_spend.labels(team="search"), agent_spend.phase("work"):
        spend("s", cost_usd=1)
        with agent_spend.send("acme", session_id="s") as send:
            send.report(Usage(cost_usd=0.5))
            assert exported.total("agent_spend.cost") == 1.5
            found, text = status(box, **env), box.run(["agent-spend", "status"], **env).stdout

    [send] = found["open_sends"]
    assert 0 <= send.pop("age_seconds") <= (since(send.pop("started"))).total_seconds() + 1
    assert send == {
        "runtime": "acme",
        "session": "s",
        "phase": "work",
        "labels": {"team": "search"},
        "cost_usd": 0.5,
        "process_alive": True,
    }
    uses = [(b["subject"], b["used_usd"], b["left_usd"], b["action"]) for b in found["budgets"]]
    assert uses == [
        ("search", 1.5, 8.5, "stop"),
        ("acme/s", 1.5, 3.5, "refuse"),
        (None, 1.5, 98.5, "warn"),
        (None, 0.5, 2.5, "stop"),
    ]
    day, session, *_ = (budget["resets"] for budget in found["budgets"])
    assert (day[10:], session) == ("T00:00:00+00:00", None)
    assert -since(day) <= timedelta(days=1)
    assert all(word in text for word in ("acme", "$0.5000", "phase=work,team=search", "$8.50"))
    assert status(box, **env)["open_sends"] == []


def since(moment):
    return datetime.now(UTC) - datetime.fromisoformat(moment)


@pytest.mark.slow
def test_a_dead_process_is_marked(service, path):
    env = {"AGENT_SPEND_LEDGER": str(path)}
    process = service.start("leave_open(2); wait_for_signal()", **env)
    until(lambda: [s["cost_usd"] for s in status(service.box, **env)["open_sends"]] == [2])
    process.kill()
    process.wait()
    assert [s["process_alive"] for s in status(service.box, **env)["open_sends"]] == [False]
    assert "agent-spend flush" in service.box.run(["agent-spend", "status"], **env).stdout


def test_a_label_cannot_steer_the_terminal(exported, box):
    with agent_spend.labels(team="a\x1b[2Jb"), agent_spend.send("acme"):
        assert exported.total("agent_spend.sends.open") == 1
        text = box.run(["agent-spend", "status"], **settings()).stdout
    assert ("team=a" in text, "\x1b" in text) == (True, False)


def test_without_a_ledger_it_says_so_and_makes_none(box, path):
    done = box.run(["agent-spend", "status"], **settings())
    assert (done.returncode, done.stdout, path.exists()) == (0, "No send is under way.\n", False)


def test_a_ledger_that_cannot_be_read_is_an_error(box, path):
    path.write_bytes(b"not a database" * 100)
    done = box.run(["agent-spend", "status"], **settings())
    assert (done.returncode, done.stdout, "cannot be read" in done.stderr) == (1, "", True)
