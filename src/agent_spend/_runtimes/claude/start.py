"""Describes how a CLI process was started, and finds the session that it will resume.

This runs before the process starts, so it imports little.
"""

import json
import os
import re
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from agent_spend.plugin import home_folder

SESSION_ID = re.compile(r"[0-9a-fA-F]{8}(?:-[0-9a-fA-F]{4}){3}-[0-9a-fA-F]{12}")
CONFIG = "CLAUDE_CONFIG_DIR"

_TITLE = re.compile(rb'"customTitle": ?("(?:[^"\\]|\\.)*")')
_MAX_FOLDER_NAME = 200  # the CLI cuts a longer one, and adds a hash
_END_BYTES = 1 << 16


class StartOptions(NamedTuple):
    """Says how a CLI process was started. A wrapper can add arguments, so these are only hints."""

    env: Mapping[str, str]
    cwd: str
    started_ns: int
    resumed: bool = False
    resume_id: str | None = None
    """What `--resume` was given: an id, or a title."""
    continues: bool = False
    """It resumes the folder's latest session."""
    fork: bool = False
    new_id: str | None = None
    agent_name: str | None = None
    args: Sequence[str] = ()
    """The command. It is empty if the SDK starts the process."""
    plain: bool = False
    """It asks for the answer as text."""

    @property
    def session_id(self) -> str | None:
        """The process's session, if the command names it."""
        named = self.new_id or (None if self.fork else self.resume_id)
        return named if named and SESSION_ID.fullmatch(named) else None

    @property
    def configs(self) -> list[Path]:
        """The folders where its files may be. A wrapper such as `env` can name another one."""
        named = [arg.partition("=")[2] for arg in self.args if arg.startswith(f"{CONFIG}=")]
        usual = self.env.get(CONFIG) or home_folder(self.env) / ".claude"
        return [Path(self.cwd, folder) for folder in (usual, *named)]


def expected_session(start: StartOptions, *, opens_ui: bool = False) -> str | None:
    """Return the session that the CLI will choose, so that its budget can be checked first."""
    if start.session_id or start.fork or not (start.continues or start.resume_id):
        return start.session_id
    folder = re.sub("[^0-9A-Za-z]", "-", os.path.realpath(start.cwd))
    if len(folder) > _MAX_FOLDER_NAME:
        folder = f"{folder[:_MAX_FOLDER_NAME]}*"
    for path in newest_first(start.configs, f"projects/{folder}/*.jsonl"):
        with suppress(OSError, ValueError), path.open("rb") as file:
            # The CLI also looks only at the two ends of a transcript.
            ends = file.read(_END_BYTES)
            file.seek(max(len(ends), file.seek(0, os.SEEK_END) - _END_BYTES))
            ends += file.read()
            if start.resume_id:
                title = json.loads((_TITLE.findall(ends) or ["null"])[-1]) or ""
                fits = title.strip().lower() == start.resume_id.strip().lower()
            else:  # the UI skips the sessions that a program began
                begun_by = re.search(rb'"entrypoint": ?"(sdk)?', ends)
                fits = bool(ends) and not (opens_ui and begun_by and begun_by[1])
            if fits and SESSION_ID.fullmatch(path.stem):
                return path.stem
    return None


def newest_first(folders: Iterable[Path], pattern: str) -> list[Path]:
    found = set()
    for folder in folders:
        with suppress(OSError, ValueError):
            for path in folder.glob(pattern):
                with suppress(OSError):
                    found.add((path.stat().st_mtime_ns, path))
    return [path for _, path in sorted(found, reverse=True)]
