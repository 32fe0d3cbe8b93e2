"""Drives the real CLI and SDK, and holds the exported sends to the provider's bill."""

import sys
from pathlib import Path
from subprocess import PIPE

import pytest

from tests.codex import bills
from tests.exported import TOLERANCE
from tests.live import wait_until

EXEC = ["codex", "exec", "--json", "--skip-git-repo-check"]
RUN = ["agent-spend", "run", "--", *EXEC]
PLAIN = [arg for arg in RUN if arg != "--json"]
PYTHON = ["opentelemetry-instrument", sys.executable]
PROGRAM = [*PYTHON, Path(__file__).with_name("sdk_program.py")]
SERVICE = [*PYTHON, Path(__file__).with_name("line_service.py")]
SESSION = "gen_ai.conversation.id"
START = "codex = Codex(); thread = codex.thread_start()"
OFTEN = {"OTEL_METRIC_EXPORT_INTERVAL": "200"}


def run(box, *args, command=RUN, exit_code=0, **env):
    done = box.run([*command, *args], **env)
    assert done.returncode == exit_code, done.stderr
    assert not [line for line in done.stderr.splitlines() if "agent-spend:" in line]
    return done


def trust_the_folder(box):
    """With this, and with the newest model, the UI starts without asking anything."""
    config = box.home / ".codex/config.toml"
    trusted = f'\n[projects."{box.cwd}"]\ntrust_level = "trusted"\n'
    config.write_text(config.read_text().replace("gpt-5.5", "gpt-6.1-terra") + trusted)


class Program:
    def __init__(self, box, first_line=START, **env):
        self._log = box.home / "program.log"
        with self._log.open("w") as log:
            self.process = box.popen(
                PROGRAM, stdin=PIPE, stderr=log, OTEL_BSP_SCHEDULE_DELAY="20", **env
            )
        self(first_line)

    def __call__(self, line, raises="done"):
        print(line, file=self.process.stdin, flush=True)
        assert self.process.stdout.readline().strip() == raises, self._log.read_text()

    def finish(self, exit_code=0):
        self.process.stdin.close()
        assert self.process.wait(120) == exit_code
        assert "agent-spend" not in self._log.read_text()


class Audit:
    def __init__(self, box, sink):
        self.box, self.sink = box, sink
        self._sends = self._requests = 0

    def next(self, moves, outcome="passed", reason=None, *, threads=None):
        """The next send costs all that was billed since the last. Returns its attributes.

        `moves` are those requests, in any order. None leaves them to timing, as a subagent's
        news can wake its parent at any point. `threads` is how many made them.
        """
        self.sink.wait_for(lambda: len(self.sink.sends) > self._sends)
        send = self.sink.sends[self._sends].attributes
        requests = self.box.provider.bill()[self._requests :]
        self._sends += 1
        self._requests += len(requests)
        if moves is not None:
            assert sorted(request["move"] for request in requests) == sorted(moves.split())
        assert threads in (None, len({request["session"] for request in requests}))
        assert send["agent_spend.outcome"] == outcome
        assert send.get("agent_spend.unmetered.reason") == reason
        assert send["agent_spend.cost.usd"] == pytest.approx(bills.usd(requests), abs=TOLERANCE)
        return send

    def close(self):
        """Nothing else was exported, and the counter is the bill."""
        assert len(self.sink.sends) == self._sends
        billed = bills.usd(self.box.provider.bill())
        assert self.sink.total("agent_spend.cost") == pytest.approx(billed, abs=TOLERANCE)
        assert "play" not in repr([span.attributes for span in self.sink.spans])

    def wait_for_counter(self):
        """Until the counter has all that was billed. It is never ahead of the bill."""

        def caught_up():
            counted = self.sink.total("agent_spend.cost")
            behind = bills.usd(self.box.provider.bill()) - counted
            assert behind >= -TOLERANCE
            return behind <= TOLERANCE

        self.sink.wait_for(caught_up)

    def wait_for_records(self):
        """Until the rollouts have every completed request."""
        completed = sum(request["completed"] for request in self.box.provider.bill())

        def records():
            files = self.box.home.glob(".codex/sessions/*/*/*/*.jsonl")
            return sum(file.read_bytes().count(b'"type":"token_usage_record"') for file in files)

        wait_until(lambda: records() >= completed)

    @property
    def built_in_provider(self):
        """Settings for Codex's own OpenAI provider, which compacts on the server."""
        return (
            "model_provider=openai",
            f"openai_base_url={self.box.provider.url}",
            "features.enable_request_compression=false",
        )
