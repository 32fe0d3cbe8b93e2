"""The shipped rules under `promtool test rules`."""

import json
import random
import subprocess
import sys
from collections import Counter
from pathlib import Path

import pytest
import yaml

from harness.otlp import OtlpSink
from harness.otlp_data import decode_points
from harness.sandbox import Sandbox
from stack import CONFIG
from stack.panels import DASHBOARD
from tests.stack.marks import STACK
from tests.watch.conftest import TOY, Session

pytestmark = STACK

CASES = sorted((Path(__file__).parent / "rules").glob("*.yaml"))
RULES = CONFIG / "prometheus/rules"


def run(*command):
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


def run_cases(promtool, file):
    """Runs them with compaction off, which promtool has no flag for.

    Once a case spans 36 hours, promtool's database compacts in the background. Before Prometheus
    3.15 that can drop a sample which a rule is just then appending (prometheus/prometheus#19272).
    A compaction begins by reserving a file of 512 MiB, so under a lower limit it changes nothing.
    """
    run("bash", "-c", 'ulimit -f 262144 && exec "$@"', "-", promtool, "test", "rules", file)


def test_rules_are_valid(promtool):
    run(promtool, "check", "rules", "--lint-fatal", *RULES.iterdir())


def test_the_dashboards_queries_are_valid(promtool, tmp_path):
    panels = DASHBOARD.read_text().replace("$__range", "1d").replace("$__interval", "1m")
    panels = panels.replace("${label}", "tenant")
    targets = (each for panel in json.loads(panels)["panels"] for each in panel.get("targets", []))
    rules = [{"record": f"query_{n}", "expr": each["expr"]} for n, each in enumerate(targets)]
    (tmp_path / "rules.yaml").write_text(json.dumps({"groups": [{"name": "all", "rules": rules}]}))
    run(promtool, "check", "rules", tmp_path / "rules.yaml")


@pytest.mark.parametrize("cases", CASES, ids=lambda path: path.stem)
def test_cases(promtool, cases):
    run_cases(promtool, cases)


@pytest.mark.parametrize("name", ["alerts", "live"])
def test_the_cases_hold_for_another_label(promtool, tmp_path, name):
    run(sys.executable, CONFIG / "group_by.py", "tenant.id", tmp_path / "config")
    cases = (CASES[0].parent / f"{name}.yaml").read_text()
    cases = cases.replace("../../../collector-config", "config").replace("team", "tenant_id")
    (tmp_path / "cases.yaml").write_text(cases.replace("Team", "Tenant_id"))
    run_cases(promtool, tmp_path / "cases.yaml")
    for file in "alertmanager/alertmanager.yaml", DASHBOARD.relative_to(CONFIG):
        assert "team" not in (tmp_path / "config" / file).read_text()


def test_a_watcher_on_a_laptop_that_sleeps_for_two_weeks_is_counted_once(promtool, tmp_path):
    first, second = exports_around_a_sleep(days=14)
    asleep = 14 * 24
    series = {name: ["_"] * (asleep + 2) for name in first | second}
    for hour, totals in (1, first), (asleep + 1, second):
        for name, total in totals.items():
            series[name][hour] = str(total)
    case = {
        "interval": "1h",
        "input_series": [{"series": k, "values": " ".join(v)} for k, v in series.items()],
        "promql_expr_test": [
            {
                "expr": f'sum(sum_over_time(agent_spend:books{{agent_spend_added="{name}"}}[1y]))',
                "eval_time": f"{asleep + 30}h",
                "exp_samples": [{"labels": "{}", "value": value}],
            }
            for name, value in {"cost": 5.25, "send_cost": 5.25, "sends": 2}.items()
        ],
    }
    file = {"rule_files": [str(RULES / "books.yaml")], "evaluation_interval": "1h", "tests": [case]}
    (tmp_path / "case.yaml").write_text(json.dumps(file))
    run_cases(promtool, tmp_path / "case.yaml")


