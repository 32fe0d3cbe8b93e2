"""The product's own telemetry, through the real servers and their outages, to chart and webhook."""

import json
import math
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, field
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
KILLED = {"exported": 0.03125, "unexported": 0.015625}  # by session, each in a process of its own
RUNAWAY = 26  # over the session limit in limits.yaml
FAILED_PHASE = 0.25
OFFLINE = 0.0625  # spent by the service while the Collector is down
TOKENS = {"model": "claude-haiku-4-5", "input_tokens": 10_000, "output_tokens": 2_000}
ESTIMATED = 0.02  # those tokens, at $1 a million in and $5 out
ACME_BILL = RUNAWAY + FAILED_PHASE + ESTIMATED + 0.5 + 0.125 + OFFLINE + sum(KILLED.values())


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
    mid_send: dict = field(default_factory=dict)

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

    def start(self, **env):
        """A service, and a function that has it do one job."""
        command = [executable, Path(__file__).with_name("service.py")]
        process = self.box.popen(
            command, stdin=PIPE, stderr=None, **self.stack.otlp_env("grpc"), **env
        )

        def do(job):
            print(job, file=process.stdin, flush=True)
            answer = process.stdout.readline()
            assert answer, "the service died"
            return answer.strip()

        return process, do

    @contextmanager
    def service(self):
        process, do = self.start(
            OTEL_RESOURCE_ATTRIBUTES="service.namespace=shop",
            OTEL_SERVICE_NAME="bot",
            AGENT_SPEND_BUDGETS="team=100/month",
            OTEL_BSP_SCHEDULE_DELAY="200",
        )
        yield do
        process.communicate(timeout=120)
        assert process.returncode == 0

    def kill_and_flush(self):
        """Two processes die in mid-send. Only one has exported what it had spent."""
        name, doomed = {"OTEL_SERVICE_NAME": "batch"}, []
        for session, interval in {"exported": "1000", "unexported": "3600000"}.items():
            process, do = self.start(OTEL_METRIC_EXPORT_INTERVAL=interval, **name)
            do(f"hold {session}")
            do(json.dumps({"cost_usd": KILLED[session]}))
            doomed.append(process)
        self.wait_for_spend(KILLED["exported"])
        wait_for("the ledger", lambda: self.open_in_ledger() == sorted(KILLED.values()))
        for process in doomed:
            process.kill()
            process.wait()
        flush = self.box.run(["agent-spend", "flush"], **self.stack.otlp_env("grpc"))
        assert flush.returncode == 0, flush

    def open_in_ledger(self):
        status = json.loads(self.box.run(["agent-spend", "status", "--json"]).stdout)
        return sorted(send["cost_usd"] for send in status["open_sends"])

    def run_away(self, do):
        """One send goes over the session limit, and is ended only once its alert has come."""
        board = self.board(service="shop/bot")
        do("hold runaway")
        do(json.dumps(TOKENS))
        self.wait_for_spend(ESTIMATED, service="shop/bot")
        self.mid_send["services"] = board.choices("service")
        self.mid_send["estimated"] = board.total("Estimated spend")
        do(json.dumps({"session_cost_usd": RUNAWAY}))
        self.mid_send["alert"] = wait_for("an alert", lambda: self.stack.webhook.alerts)[0]
        self.mid_send["sends"] = board.total("Sends under way"), board.total("Sends")
        do("end")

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
        self.kill_and_flush()
        with self.service() as do:
            self.run_away(do)
            self.session = do("claude")
            do("spend steady 0.5")
            self.run(15)
            self.wait_for_spend(RUNAWAY + 0.5, service="shop/bot", runtime="acme")
            do("spend steady 0.125")  # on a total that the rules have already recorded

        with self.service() as do:
            do(f"claude {self.session}")
            for job in ("hold guess", json.dumps(TOKENS), "end"):
                do(job)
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
            self.box.run(["agent-spend", "flush"], **stack.otlp_env())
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
    board, sends = day.board(), day.runs + SERVICE_SENDS + len(KILLED)
    assert board.total("Sends") == sends
    assert board.total("Cost per send") == dollars(day.bill / sends)
    assert board.total("Unmetered sends") == pytest.approx((1 + len(KILLED)) / sends)
    assert board.total("Estimated spend") == pytest.approx(ESTIMATED / day.bill)
    requests = day.box.provider.bill()
    kinds = ["input", "cache_write_5m", "cache_write_1h", "cache_read"]
    tokens = {kind: sum(request[f"{kind}_tokens"] for request in requests) for kind in kinds}
    cache_share = day.board(runtime="claude").total("Cache share")
    assert cache_share == pytest.approx(tokens["cache_read"] / sum(tokens.values()))


def test_a_sessions_alert_arrives_while_its_send_is_open(day):
    alert = day.mid_send["alert"]
    assert alert["labels"]["gen_ai_conversation_id"] == "runaway"
    assert day.mid_send["sends"] == (1, 0)
    search = json.dumps({"gen_ai.conversation.id": "runaway"})
    (send,) = sends_in(day.traces(service="bot", tags=search))
    assert send["startTime"] < alert["arrived"] * 1e6 < send["startTime"] + send["duration"]


