"""Where `agent-spend watch` finds Claude's sessions. A session's files are read together."""

import re
from collections.abc import Mapping
from pathlib import Path

from agent_spend._contract.files import Folder, Reader
from agent_spend._runtimes.claude.start import SESSION_ID, default_config

_FILE = re.compile(rf"[/\\]({SESSION_ID.pattern})([/\\]subagents[/\\].+)?\.jsonl(\.record)?$")


def folders(env: Mapping[str, str]) -> list[Folder]:
    configs = Path(env.get("CLAUDE_CONFIG_DIR") or default_config(env)), default_config(env)
    roots = dict.fromkeys((config / "projects").resolve() for config in configs)
    return [Folder([root], _is_session_file, _session_of, _reader) for root in roots]


def _is_session_file(path: str) -> bool:
    return _FILE.search(path) is not None


def _session_of(path: Path) -> str | None:
    found = _FILE.search(str(path))
    return found[1] if found else None


def _reader(session_id: str, _: int) -> Reader:
    from agent_spend._runtimes.claude.reader import SessionReader

    return SessionReader(session_id)