def exports_around_a_sleep(days):
    """What a real watcher exports after a turn of $5, and after its sleep and a turn of $0.25."""
    names = {"cost": "cost_total", "sends": "sends_total", "send.cost": "send_cost_sum"}
    program = (
        "import os, runpy, sys, time\n"
        "real = time.time\n"
        f"time.time = lambda: real() + {days} * 86_400 * os.path.exists('awake')\n"
        f"sys.argv[1:] = ['watch']; runpy.run_path({str(TOY)!r}, run_name='__main__')"
    )

    def last_export(sends):
        def exported():
            return list(decode_points(sink.requests["metrics"][-1]))

        sink.wait_for(lambda: len(sink.sends) == sends and sink.requests["metrics"])
        count = len(sink.requests["metrics"])
        sink.wait_for(lambda: len(sink.requests["metrics"]) > count + 2)
        totals = Counter()
        for point in exported():
            if name := names.get(point.metric.removeprefix("agent_spend.")):
                instance = point.resource["service.instance.id"]
                totals[f'agent_spend_{name}{{instance="{instance}"}}'] += point.value
        return totals

    with Sandbox() as box, OtlpSink() as sink:
        session = Session(box.home, "s")
        session.path.parent.mkdir(parents=True)
        box.run([sys.executable, TOY, "watch", "--once"])  # what follows is no history
        session.turn(5)
        quick = {"OTEL_METRIC_EXPORT_INTERVAL": "100", "OTEL_BSP_SCHEDULE_DELAY": "100"}
        box.popen([sys.executable, "-c", program], PYTHONPATH=str(TOY.parent), **sink.env() | quick)
        before = last_export(1)
        refused = []
        sink.status = lambda _: refused.append(1) or 500
        sink.wait_for(lambda: refused)  # so that no export is under way as the clock jumps
        (box.cwd / "awake").touch()
        sink.status = lambda _: 200
        session.turn(0.25)
        return before, last_export(2)


def test_every_alert_has_a_case_that_fires_one_that_does_not_and_a_next_step():
    groups = [yaml.safe_load(path.read_text())["groups"][0] for path in RULES.iterdir()]
    alerts = {rule["alert"] for group in groups for rule in group["rules"] if "alert" in rule}
    tested = {
        (check["alertname"], bool(check.get("exp_alerts")))
        for path in CASES
        for case in yaml.safe_load(path.read_text())["tests"]
        for check in case.get("alert_rule_test", [])
    }
    assert tested == {(alert, fires) for alert in alerts for fires in (True, False)}
    docs = (CONFIG.parent / "docs/alerts.md").read_text()
    assert [alert for alert in alerts if f"### {alert}\n" not in docs] == []


def random_process(rng):
    """An hourly series of running totals, with gaps, and what the process spent in all."""
    values, total = ["_"] * rng.randrange(100), 0
    for _ in range(rng.choice([1, 1, 1, 5, 60])):
        total += rng.choice([0, 0, rng.randrange(1, 512) / 64])
        values += [str(total)] + ["_"] * rng.choice([0] * 20 + [3, 30, 45])
    return values, total


@pytest.mark.parametrize("hours_between_evaluations", [1, 5, 11])
def test_books_equal_the_bill_however_processes_and_prometheus_come_and_go(
    promtool, tmp_path, hours_between_evaluations
):
    rng = random.Random(hours_between_evaluations)
    processes = [random_process(rng) for _ in range(40)]
    hours = max(len(values) for values, _ in processes) + 200
    case = {
        "interval": "1h",
        "input_series": [
            {"series": f'agent_spend_cost_total{{instance="{n}"}}', "values": " ".join(values)}
            for n, (values, _) in enumerate(processes)
        ],
        "promql_expr_test": [
            {
                "expr": 'sum(sum_over_time(agent_spend:books{agent_spend_added="cost"}[1y]))',
                "eval_time": f"{hours}h",
                "exp_samples": [{"labels": "{}", "value": sum(total for _, total in processes)}],
            }
        ],
    }
    file = {
        "rule_files": [str(RULES / "books.yaml")],
        "evaluation_interval": f"{hours_between_evaluations}h",
        "tests": [case],
    }
    (tmp_path / "case.yaml").write_text(json.dumps(file))
    run_cases(promtool, tmp_path / "case.yaml")
