"""Describes `agent-spend watch` as a service of systemd, launchd or Windows' Task Scheduler."""

import getpass
import json
import os
import plistlib
import shutil
import sys
from collections.abc import Mapping
from html import escape
from pathlib import Path
from typing import NamedTuple

from agent_spend._cli import CommandError, settings_file
from agent_spend._sources import registry

NAME = "agent-spend-watch"
_ARGS = ("-P", "-m", "agent_spend", "watch")
_OUR_PATH_VARIABLES = (settings_file.SETTING, "XDG_CONFIG_HOME", "XDG_STATE_HOME")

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


class Service(NamedTuple):
    """Holds a service's file, and the arguments of the manager's commands for it."""

    manager: str
    """The program that manages services."""
    path: Path
    data: bytes
    stop: list[str]
    """It fails if the service is not running, which is no error."""
    start: list[list[str]]
    unregister: list[list[str]]


def find_service() -> Service:
    """Describe the watcher for this machine's service manager, or raise `CommandError`."""
    managers = {"launchctl": _launchd, "schtasks": _task_scheduler, "systemctl": _systemd}
    for program, describe in managers.items():
        if shutil.which(program):
            return describe(program)
    raise CommandError("there is no systemd, launchd or Task Scheduler; run `agent-spend watch`")


def _folder_variables() -> dict[str, str]:
    """Return this shell's variables that say where files are. A service would not inherit them."""
    env = settings_file.given_environment()

    def roots(variables: Mapping[str, str]) -> list[object]:
        return [files.roots for _, files in registry.session_files(variables)]

    def matters(name: str) -> bool:
        return (
            name in _OUR_PATH_VARIABLES
            or roots({k: v for k, v in env.items() if k != name}) != usual
        )

    usual = roots(env)
    return {name: value for name, value in sorted(env.items()) if matters(name)}


def _systemd(manager: str) -> Service:
    def quoted(word: str) -> str:
        return json.dumps(word, ensure_ascii=False).replace("%", "%%")

    unit = _UNIT.format(
        command=" ".join([quoted(sys.executable), *_ARGS]),
        variables=" ".join(quoted(f"{name}={it}") for name, it in _folder_variables().items()),
    )
    config = Path(os.environ.get("XDG_CONFIG_HOME") or Path.home() / ".config")
    return Service(
        manager,
        config / f"systemd/user/{NAME}.service",
        unit.encode(),
        stop=["--user", "stop", NAME],
        start=[["--user", "daemon-reload"], ["--user", "enable", "--now", NAME]],
        unregister=[["--user", "disable", NAME]],
    )


def _launchd(manager: str) -> Service:
    path, domain = Path.home() / f"Library/LaunchAgents/{NAME}.plist", f"gui/{os.getuid()}"
    agent = {
        "Label": NAME,
        "ProgramArguments": [sys.executable, *_ARGS],
        "EnvironmentVariables": _folder_variables(),
        "StandardErrorPath": str(Path.home() / f"Library/Logs/{NAME}.log"),
        "RunAtLoad": True,
        "KeepAlive": True,
        "ThrottleInterval": 30,
    }
    stop, start = ["bootout", domain, str(path)], ["bootstrap", domain, str(path)]
    return Service(manager, path, plistlib.dumps(agent), stop, [start], unregister=[])


def _task_scheduler(manager: str) -> Service:
    """Describe the task for Windows' Task Scheduler.

    A task gets the user's own variables. pythonw.exe opens no window.
    """
    path, task = Path(settings_file.path()).with_name(f"{NAME}.xml"), ["/TN", NAME]
    user = "\\".join(filter(None, [os.environ.get("USERDOMAIN"), getpass.getuser()]))
    program = str(Path(sys.executable).with_name("pythonw.exe"))
    xml = _TASK.format(user=escape(user), program=escape(program), args=" ".join(_ARGS))
    return Service(
        manager,
        path,
        xml.encode("utf-16"),
        stop=["/End", *task],
        start=[["/Create", *task, "/XML", str(path), "/F"], ["/Run", *task]],
        unregister=[["/Delete", *task, "/F"]],
    )
