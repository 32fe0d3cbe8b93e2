"""The product's own telemetry, through the real servers and their outages, to chart and webhook."""

import json
import math
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from subprocess import PIPE
from sys import executable
from urllib.parse import parse_qsl, quote

import pytest

from harness.sandbox import Sandbox
from stack.panels import Dashboard
from stack.servers import Stack
from stack.web import get_data, wait_for
from tests.stack.marks import STACK

pytestmark = STACK

RUNS = 50
SERVICE_SENDS = 9
RUNAWAY = 26  # over the session limit in limits.yaml
FAILED_PHASE = 0.25
OFFLINE = 0.0625  # spent by the service while the Collector is down
ESTIMATED = 0.02  # 10,000 tokens in at $1 a million, and 2,000 out at $5
ACME_BILL = RUNAWAY + FAILED_PHASE + ESTIMATED + 0.5 + 0.125 + OFFLINE


def dollars(amount):
    """Far tighter than 0.1% of the bill, in which a lost or doubled run could hide."""
    return pytest.approx(amount, abs=1e-6)


@dataclass
class Day:
    """A day's work on one stack."""

    stack: Stack
    box: Sandbox
    runs: int = 0
    session: str = ""

    @property
    def bill(self):
        return self.box.provider.billed_usd() + ACME_BILL

    def board(self, **view):
        return Dashboard(self.stack.prometheus.url, **view)

    def alerts(self):
        """The first notice of each."""
        notices = reversed(self.stack.webhook.alerts)
        return {notice["fingerprint"]: notice for notice in notices}.values()

    def traces(self, **search):
        return get_data(f"{self.stack.jaeger.url}/api/traces", **{"limit": 1000} | search)

    @contextmanager
    def service(self):
        """Yields a function that has the service do one job."""
        process = self.box.popen(
            [executable, Path(__file__).with_name("service.py")],
            stdin=PIPE,
            stderr=None,
            OTEL_RESOURCE_ATTRIBUTES="service.namespace=shop",
            OTEL_SERVICE_NAME="bot",
            AGENT_SPEND_BUDGETS="team=100/month",
            OTEL_METRIC_EXPORT_INTERVAL="2000",
            OTEL_BSP_SCHEDULE_DELAY="200",
            **self.stack.otlp_env("grpc"),
        )

        def do(job):
            print(job, file=process.stdin, flush=True)
            answer = process.stdout.readline()
            assert answer, "the service died"
            return answer.strip()

        yield do
        process.communicate(timeout=120)
        assert process.returncode == 0

    def run(self, count):
        """One-send processes around the real CLI. Returns their warnings."""
        wrapper = ["agent-spend", "run", "--label", "team=ci", "--phase", "lint", "--"]
        command = [*wrapper, "claude", "-p", "script: say", "--output-format", "json"]
        env = self.stack.otlp_env() | {"OTEL_SERVICE_NAME": "ci"}
        with ThreadPoolExecutor(2) as pool:
            runs = list(pool.map(lambda _: self.box.run(command, **env), range(count)))
        assert [run.returncode for run in runs] == [0] * count, runs
        self.runs += count
        return [run.stderr for run in runs]

    def wait_for_spend(self, usd, **filters):
        board = self.board(**filters)
        wait_for(f"${usd} on the dashboard", lambda: board.total("Spend") >= usd - 1e-9)

    def work(self):
        stack = self.stack
        with self.service() as do:
            self.session = do("claude")
            do("spend steady 0.5")
            do(f"spend runaway {RUNAWAY}")
            self.run(15)
            wait_for("an alert", lambda: stack.webhook.alerts)
            self.wait_for_spend(RUNAWAY + 0.5, runtime="acme")
            do("spend steady 0.125")  # on a total that is already on the books

        with self.service() as do:
            do(f"claude {self.session}")
            do("estimate")
            stack.prometheus.stop()
            stack.jaeger.stop()
            do(f"fail-a-phase {FAILED_PHASE}")
            self.run(15)
            assert stack.queued()

            stack.collector.kill()
            assert all("kept for a later run" in warning for warning in self.run(4))
            do(f"spend offline {OFFLINE}")

            # The rules run before the backlog arrives, past the time that it is stamped with.
            stack.prometheus.start()
            stack.jaeger.start()
            stack.wait_for_books()
            stack.collector.start()
            self.run(RUNS - 34)
            # On a busy machine the last runs may be out of time before they have delivered.
            while list(self.box.home.rglob("*.otlp")):
                assert self.runs < 2 * RUNS
                self.run(1)
            self.wait_for_spend(ACME_BILL, runtime="acme")
            wait_for("the budget's alert", lambda: len(self.alerts()) > 1)
        stack.settle()