def test_a_service_whose_first_send_is_open_is_on_the_dashboard(day):
    assert "shop/bot" in day.mid_send["services"]


def test_an_estimate_leaves_the_estimated_share_once_it_is_confirmed(day):
    assert day.mid_send["estimated"] == 1
    assert day.board(runtime="claude").total("Estimated spend") == pytest.approx(0, abs=1e-9)
    # The service made two estimates, and only the runaway's was confirmed.
    board = day.board(runtime="acme")
    assert board.total("Estimated spend") == pytest.approx(ESTIMATED / ACME_BILL)


def test_the_chart_of_cost_per_send_has_a_long_sends_whole_cost(day):
    booked = 'sum(sum_over_time(agent_spend:books{agent_spend_added="send_cost"}[1d]))'
    assert float(day.stack.query(booked)[0]["value"][1]) == dollars(day.bill)
    # Part of this was booked as cost before any send was counted.
    ((_, means),) = day.board(service="batch").series("Cost per send over time")
    assert means == [dollars(sum(KILLED.values()) / len(KILLED))]


def test_killed_processes_sends_are_counted_once_and_do_not_stay_under_way(day):
    board = day.board(service="batch")
    assert board.total("Spend") == dollars(sum(KILLED.values()))
    assert bars(board, "Unmetered by reason") == {"no_result": len(KILLED)}
    ((_, most),) = board.series("Sends under way over time")
    assert max(most) == 1
    wait_for("no send to be under way", lambda: day.board().total("Sends under way") == 0)


def test_a_process_that_exits_reports_that_its_sends_are_over(day):
    last = day.stack.query('last_over_time(agent_spend_sends_open{job!="batch"}[1d])')
    assert {each["value"][1] for each in last} == {"0"}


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
        "service": ["batch", "ci", "shop/bot"],
        "value": ["ads", "ci", "search"],
        "runtime": ["acme", "claude"],
    }
    for name, noun in {"service": "service", "value": "team", "runtime": "runtime"}.items():
        for choice in board.choices(name):
            narrowed = day.board(**{name: choice}).total("Spend")
            assert narrowed == dollars(bars(board, f"Spend by {noun}")[choice])


def test_the_dashboard_groups_and_filters_by_any_label(day):
    label = "agent_spend_phase_name"
    board = day.board(label=label)
    by_phase = bars(board, f"Spend by {label}")
    assert by_phase == dollars(bars(board, "Spend by phase"))
    assert "lint" in board.choices("value")
    assert day.board(label=label, value="lint").total("Spend") == dollars(by_phase["lint"])


def test_jaeger_has_every_send_once(day):
    sends = sends_in([t for name in ("bot", "ci", "batch") for t in day.traces(service=name)])
    costs = {send["spanID"]: tags(send).get("agent_spend.cost.usd", 0) for send in sends}
    assert len(costs) == day.runs + SERVICE_SENDS + len(KILLED)
    assert sum(costs.values()) == dollars(day.bill)


def test_jaeger_finds_a_session_across_a_restart_under_its_phase(day):
    traces = day.traces(service="bot", tags=json.dumps({"gen_ai.conversation.id": day.session}))
    assert [phase_above(send, traces) for send in sends_in(traces)] == ["phase implement"] * 2


def test_jaeger_finds_the_unmetered_send_under_its_phase(day):
    traces = day.traces(service="bot", tags=json.dumps({"agent_spend.unmetered": "true"}))
    (send,) = (send for send in sends_in(traces) if tags(send)["agent_spend.unmetered"])
    assert tags(send)["gen_ai.conversation.id"] == "silent"
    assert phase_above(send, traces) == "phase review"


def test_the_most_expensive_session_links_to_its_traces(day):
    board = day.board()
    labels, cost = board.series("Most expensive sessions")[0]
    assert (labels["gen_ai_conversation_id"], cost) == ("runaway", [RUNAWAY])

    (_, links) = board.panels["Most expensive sessions"]["fieldConfig"]["overrides"]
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
    narrowed = day.board(value="ads").series("Budgets used")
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
    runs = day.stack.query('last_over_time(target_info{job="ci"}[1d])')
    assert len(runs) == day.runs
    for run in runs:
        own = f'instance="{run["metric"]["instance"]}"'
        exported, recorded = count_series(day, f"{{{own}}}")
        if count_series(day, f"agent_spend_sends_open{{{own}}}") == (0, 0):
            assert (exported, recorded) == (42, 20)
        else:  # an export came in mid-send, perhaps with an estimate that was then confirmed
            assert (exported, recorded) in {(43, 20), (44, 22), (45, 24)}
    assert count_series(day, '{gen_ai_conversation_id="steady"}') == (1, 3)
