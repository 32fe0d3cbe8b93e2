"""Installs `agent-spend watch` under systemd, launchd or Windows' Task Scheduler."""

import getpass
import json
import os
import plistlib
import shutil
import subprocess
import sys
from collections.abc import Iterator, Mapping
from html import escape
from pathlib import Path
from typing import NamedTuple

from agent_spend._cli import settings_file
from agent_spend._cli.setup.files import SetupError, delete, replace
from agent_spend._sources import registry

_NAME = "agent-spend-watch"
_ARGS = ("-P", "-m", "agent_spend", "watch")
_OWN_FOLDERS = (settings_file.SETTING, "XDG_CONFIG_HOME", "XDG_STATE_HOME")

_UNIT = """\
[Unit]
Description=Records what AI agents cost (agent-spend)
StartLimitIntervalSec=0

[Service]
ExecStart={command}
Environment={variables}
Restart=on-failure
RestartSec=30
RestartPreventExitStatus=2

[Install]
WantedBy=default.target
"""

# By default, Windows stops a task after three days, and whenever a laptop is on its battery.
_TASK = """\
<?xml version="1.0" encoding="UTF-16"?>
<Task version="1.2" xmlns="http://schemas.microsoft.com/windows/2004/02/mit/task">
  <Triggers><LogonTrigger><UserId>{user}</UserId></LogonTrigger></Triggers>
  <Settings>
    <DisallowStartIfOnBatteries>false</DisallowStartIfOnBatteries>
    <StopIfGoingOnBatteries>false</StopIfGoingOnBatteries>
    <ExecutionTimeLimit>PT0S</ExecutionTimeLimit>
    <RestartOnFailure><Interval>PT1M</Interval><Count>255</Count></RestartOnFailure>
  </Settings>
  <Actions><Exec><Command>"{program}"</Command><Arguments>{args}</Arguments></Exec></Actions>
</Task>
"""


class _Service(NamedTuple):
    """Holds a service's file, and the arguments of the manager's commands for it."""

    path: Path
    data: bytes
    stop: list[str]
    """It fails if the service is not running, which is no error."""
    start: list[list[str]]
    forget: list[list[str]]


def set_up(*, remove: bool) -> Iterator[str]:
    """Install and restart the watcher, or remove it. Yield a line for each change."""
    managers = {"launchctl": _launchd, "schtasks": _task_scheduler, "systemctl": _systemd}
    if (manager := next(filter(shutil.which, managers), None)) is None:
        raise SetupError("there is no systemd, launchd or Task Scheduler; run `agent-spend watch`")
    service = managers[manager]()
    if remove and not service.path.exists():
        yield "The watcher is not installed."
        return
    _run(manager, service.stop, check=False)
    if remove:
        for args in service.forget:
            _run(manager, args, check=False)
        delete(service.path, service.path.parent)
        yield f"Stopped the watcher, and deleted {service.path}"
        return
    if replace(service.path, service.data):
        yield f"Wrote {service.path}"
    for args in service.start:
        _run(manager, args)
    yield f"Started {_NAME}. It starts at each login, and reads {settings_file.path()}"


def _run(manager: str, args: list[str], *, check: bool = True) -> None:
    done = subprocess.run(
        [manager, *args], stdin=subprocess.DEVNULL, capture_output=True, errors="replace"
    )
    if check and done.returncode:
        said = " ".join((done.stderr or done.stdout).split())
        raise SetupError(f"`{manager} {' '.join(args)}` failed: {said}")


def _folder_variables() -> dict[str, str]:
    """Return this shell's variables that move the session files or our own. A service has none."""
    env = settings_file.given_environment()

    def roots(variables: Mapping[str, str]) -> list[object]:
        return [files.roots for _, files in registry.session_files(variables)]

    def matters(name: str) -> bool:
        return name in _OWN_FOLDERS or roots({k: v for k, v in env.items() if k != name}) != usual

    usual = roots(env)
    return {name: value for name, value in sorted(env.items()) if matters(name)}


def _systemd() -> _Service:
    def quoted(word: str) -> str:
        return json.dumps(word, ensure_ascii=False).replace("%", "%%")

    unit = _UNIT.format(
        command=" ".join([quoted(sys.executable), *_ARGS]),
        variables=" ".join(quoted(f"{name}={it}") for name, it in _folder_variables().items()),
    )
    config = Path(os.environ.get("XDG_CONFIG_HOME") or Path.home() / ".config")
    return _Service(
        config / f"systemd/user/{_NAME}.service",
        unit.encode(),
        stop=["--user", "stop", _NAME],
        start=[["--user", "daemon-reload"], ["--user", "enable", "--now", _NAME]],
        forget=[["--user", "disable", _NAME]],
    )


def _launchd() -> _Service:
    path, domain = Path.home() / f"Library/LaunchAgents/{_NAME}.plist", f"gui/{os.getuid()}"
    agent = {
        "Label": _NAME,
        "ProgramArguments": [sys.executable, *_ARGS],
        "EnvironmentVariables": _folder_variables(),
        "StandardErrorPath": str(Path.home() / f"Library/Logs/{_NAME}.log"),
        "RunAtLoad": True,
        "KeepAlive": True,
        "ThrottleInterval": 30,
    }
    start = ["bootstrap", domain, str(path)]
    return _Service(path, plistlib.dumps(agent), ["bootout", domain, str(path)], [start], [])


def _task_scheduler() -> _Service:
    """Describe the task for Windows' Task Scheduler.

    A task gets the user's own variables. pythonw.exe opens no window.
    """
    path, task = Path(settings_file.path()).with_name(f"{_NAME}.xml"), ["/TN", _NAME]
    user = "\\".join(filter(None, [os.environ.get("USERDOMAIN"), getpass.getuser()]))
    program = str(Path(sys.executable).with_name("pythonw.exe"))
    xml = _TASK.format(user=escape(user), program=escape(program), args=" ".join(_ARGS))
    return _Service(
        path,
        xml.encode("utf-16"),
        stop=["/End", *task],
        start=[["/Create", *task, "/XML", str(path), "/F"], ["/Run", *task]],
        forget=[["/Delete", *task, "/F"]],
    )
