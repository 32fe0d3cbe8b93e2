"""`setup watcher`. PATH holds only a stand-in for the service manager, which notes its calls."""

import plistlib
import shlex
import shutil
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import pytest

from harness.sandbox import Sandbox
from harness.toolchain import Missing
from tests.claude.written import Session
from tests.ledger.servers import Redis
from tests.run.runner import until
from tests.watch.support import report

NAME = "agent-spend-watch"
UNIT = f".config/systemd/user/{NAME}.service"
PLIST = f"Library/LaunchAgents/{NAME}.plist"
TASK = f".config/agent-spend/{NAME}.xml"


@pytest.fixture
def box():
    with Sandbox() as made:
        made.env["PATH"] = str(made.home.parent / "bin")
        yield made


def stand_in(box, manager, script=""):
    program = box.home.parent / "bin" / manager
    program.write_text(f'#!/bin/sh\necho "$@" >> "$TMPDIR/calls"\n{script}\n')
    program.chmod(0o755)


def calls(box):
    return (box.home.parent / "tmp/calls").read_text().splitlines()


def setup(box, *args, **env):
    return box.run([sys.executable, "-m", "agent_spend", "setup", "watcher", *args], **env)


def from_unit(path):
    lines = dict(line.split("=", 1) for line in path.read_text().splitlines() if "=" in line)
    command, variables = (
        shlex.split(lines[key].replace("%%", "%")) for key in ("ExecStart", "Environment")
    )
    return command, dict(pair.split("=", 1) for pair in variables)


def from_plist(path):
    agent = plistlib.loads(path.read_bytes())
    return agent["ProgramArguments"], agent["EnvironmentVariables"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("manager", "file", "read"), [("systemctl", UNIT, from_unit), ("launchctl", PLIST, from_plist)]
)
def test_the_service_has_the_settings_of_the_shell_that_set_it_up(box, sink, manager, file, read):
    stand_in(box, manager)
    folder = box.home / '100% "my" agent'
    shell = {"CLAUDE_CONFIG_DIR": str(folder), "AGENT_SPEND_LABELS": "team=a", "API_KEY": "secret"}
    assert setup(box, **shell, **sink.env(), OTEL_BSP_SCHEDULE_DELAY="100").returncode == 0
    command, variables = read(box.home / file)
    assert variables.keys() - {"HOME"} == {"CLAUDE_CONFIG_DIR"}

    box.run([*command, "--once"], **variables)
    service = box.popen(command, **variables)
    session = Session(folder, entrypoint="cli")
    session.prompt()
    session.reply(1000)
    session.save()
    sink.wait_for(lambda: sink.sends)
    assert sink.sends[0].attributes["team"] == "a"
    service.terminate()
    assert service.wait() == 0


@pytest.mark.slow
@pytest.mark.parametrize(
    ("manager", "file", "starts", "stops"),
    [
        ("systemctl", UNIT, f"--user enable --now {NAME}", f"--user disable {NAME}"),
        ("launchctl", PLIST, "bootstrap gui/", "bootout gui/"),
        ("schtasks", TASK, f"/Run /TN {NAME}", f"/Delete /TN {NAME} /F"),
    ],
)
def test_it_can_be_repeated_and_removed(box, manager, file, starts, stops):
    stand_in(box, manager)
    assert f"Wrote {box.home / file}" in setup(box).stdout
    again = setup(box)
    assert (again.returncode, "Wrote" in again.stdout) == (0, False)
    assert calls(box)[-1].startswith(starts)
    assert str(box.home / file) in setup(box, "--remove").stdout
    assert calls(box)[-1].startswith(stops)
    assert not [path for path in box.home.rglob("*") if path.is_file()]
    assert setup(box, "--remove").stdout == "The watcher is not installed.\n"


def test_the_task_runs_without_a_window_on_a_battery_and_with_no_time_limit(box):
    stand_in(box, "schtasks")
    setup(box, USERDOMAIN="R&D", LOGNAME="ann")
    task = ElementTree.parse(box.home / TASK)
    assert task.findtext(".//{*}UserId") == "R&D\\ann"
    assert task.findtext(".//{*}Command").endswith('pythonw.exe"')
    assert task.findtext(".//{*}StopIfGoingOnBatteries") == "false"
    assert task.findtext(".//{*}ExecutionTimeLimit") == "PT0S"


@pytest.mark.stack
def test_systemd_accepts_the_unit(box):
    if not shutil.which("systemd-analyze"):
        raise Missing("systemd is not installed")
    stand_in(box, "systemctl")
    setup(box, CODEX_HOME='/tmp/100% "my" agent')
    verify = [shutil.which("systemd-analyze"), "verify", "--man=no", box.home / UNIT]
    done = subprocess.run(verify, env=box.env, capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")


@pytest.mark.slow
def test_a_manager_that_fails_or_is_missing_is_named(box):
    assert "there is no systemd, launchd or Task Scheduler" in setup(box).stderr
    stand_in(box, "systemctl", "echo Failed to connect to bus >&2; exit 1")
    done = setup(box)
    assert done.returncode == 1
    assert "`systemctl --user daemon-reload` failed: Failed to connect to bus" in done.stderr


@pytest.mark.stack
def test_a_watcher_that_starts_offline_waits_for_its_ledger(box, tmp_path):
    box.env["PATH"] += f":{Path(sys.executable).parent}"
    session = Session(box.home / ".claude", entrypoint="cli")
    session.prompt()
    session.reply(1000)
    with Redis(tmp_path / "redis") as server:
        box.env["AGENT_SPEND_LEDGER"] = server.url
        with server.stopped():
            watcher = box.popen(["agent-spend", "watch"])
            assert "waiting for it" in watcher.stderr.readline()
        until(lambda: report(box)["total"]["cost_usd"] == 0.0015)
        watcher.terminate()
        assert watcher.wait() == 0
