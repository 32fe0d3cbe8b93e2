"""What is refused before anything starts, and what only warns."""

import sys

import pytest

from agent_spend import __version__
from tests.command import RUN_COMMAND
from tests.run.runner import COST, SPEND, agent, metered

TOUCH = ["touch", "started"]


@pytest.mark.parametrize(
    ("args", "status", "message"),
    [
        ([], 2, "give a command"),
        (["--runtime", "acme", "--"], 2, "give a command"),
        (["--", *TOUCH], 2, "'touch' is no known agent; if it starts one, give --runtime: claude"),
        (["--runtime", "cluade", "--", *TOUCH], 2, "no runtime 'cluade'"),
        (["--runtime", "acme", "--label", "team", "--", *TOUCH], 2, "name=value"),
        (["--runtime", "acme", "--label", "gen_ai.x=1", "--", *TOUCH], 2, "reserved"),
        (["--runtime", "acme", "--phase", "", "--", *TOUCH], 2, "--phase must be"),
        (["--runtime", "toy", "--runtime=acme", "--", *TOUCH], 2, "--runtime is given twice"),
        (["--runtime=acme", "--phase=a", "--phase=b", "--", *TOUCH], 2, "--phase is given twice"),
        (["--runtime=acme", "--label=a=1", "--label=a=2", "--", *TOUCH], 2, "'a' is given twice"),
        (["--", "acme", "--json"], 127, "'acme': command not found"),
        (["--runtime", "acme", "--", "/dev/null"], 126, "Permission denied"),
    ],
)
def test_a_wrong_command_line_starts_nothing(run, sink, args, status, message):
    code, stdout, stderr = run.finish(["agent-spend", "run", *args], **sink.env())
    assert (code, stdout) == (status, b"")
    assert message in stderr
    assert not list(run.box.cwd.iterdir())
    assert not sink.spans


@pytest.mark.slow
@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ({"AGENT_SPEND_PRICES": "prices.toml"}, "prices.toml: [m] lacks output"),
        ({"AGENT_SPEND_LABELS": "team"}, "AGENT_SPEND_LABELS is ignored"),
        ({"OTEL_EXPORTER_OTLP_PROTOCOL": "http/json"}, "use grpc or http/protobuf"),
        ({"OTEL_EXPORTER_OTLP_TIMEOUT": "soon"}, "OTEL_EXPORTER_OTLP_TIMEOUT is 'soon'"),
        ({"OTEL_EXPORTER_OTLP_COMPRESSION": "zip"}, "COMPRESSION is 'zip'"),
        ({"OTEL_METRIC_EXPORT_INTERVAL": "-1"}, "INTERVAL is '-1'"),
        ({"OTEL_TRACES_EXPORTER": "zipkin"}, "OTEL_TRACES_EXPORTER names 'zipkin'"),
    ],
)
def test_a_wrong_setting_warns_once_and_the_agent_runs(run, sink, setting, message):
    (run.box.cwd / "prices.toml").write_text("[m]\ninput = 1\n")
    code, stdout, stderr = run.finish(metered(SPEND), **sink.env() | setting)
    assert (code, b"0.25" in stdout) == (0, True)
    [warning] = stderr.splitlines()
    assert message in warning


def test_an_option_may_be_repeated_with_the_same_value(run, sink):
    twice = ["--runtime", "acme", *["--phase", "fix", "--label", 'team="search"'] * 2]
    assert run.finish(metered(SPEND, *twice), **sink.env())[0] == 0
    assert sink.total("agent_spend.cost", team="search") == 0.25


@pytest.mark.slow
@pytest.mark.parametrize("dashes", [["--"], []])
def test_the_runtime_is_known_from_the_command_whose_arguments_are_its_own(run, sink, dashes):
    program = run.box.cwd / "acme"
    program.write_text("""#!/bin/sh\necho '{"cost": 0.25}'\nprintf '%s|' "$@"\n""")
    program.chmod(0o755)
    args = ["--json", "--label", "x", "--", "", "-h", b"\xff"]
    done = run.finish(["agent-spend", "run", *dashes, program, *args], **sink.env())
    assert done == (0, b'{"cost": 0.25}\n--json|--label|x|--||-h|\xff|', "")
    assert (sink.sends[0].name, sink.sends[0].attributes[COST]) == ("invoke_agent acme", 0.25)


def test_the_child_starts_before_anything_heavy_is_imported(run):
    watched = f"""
import os, sys
os.register_at_fork(before=lambda: print(*sys.modules, file=sys.stderr, flush=True))
{RUN_COMMAND}
"""
    command = ["run", "--runtime", "claude", "--", *agent("", "-p", "--output-format", "json")]
    loaded = set(run.finish([sys.executable, "-c", watched, *command])[2].split())
    assert "agent_spend.plugin" in loaded
    heavy = {"opentelemetry", "wrapt", "genai_prices", "sqlite3", "importlib.metadata"}
    assert not loaded & heavy
    assert not [name for name in loaded if name.endswith((".report", ".doctor"))]


def test_version_and_help(run):
    version = run.finish([sys.executable, "-m", "agent_spend", "--version"])
    assert version == (0, f"agent-spend {__version__}\n".encode(), "")
    assert b"doctor" in run.finish(["agent-spend", "--help"])[1]
    assert b"--phase NAME" in run.finish(["agent-spend", "run", "--help"])[1]
    assert run.finish(["agent-spend", "walk"])[0] == 2
