"""Reads the settings file, which has a `NAME=value` line for each variable.

A variable that is set in the environment overrides the file.

Every command loads this first, so it imports almost nothing unless the file exists.
"""

# ruff: noqa: PTH100, PTH110, PTH111, PTH118, PTH120, PTH123

import os
import re
import sys

SETTING = "AGENT_SPEND_SETTINGS"
PREFIXES = ("AGENT_SPEND_", "OTEL_")

_MAX_BYTES = 1 << 20
_PEM_FILES = ("_CERTIFICATE", "_CLIENT_KEY")
_LINE = r"""(?:export\s+)?([A-Za-z_]\w*)\s*=\s*?((?:"[^"]*"|'[^']*'|\s*[^\s#]|(?<!\s)#)*)"""

loaded: set[str] = set()
"""The variables that came from the file."""


def path() -> str:
    folder = os.environ.get("APPDATA" if sys.platform == "win32" else "XDG_CONFIG_HOME")
    usual = os.path.join(folder or "~/.config", "agent-spend", "settings.env")
    return os.path.abspath(os.path.expanduser(os.environ.get(SETTING) or usual))


def load() -> list[str]:
    """Set the variables that the environment lacks. Return the file's mistakes."""
    settings, mistakes = read()
    loaded.update(settings.keys() - os.environ.keys())
    for name, value in settings.items():
        os.environ.setdefault(name, os.fsdecode(value.encode()))  # the locale may be ASCII
    return mistakes


def given_environment() -> dict[str, str]:
    """Return the variables that this process was started with. An agent must get only these."""
    return {name: value for name, value in os.environ.items() if name not in loaded}


def read() -> tuple[dict[str, str], list[str]]:
    """Return the settings and the mistakes. A mistake quotes no value, which may be a secret."""
    settings: dict[str, str] = {}
    mistakes = []
    try:
        found = lines()
    except (OSError, ValueError) as error:
        return {}, [f"{path()} cannot be read: {getattr(error, 'strerror', error)}"]
    for number, line in enumerate(found, 1):
        if setting := parse(line):
            name, value = setting
            if settings.get(name, value) != value:
                mistakes.append(f"{path()}, line {number}: it replaces an earlier {name}")
            settings[name] = with_full_path(name, value, os.path.dirname(path()))
        elif line.strip()[:1] not in ("", "#"):
            mistakes.append(f"{path()}, line {number}: it is ignored, since it is not NAME=value")
    return settings, mistakes


def lines() -> list[str]:
    """Return the file's lines, or raise `OSError` or `ValueError`."""
    if not os.path.exists(path()) and not os.environ.get(SETTING):
        return []
    from json import detect_encoding  # Windows PowerShell writes UTF-16

    with open(path(), "rb") as file:
        data = file.read(_MAX_BYTES + 1)
    if len(data) > _MAX_BYTES:
        raise ValueError("it is larger than the limit of 1 MiB")
    try:
        return data.decode(detect_encoding(data)).splitlines()
    except UnicodeDecodeError:
        raise ValueError("it is not UTF-8; save it as UTF-8") from None


def parse(line: str) -> tuple[str, str] | None:
    """Return the name and value on a line, without quotes or a comment."""
    from agent_spend._base.labels import unquoted

    if "\0" in line or not (found := re.match(_LINE, line.strip())):
        return None
    name = found[1].upper() if found[1].upper().startswith(PREFIXES) else found[1]
    return name, unquoted(found[2])


def with_full_path(name: str, value: str, folder: str) -> str:
    """Make a file's name absolute, because hooks and the watcher run in other folders."""
    from agent_spend._base.ledger_location import locate

    is_ledger = name == "AGENT_SPEND_LEDGER" and locate(value).kind == "file"
    is_pem = name.startswith("OTEL_") and name.endswith(_PEM_FILES)
    if value and (is_ledger or name == "AGENT_SPEND_PRICES" or is_pem):
        return os.path.join(folder, os.path.expanduser(value))
    return value
