import json
import sys
from pathlib import Path
from pkgutil import resolve_name

import pytest

from agent_spend.plugin import Runtime, Sdk, find_runtime
from harness.sandbox import Sandbox
from tests.internals import show_doctor_only

SDKS = {name: find_runtime(name).sdk for name in ("claude", "codex", "copilot", "opencode", "acp")}


@pytest.mark.slow
def test_the_command_finds_that_all_fits_and_starts_and_makes_nothing(sink):
    with Sandbox() as box:
        tripwires = Path(box.env["PATH"].partition(":")[0])
        for name in ("claude", "codex", "copilot", "opencode"):
            (tripwires / name).write_text('#!/bin/sh\ntouch "$HOME/started"\n')
            (tripwires / name).chmod(0o755)
        done = box.run(["agent-spend", "doctor"], **sink.env())
        assert (done.returncode, done.stderr) == (0, "")
        assert done.stdout.count(" is metered") == len(SDKS) == 5
        assert done.stdout.count("is on PATH") == 4
        assert done.stdout.splitlines()[-1].startswith("No problems")
        assert list(box.home.iterdir()) == []


@pytest.mark.parametrize("runtime", SDKS)
def test_an_sdk_that_lost_a_hooked_name(doctor, monkeypatch, runtime):
    hook = SDKS[runtime].hooks()[-1]
    owner, _, name = hook.name.rpartition(".")
    monkeypatch.delattr(resolve_name(f"{hook.module}:{owner}"), name)
    found = doctor().of("problem", runtime)
    assert found.startswith(SDKS[runtime].distribution)
    assert f"has no {hook.module}.{hook.name}" in found


def test_an_sdk_that_cannot_be_imported(doctor, monkeypatch):
    monkeypatch.setitem(sys.modules, "claude_agent_sdk", None)
    said = doctor()
    assert "cannot be imported" in said.of("problem", "claude")
    assert said.of("ok", "codex")


def test_nothing_installed(doctor, monkeypatch):
    absent = Runtime("copilot", Sdk("no-such-sdk", "no_such_sdk", list), ("copilot",))
    show_doctor_only(monkeypatch, absent)
    said = doctor()
    assert said.of("absent", "copilot") == "no no-such-sdk and no `copilot` on PATH\n"
    assert "no agent SDK is installed" in said.of("warning", "runtimes")
    assert not said.of("warning", "copilot")


def test_the_instrumentation_is_switched_off(doctor):
    said = doctor(OTEL_PYTHON_DISABLED_INSTRUMENTATIONS="redis, agent_spend")
    assert "told not to load" in said.of("problem", "runtimes")


def save(path, text):
    path.parent.mkdir(exist_ok=True)
    path.write_text(text, encoding="utf-8-sig", newline="\r\n")


def test_claudes_own_telemetry(doctor):
    assert not doctor(CLAUDE_CODE_ENABLE_TELEMETRY=0).of("warning", "claude")
    found = doctor(CLAUDE_CODE_ENABLE_TELEMETRY=1).of("warning", "claude")
    assert "out of the environment" in found
    assert "spans" not in found

    user = Path.home() / ".claude/settings.json"
    on = {"CLAUDE_CODE_ENABLE_TELEMETRY": "1", "CLAUDE_CODE_ENHANCED_TELEMETRY_BETA": "1"}
    save(user, json.dumps({"env": on}))
    found = doctor().of("warning", "claude")
    assert f"out of {user}" in found
    assert "its spans as well as ours" in found

    save(Path(".claude/settings.local.json"), '{"env": {"CLAUDE_CODE_ENABLE_TELEMETRY": "0"}}')
    save(Path(".claude/settings.json"), '{"env": [')
    assert not doctor().of("warning", "claude")


def test_codexs_own_telemetry(doctor, tmp_path):
    config = tmp_path / "codex/config.toml"
    save(config, '[otel]\ntrace_exporter = "none"\nmetrics_exporter = "statsig"\n')
    assert not doctor(CODEX_HOME=config.parent).of("warning", "codex")
    save(config, '[otel.trace_exporter.otlp-http]\nheaders = { key = "hunter2" }\n')
    said = doctor(CODEX_HOME=config.parent)
    assert f'otel.trace_exporter = "none" in {config}' in said.of("warning", "codex")
    assert "hunter2" not in said.text


def test_the_shared_endpoint_turns_on_copilots_and_opencodes(doctor):
    said = doctor()
    assert "a second invoke_agent span" in said.of("warning", "copilot")
    assert "OTEL_EXPORTER_OTLP_ENDPOINT turns on" in said.of("warning", "opencode")
    assert "unset COPILOT_OTEL_ENABLED" in doctor(COPILOT_OTEL_ENABLED="true").text
    assert not doctor(COPILOT_OTEL_FILE_EXPORTER_PATH="spans.jsonl").of("warning", "copilot")
