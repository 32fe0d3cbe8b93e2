"""Spend that reaches the real servers long after it was exported."""

import json
import time
from urllib.request import Request

from stack.panels import Dashboard
from stack.servers import Stack
from stack.web import DIRECT, wait_for
from tests.stack.marks import STACK

pytestmark = STACK

NOW = time.time()


def deliver(stack, instance, usd, hours_ago):
    """Post one process's running total, as a sender that had kept it would."""
    point = {"asDouble": usd, "timeUnixNano": int((NOW - hours_ago * 3600) * 1e9)}
    total = {"dataPoints": [point], "isMonotonic": True, "aggregationTemporality": 2}
    metrics = [
        {"name": "agent_spend.cost", "unit": "{USD}", "sum": total},
        {"name": "agent_spend.session.cost", "unit": "{USD}", "gauge": {"dataPoints": [point]}},
    ]
    resource = {"attributes": [{"key": "service.instance.id", "value": {"stringValue": instance}}]}
    body = {"resourceMetrics": [{"resource": resource, "scopeMetrics": [{"metrics": metrics}]}]}
    url, headers = f"http://{stack.otlp_http}/v1/metrics", {"Content-Type": "application/json"}
    DIRECT.open(Request(url, json.dumps(body).encode(), headers)).close()


def test_spend_up_to_a_day_late_is_counted_once_and_can_raise_an_alert():
    with Stack() as stack:
        board = Dashboard(stack.prometheus.url)
        deliver(stack, "on-time", 1, hours_ago=0)
        stack.settle()
        assert board.total("Spend") == 1

        deliver(stack, "too-late", 1000, hours_ago=26)
        deliver(stack, "late", 32, hours_ago=22)
        stack.settle()
        assert board.total("Spend") == 33

        deliver(stack, "late", 32, hours_ago=22)  # again
        deliver(stack, "late", 16, hours_ago=22.5)  # an earlier total, overtaken on the way
        deliver(stack, "on-time", 0.5, hours_ago=3)
        stack.settle()
        assert board.total("Spend") == 33
        assert "Dropping data" in stack.collector.log.read_text()

        alert = wait_for("an alert", lambda: stack.webhook.alerts)[0]
        assert alert["labels"]["alertname"] == "AgentSpendSessionOverLimit"
        assert "$32.00" in alert["annotations"]["description"]
