"""Starts sends of the real CLI, by the SDK or by `run`, and reads what they exported."""

import json
import sys
from pathlib import Path

import pytest

from harness.sandbox import PIPE
from tests.exported import TOLERANCE

SERVICE = Path(__file__).with_name("service.py")
CLAUDE = ("claude", "--allowedTools=Bash")
STREAM = ("--output-format", "stream-json", "--verbose")
# The UI may first show "auto mode" in its footer. It then draws only the letters that differ, which
# leaves out one of "shortcuts".
READY = "shortcuts", "manual mode on"
JSON = ("--output-format", "json")


def settings(sink):
    return sink.env() | {"OTEL_METRIC_EXPORT_INTERVAL": "200", "OTEL_BSP_SCHEDULE_DELAY": "50"}


def serve(box, sink, *arguments, backend="asyncio", **env):
    command = [sys.executable, SERVICE, backend, *arguments]
    with (box.home / "stderr").open("w") as stderr:  # a CLI could hold a pipe open
        return box.popen(command, stdin=PIPE, stderr=stderr, **settings(sink), **env)


def ending(service):
    """How the service's next send ended. It then waits for `go_on`."""
    return service.stdout.readline().strip()


def go_on(service):
    print(file=service.stdin, flush=True)


def finish(box, service):
    go_on(service)
    code, errors = service.wait(), (box.home / "stderr").read_text()
    assert code == 0, errors
    assert "agent-spend:" not in errors, errors


def run(box, sink, prompt, *flags, options=(), **env):
    claude = ["claude", "-p", prompt, "--allowedTools=Bash", *flags]
    return box.popen(["agent-spend", "run", *options, "--", *claude], **settings(sink), **env)


def values(sink, name):
    return [span.attributes.get(f"agent_spend.{name}") for span in sink.sends]


def exactly(bills):
    return pytest.approx(bills, abs=TOLERANCE)


def onboard(box):
    """Answer the questions that the terminal UI asks at its first start."""
    (box.cwd / "below").mkdir()
    trusted = {str(it): {"hasTrustDialogAccepted": True} for it in (box.cwd, box.cwd / "below")}
    answers = {"hasCompletedOnboarding": True, "customApiKeyResponses": {"approved": ["dummy"]}}
    (box.home / ".claude").mkdir(exist_ok=True)
    (box.home / ".claude/.claude.json").write_text(json.dumps(answers | {"projects": trusted}))


def input_of_cut_replies(box):
    return sum(request["start_usd"] for request in box.provider.bill() if not request["completed"])


def billed_after_a_stop(box):
    """The totals that are right if a stop can come at any moment.

    The input of a reply that it cuts off counts too, if the CLI had time to reveal it.
    """
    billed = box.provider.billed_usd()
    return [exactly(billed), exactly(billed + input_of_cut_replies(box))]


def input_of_last_hang(box):
    """What the last reply that hung adds: its input, if the CLI had time to write it to a file."""
    *_, hung = (request for request in box.provider.bill() if request["step"] == "hang")
    files = "".join(path.read_text() for path in box.home.rglob("*.jsonl"))
    return hung["start_usd"] if hung["message_id"] in files else 0
