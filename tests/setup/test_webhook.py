"""AGENT_SPEND_WEBHOOK, with a loopback server in the place of Slack."""

import json
import logging
import sys

import pytest

import agent_spend
from agent_spend import Usage
from harness.sandbox import Sandbox
from tests.claude.written import Session
from tests.core.support import spend
from tests.exported import restart
from tests.run.runner import until
from tests.slack import SECRET, slack_server


@pytest.fixture
def slack():
    with slack_server() as server:
        yield server


@pytest.fixture
def box(slack):
    with Sandbox() as made:
        made.env["AGENT_SPEND_WEBHOOK"] = slack.url
        yield made


@pytest.fixture
def with_budgets(slack, monkeypatch):
    def configure(budgets, **env):
        env |= {"AGENT_SPEND_BUDGETS": budgets, "AGENT_SPEND_WEBHOOK": slack.url, "no_proxy": "*"}
        for name, value in env.items():
            monkeypatch.setenv(name, value)
        restart()

    return configure


def states(slack):
    return [text.partition("all sends ")[2].partition(" (")[0] for text in slack.texts]


def run(box, usd, budgets):
    result = {"type": "result", "subtype": "success", "session_id": str(usd), "total_cost_usd": usd}
    cat = ["sh", "-c", "exec cat", "-", "-p", "--output-format", "stream-json"]
    command = ["agent-spend", "run", "--runtime", "claude", "--", *cat]
    return box.run(command, input=json.dumps(result) + "\n", AGENT_SPEND_BUDGETS=budgets)


@pytest.mark.parametrize("ledger", [{}, {"AGENT_SPEND_LEDGER": "memory"}])
def test_each_level_is_posted_once_while_the_send_is_open(slack, with_budgets, ledger):
    with_budgets("total=10/day warn-only", **ledger)
    spend("a", cost_usd=7.99)
    with agent_spend.send("acme") as send:
        send.report(Usage(cost_usd=0.01))
        until(lambda: slack.texts)
        send.report(Usage(cost_usd=2))
        until(lambda: slack.texts[1:])
    spend("b", cost_usd=1)
    restart()
    assert states(slack) == ["has reached 80%: $8.00 spent", "is used up: $10.00 spent"]


@pytest.mark.slow
def test_processes_that_share_a_budget_post_once_between_them(slack, box):
    program = """if True:
        import agent_spend
        for _ in range(5):
            with agent_spend.send("acme") as send:
                send.report(agent_spend.Usage(cost_usd=1))
    """
    env = {"AGENT_SPEND_BUDGETS": "total=24/month, total=20/day warn-only"}
    for process in [box.popen([sys.executable, "-c", program], **env) for _ in range(4)]:
        assert process.wait() == 0
    assert sum("per month for all sends has reached 80%" in it for it in slack.texts) == 1
    assert sum("per day for all sends is used up" in it for it in slack.texts) == 1
    assert len(slack.texts) <= 3


@pytest.mark.slow
def test_a_short_run_posts_before_it_exits_and_the_next_makes_up_for_a_failure(slack, box):
    slack.statuses = [500] * 10
    done = run(box, 9, "total=10/day")
    assert (done.returncode, slack.texts) == (0, [])
    assert "could not be posted to AGENT_SPEND_WEBHOOK: the answer was HTTP 500" in done.stderr
    assert SECRET not in done.stderr
    slack.statuses = []
    run(box, 0.5, "total=10/day")
    assert [state[:15] for state in states(slack)] == ["has reached 80%"]
    assert not any(SECRET.encode() in it.read_bytes() for it in box.home.rglob("*") if it.is_file())


@pytest.mark.slow
def test_a_post_is_retried_holds_up_no_send_and_logs_no_url(slack, with_budgets, caplog):
    caplog.set_level(logging.DEBUG)
    with_budgets("total=1/day warn-only")
    slack.answering.clear()
    slack.statuses = [503, 302]
    for session in "abc":
        spend(session, cost_usd=1)
    assert (slack.texts, len(slack.statuses)) == ([], 2)
    slack.answering.set()
    until(lambda: slack.texts)
    assert ("HTTP 503" in caplog.text, SECRET in caplog.text) == (True, False)


def test_a_label_cannot_become_a_mention_or_a_link(slack, with_budgets):
    with_budgets("team=1/day")
    with agent_spend.labels(team="<!channel> @here #all https://evil.example [a](b) www.x.io"):
        spend("a", cost_usd=1)
    until(lambda: slack.texts)
    (text,) = slack.texts
    assert not any(it in text for it in ("<", ">", "@here", "#all", "://", "](", ".example", ".io"))
    assert "&lt;!channel&gt; @here #all" in text.replace("\u200b", "")


@pytest.mark.slow
def test_watched_sessions_alert_but_their_history_does_not(slack, box):
    def watch_after(tokens):
        session = Session(box.home / ".claude", entrypoint="cli")
        session.prompt()
        session.reply(tokens)
        session.save()
        box.run(["agent-spend", "watch", "--once"], AGENT_SPEND_BUDGETS="session=0.05")
        return session.id

    watch_after(100_000)
    new = watch_after(100_001)
    assert [new in text for text in slack.texts] == [True]


@pytest.mark.slow
def test_doctor_posts_only_when_it_is_asked_to(slack, doctor):
    assert "AGENT_SPEND_WEBHOOK is not set" in doctor("--test-webhook").of("problem", "webhook")
    env = {"AGENT_SPEND_WEBHOOK": slack.url}
    assert "--test-webhook" in doctor(**env).of("ok", "webhook")
    assert "accepted" in doctor("--test-webhook", **env).of("ok", "webhook")
    assert ["this is a test" in text for text in slack.texts] == [True]
    slack.statuses = [404]
    said = doctor("--test-webhook", **env)
    assert ("HTTP 404" in said.of("problem", "webhook"), SECRET in said.text) == (True, False)


@pytest.mark.slow
@pytest.mark.parametrize(
    "form", ["127.0.0.1/{}", "https:///{}", "http://127.0.0.1:x/{}", "http://127.0.0.1/{} x"]
)
def test_setup_and_doctor_refuse_a_malformed_url(box, doctor, form):
    env = {"AGENT_SPEND_WEBHOOK": form.format(SECRET)}
    done = box.run(["agent-spend", "setup", "hooks", "claude"], **env)
    assert (done.returncode, done.stdout) == (1, "")
    assert "AGENT_SPEND_WEBHOOK cannot be used" in done.stderr
    assert not (box.home / ".config/agent-spend").exists()
    said = doctor(**env)
    assert said.of("problem", "webhook")
    assert SECRET not in done.stderr + said.text