@pytest.fixture(scope="module")
def day():
    with Stack() as stack, Sandbox("claude") as box:
        day = Day(stack, box)
        day.work()
        yield day


def tags(span):
    return {tag["key"]: tag["value"] for tag in span["tags"]}


def sends_in(traces):
    spans = (span for trace in traces for span in trace["spans"])
    return [span for span in spans if span["operationName"].startswith("invoke_agent")]


def phase_above(send, traces):
    (parent,) = (reference["spanID"] for reference in send["references"])
    (phase,) = (span for trace in traces for span in trace["spans"] if span["spanID"] == parent)
    return phase["operationName"]


def bars(board, title):
    return {next(iter(labels.values())): value for labels, (value,) in board.series(title)}


@pytest.mark.parametrize("seconds", [3600, 30 * 86400], ids=["hour", "month"])
@pytest.mark.parametrize(
    "title",
    ["Spend", "Spend over time"]
    + [f"Spend by {noun}" for noun in ("team", "service", "phase", "runtime", "model")],
)
def test_the_dashboard_equals_the_bill(day, title, seconds):
    assert day.board(seconds=seconds).total(title) == dollars(day.bill)


def test_each_dollar_is_under_the_right_name(day):
    board = day.board()
    claude = day.box.provider.billed_usd()
    assert bars(board, "Spend by runtime") == dollars({"claude": claude, "acme": ACME_BILL})
    teams = bars(board, "Spend by team")
    assert teams["ci"] + teams["search"] == dollars(claude)
    assert teams["ads"] == dollars(FAILED_PHASE)
    assert teams["(none)"] == dollars(ACME_BILL - FAILED_PHASE)
    assert bars(board, "Spend on failed phases") == {"review": dollars(FAILED_PHASE)}


def test_the_figures_beside_the_total(day):
    board, sends = day.board(), day.runs + SERVICE_SENDS
    assert board.total("Sends") == sends
    assert board.total("Cost per send") == dollars(day.bill / sends)
    assert board.total("Unmetered sends") == pytest.approx(1 / sends)
    assert board.total("Estimated spend") == pytest.approx(ESTIMATED / day.bill)
    requests = day.box.provider.bill()
    kinds = ["input", "cache_write_5m", "cache_write_1h", "cache_read"]
    tokens = {kind: sum(request[f"{kind}_tokens"] for request in requests) for kind in kinds}
    cache_share = day.board(runtime="claude").total("Cache share")
    assert cache_share == pytest.approx(tokens["cache_read"] / sum(tokens.values()))


def test_every_panel_returns_data(day):
    board = day.board()
    drawn = {
        title: [v for _, values in board.series(title) for v in values] for title in board.panels
    }
    assert [title for title, values in drawn.items() if not values] == []
    assert [title for title, values in drawn.items() if not all(map(math.isfinite, values))] == []


def test_filters_offer_what_was_seen_and_narrow_the_total(day):
    board = day.board()
    assert {name: board.choices(name) for name in board.variables} == {
        "service": ["ci", "shop/bot"],
        "team": ["ads", "ci", "search"],
        "runtime": ["acme", "claude"],
    }
    for name in ("service", "team", "runtime"):
        for choice in board.choices(name):
            narrowed = day.board(**{name: choice}).total("Spend")
            assert narrowed == dollars(bars(board, f"Spend by {name}")[choice])


