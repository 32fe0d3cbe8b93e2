"""Where `agent-spend watch` finds Copilot's journals. It imports their reader only to read one."""

import os
from collections.abc import Mapping
from functools import partial
from pathlib import Path

from agent_spend._contract.files import Folder, Reader
from agent_spend._runtimes.copilot.home import default_home, home_of


def folders(env: Mapping[str, str]) -> list[Folder]:
    homes = dict.fromkeys(home.resolve() for home in (default_home(env), home_of(env)))
    return list(map(_folder, homes))


def _folder(home: Path) -> Folder:
    root = home / "session-state"
    prefix, suffix = f"{root}{os.sep}", f"{os.sep}events.jsonl"

    def is_journal(path: str) -> bool:
        """A session's folder also holds the agent's own files, of any name."""
        return path.endswith(suffix) and path.removeprefix(prefix).count(os.sep) == 1

    return Folder([root], is_journal, lambda path: path.parent.name, partial(_reader, home))


def _reader(home: Path, session_id: str, since_ns: int) -> Reader:
    from agent_spend._runtimes.copilot.watch import JournalReader

    return JournalReader(home, session_id)
