"""Runs `agent-spend watch` in a sandbox, beside whatever agent is in it."""

import json
import signal
from contextlib import contextmanager

import pytest


def once(box, sink, *options, **env):
    """Before the agent's first turn, this also keeps the turns from being history."""
    done = box.run(["agent-spend", "watch", "--once", *options], **sink.env() | env)
    assert (done.returncode, done.stdout, done.stderr) == (0, "", ""), done.stderr


def start(box, sink, *options, **env):
    quickly = {"OTEL_METRIC_EXPORT_INTERVAL": "200", "OTEL_BSP_SCHEDULE_DELAY": "200"}
    return box.popen(["agent-spend", "watch", *options], **sink.env() | quickly | env)


@contextmanager
def watching(box, sink, *options, **env):
    """When the block has ended, all that is in the files has been exported."""
    once(box, sink, *options, **env)
    watcher = start(box, sink, *options, **env)
    yield watcher
    watcher.send_signal(signal.SIGTERM)
    assert watcher.communicate(timeout=60) == ("", "")
    once(box, sink, *options, **env)


def report(box, *options, **env):
    done = box.run(["agent-spend", "report", "--json", *options], **env)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def values(sink, name):
    return [span.attributes.get(f"agent_spend.{name}") for span in sink.sends]


def assert_recorded(box, sink, *costs, history=0):
    """The spans have these costs, and the counter and the report have each dollar once."""
    assert values(sink, "cost.usd") == pytest.approx(list(costs))
    exported = sum(filter(None, costs))
    assert sink.total("agent_spend.cost") == pytest.approx(exported)
    assert report(box)["total"]["cost_usd"] == pytest.approx(exported + history)