def test_jaeger_has_every_send_once(day):
    sends = sends_in(day.traces(service="bot") + day.traces(service="ci"))
    # The SDK's span exporter gives up after ten seconds. Only its metrics catch up.
    kept = [tags(send) for send in sends if tags(send).get("gen_ai.conversation.id") != "offline"]
    assert len(kept) == day.runs + SERVICE_SENDS - 1
    assert sum(send.get("agent_spend.cost.usd", 0) for send in kept) == dollars(day.bill - OFFLINE)


def test_jaeger_finds_a_session_across_a_restart_under_its_phase(day):
    traces = day.traces(service="bot", tags=json.dumps({"gen_ai.conversation.id": day.session}))
    assert [phase_above(send, traces) for send in sends_in(traces)] == ["phase implement"] * 2


def test_jaeger_finds_the_unmetered_send_under_its_phase(day):
    traces = day.traces(service="bot", tags=json.dumps({"agent_spend.unmetered": "true"}))
    (send,) = (send for send in sends_in(traces) if tags(send)["agent_spend.unmetered"])
    assert tags(send)["gen_ai.conversation.id"] == "silent"
    assert phase_above(send, traces) == "phase review"


def test_the_dearest_session_links_to_its_traces(day):
    board = day.board()
    labels, cost = board.series("Dearest sessions")[0]
    assert (labels["gen_ai_conversation_id"], cost) == ("runaway", [RUNAWAY])

    (_, links) = board.panels["Dearest sessions"]["fieldConfig"]["overrides"]
    search = links["properties"][0]["value"][0]["url"].partition("?")[2]
    for variable, value in {
        "__data.fields.Service:percentencode": quote(labels["job"]),
        "__data.fields.Session:percentencode": quote(labels["gen_ai_conversation_id"]),
        "__from": str(int(time.time() - 3600) * 1000),
        "__to": str(int(time.time()) * 1000),
    }.items():
        search = search.replace(f"${{{variable}}}", value)
    # Jaeger's search page passes these parameters on to its API.
    (send,) = sends_in(day.traces(**dict(parse_qsl(search))))
    assert tags(send)["agent_spend.cost.usd"] == RUNAWAY


def test_the_budgets_panel_shows_each_budget(day):
    used = {
        (labels["budget"], labels["per"], labels.get("team")): max(values)
        for labels, values in day.board().series("Budgets used")
    }
    assert used.keys() == {
        ("reviews", "lifetime", None),
        ("team", "month", "ads"),
        ("team", "month", "search"),
    }
    assert used["reviews", "lifetime", None] == 1
    assert used["team", "month", "ads"] == pytest.approx(FAILED_PHASE / 100)
    narrowed = day.board(team="ads").series("Budgets used")
    assert {labels.get("team") for labels, _ in narrowed} == {None, "ads"}


def test_only_the_overspending_session_and_the_used_up_budget_reach_the_webhook(day):
    # Both are critical: the budget's warning at 80% is held back by its alert at 100%.
    told = [(a["labels"]["severity"], a["annotations"]["description"]) for a in day.alerts()]
    assert sorted(told) == [
        ("critical", "Budget reviews (per lifetime) is 100% used."),
        ("critical", "Session runaway of shop/bot has cost $26.00."),
    ]


def test_every_rule_runs(day):
    groups = get_data(f"{day.stack.prometheus.url}/api/v1/rules")["groups"]
    assert {rule.get("lastError") for group in groups for rule in group["rules"]} == {None}
    counts = day.stack.prometheus.metrics()
    assert {n for name, n in counts.items() if "rule_evaluation_failures_total" in name} == {0}


def count_series(day, selector):
    """How many were exported, and how many the rules recorded."""
    series = get_data(f"{day.stack.prometheus.url}/api/v1/series", **{"match[]": selector})
    recorded = sum(":" in each["__name__"] for each in series)
    return len(series) - recorded, recorded


def test_series_are_as_many_as_the_docs_say(day):
    assert count_series(day, '{job="ci", instance!=""}') == (42 * day.runs, 18 * day.runs)
    assert count_series(day, '{gen_ai_conversation_id="steady"}') == (1, 3)
