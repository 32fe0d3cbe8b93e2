"""Reads `AGENT_SPEND_LEDGER`. `agent-spend run` loads this before its agent starts."""

import os
import re
import sys
from typing import Literal, NamedTuple

SETTING = "AGENT_SPEND_LEDGER"

# A server's address with its scheme forgotten or mistyped. It may hold a password, so it must not
# become the name of a file. A path that does look like this can be written with ./ before it.
_ADDRESS = r"""(?isx) //[^/]*@ | (?! \.{0,2}[/\\] | ~ | [a-z]:[/\\] )
    (?: rediss?(?::|//) | :  | [^/\\]*:.*@ | .*@[^/\\]*:\d+ | [^/\\]*:\d+(?:$|[/?,])
      | .*@[\w.-]+/\d+$ | [^/\\]*@(?:localhost|[\d.]+)$ | .*password= )"""


class LedgerLocation(NamedTuple):
    kind: Literal["memory", "server", "file"]
    where: str
    """The server's address, or the file's absolute path."""


def locate(setting: str | None = None) -> LedgerLocation:
    """Return the ledger that a setting names, by default the environment's."""
    setting = (os.environ.get(SETTING, "") if setting is None else setting).strip()
    if len(setting) > 1 and setting[0] == setting[-1] and setting[0] in "'\"":
        setting = setting[1:-1].strip()  # `docker --env-file` keeps the quotes
    if setting.lower() in ("memory", ":memory:"):
        return LedgerLocation("memory", "")
    if setting and ("://" in setting or re.match(_ADDRESS, setting)):
        return LedgerLocation("server", setting)
    # pathlib is slow to import.
    return LedgerLocation("file", os.path.abspath(os.path.expanduser(setting or _default_path())))  # noqa: PTH100, PTH111


def _default_path() -> str:
    """Return the ledger's file in the user's state folder, or where an earlier release left it."""
    if sys.platform == "win32":
        folder = os.environ.get("LOCALAPPDATA")
    else:
        folder = os.environ.get("XDG_STATE_HOME")
    earlier = f"{folder or '~/.local/state'}/agent-spend/ledger.sqlite3"
    if os.path.exists(os.path.expanduser(earlier)):  # noqa: PTH110, PTH111
        return earlier
    from platformdirs import user_state_dir

    return f"{user_state_dir('agent-spend', appauthor=False)}/ledger.sqlite3"
