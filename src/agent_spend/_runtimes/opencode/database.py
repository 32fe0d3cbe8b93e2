"""Finds OpenCode's databases, and reads sessions from the tables of either release or of both.

The schema is private to OpenCode, so one that we do not know gives nothing, with a warning.
"""

import os
import re
import sqlite3
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from agent_spend._runtimes.opencode import messages
from agent_spend._runtimes.opencode.history import History
from agent_spend._runtimes.opencode.messages import STEP_TYPES_2, Step, StepUsage, millis
from agent_spend.plugin import home_folder
from agent_spend.plugin.tools import parse, read_sqlite, text, usd, warn_once

T = TypeVar("T")
Env = Mapping[str, str]

SETTINGS = ("HOME", "USERPROFILE", "XDG_DATA_HOME", "OPENCODE_DB")
"""The variables that say where the database is."""
_TABLES = {"session_v2": ("session_message",), "session": ("message", "part")}
"""For each release, its table of sessions, and its others with that of the messages first."""
_MAX_BYTES = 8 << 20

_FAMILY = """
    WITH RECURSIVE family(id) AS (
        VALUES (?) UNION SELECT child.id FROM {0} AS child JOIN family ON parent_id = family.id
    )
    SELECT id FROM family
"""
_ACTIVITY = """
    WITH RECURSIVE family(root, id) AS (
        SELECT id, id FROM {0} WHERE parent_id IS NULL OR parent_id NOT IN (SELECT id FROM {0})
        UNION SELECT root, child.id FROM {0} AS child JOIN family ON parent_id = family.id
    )
    SELECT root, (SELECT max(time_created) FROM {1} WHERE session_id = family.id) FROM family
"""
_PROMPTS = {
    "session": """
        SELECT message.time_created, session.id, directory, json_extract(part.data, '$.text')
        FROM session
        CROSS JOIN message ON message.session_id = session.id AND message.time_created >= ?
        CROSS JOIN part ON message_id = message.id
        WHERE parent_id IS NULL AND substr(message.data, 1, 15) = '{"role":"user",'
            AND message.time_created >= session.time_created
    """,
    "session_v2": """
        SELECT message.time_created, session_v2.id, directory, json_extract(data, '$.text')
        FROM session_message AS message JOIN session_v2 ON session_v2.id = session_id
        WHERE message.time_created >= ? AND message.time_created >= session_v2.time_created
            AND parent_id IS NULL AND type = 'user'
    """,
}
# A user's message can hold the diffs of its whole turn, and only its time is wanted.
_MESSAGES_1 = f"""
    SELECT id, time_created, CAST(CASE substr(data, 1, 15)
        WHEN '{{"role":"user",' THEN '{{"role":"user","time":{{"created":' || time_created || '}}}}'
        ELSE substr(data, 1, {_MAX_BYTES})
    END AS BLOB) FROM message WHERE session_id = ? AND time_created >= ? ORDER BY time_created, id
"""
# The parts that say what a step cost are short, so text and tool output stay in the database.
_PARTS_1 = f"""
    SELECT CAST(substr(data, 1, {_MAX_BYTES}) AS BLOB) FROM part
    WHERE message_id = ? AND (
        length(CAST(data AS BLOB)) < 4096
            AND (instr(data, '"type":"step-') OR instr(data, '"compaction')
                OR instr(data, '"text":"{messages.SHELL_COMMAND}"'))
        OR instr(substr(data, 1, 256), '"tool":"task"') AND instr(data, '"background":true')
        OR instr(substr(data, 1, 256), '"status":"error"') AND instr(data, '"error":"The user ')
    ) ORDER BY id
"""
_MESSAGES_2 = """
    SELECT id, type, time_created, time_updated,
        CAST(CASE WHEN type IN ('user', 'shell', 'skill') THEN '{}' ELSE data END AS BLOB)
    FROM session_message WHERE session_id = ? AND time_created >= ? ORDER BY time_created, seq
"""
_ORDER_2 = "SELECT type, seq FROM session_message WHERE session_id = ? ORDER BY seq"
_TOTALS_2 = """
    SELECT cost, tokens_input, tokens_output, tokens_reasoning, tokens_cache_read,
        tokens_cache_write
    FROM session_v2 WHERE id = ? AND fork_session_id IS NULL AND version NOT LIKE '1.%'
"""
_EVENTS_BETWEEN_TURNS = 10
"""A row's `seq` counts the session's events. Three or four lie between two turns, and at least
twelve if another turn was undone there."""


class StoredPrompt(NamedTuple):
    """A text that a main session was given. It is only for comparing, and must not be kept."""

    created: int
    session_id: str
    folder: str
    text: str


class Database:
    """Reads one state of one database. Its methods raise `sqlite3.Error`."""

    def __init__(self, connection: sqlite3.Connection, path: Path) -> None:
        self._ask = ask = connection.execute
        ask("PRAGMA temp_store = MEMORY")  # or a large sort would copy messages to a file
        names = {name for (name,) in ask("SELECT name FROM sqlite_master WHERE type = 'table'")}
        self.releases = [table for table, others in _TABLES.items() if names >= {table, *others}]
        # OpenCode 2 left the old tables where they were, and so may the next release.
        newer = any(re.fullmatch(r"session_v\d+", name) for name in names - _TABLES.keys())
        self.is_known = not newer and bool(self.releases or not names)
        if not self.is_known:
            message = "spend in %r may be missed: this agent-spend does not know that OpenCode"
            warn_once(("opencode schema", path), message, str(path))

    def rows(self, query: str, *values: object) -> list[Any]:
        """Ask each release. In the query, {0} stands for its sessions, and {1} for its messages."""
        queries = (query.format(table, *_TABLES[table]) for table in self.releases)
        return [row for one in queries for row in self._ask(one, values)]

    def tables_with(self, session_id: str) -> list[str]:
        return [name for (name,) in self.rows("SELECT '{0}' FROM {0} WHERE id = ?", session_id)]

    def fill(self, history: History) -> bool:
        """Read what is new in a session and its descendants. Return False if it is not here.

        An upgrade copies OpenCode 1's rows with their ids, less some costs. The originals count,
        so they are read last.
        """
        tables = self.tables_with(history.session_id)
        for table in tables[:1]:
            found = self._ask(f"SELECT * FROM {table} WHERE id = ?", (history.session_id,))
            session = dict(zip((it[0] for it in found.description), found.fetchone(), strict=True))
            history.created = millis(session.get("time_created")) or 0
            history.total = usd(session.get("cost"))  # early versions have none
            history.directory = text(session.get("directory"))
            history.is_served = table == "session_v2"
            history.counted = self._counted(history.session_id) if history.is_served else None
        for table in tables:
            read = self._read_2 if table == "session_v2" else self._read_1
            for (member,) in self._ask(_FAMILY.format(table), (history.session_id,)):
                history.sessions.add(member)
                for message in filter(None, read(member, history.start_of(member))):
                    history.add(message)
        return bool(tables)

    def activity(self) -> dict[str, int]:
        """Return when each main session, or a descendant of it, last began a message."""
        return dict(sorted((key, millis(at) or 0) for key, at in self.rows(_ACTIVITY) if text(key)))

    def prompts(self, since: int) -> list[StoredPrompt]:
        return [
            StoredPrompt(millis(at) or 0, str(key), os.path.realpath(str(folder)), str(said or ""))
            for table in self.releases
            for at, key, folder, said in self._ask(_PROMPTS[table], (since,))
        ]

    def _read_1(self, session_id: str, since: int) -> Iterator[messages.Message]:
        for key, created, data in self._ask(_MESSAGES_1, (session_id, since)):
            info = {**(parse(data or b"") or {}), "id": key}
            parts = [parse(part) for (part,) in self._ask(_PARTS_1, (key,))]
            message = messages.read_message_1(session_id, {"info": info, "parts": parts})
            yield message or Step.damaged(key, session_id, millis(created) or since)

    def _read_2(self, session_id: str, since: int) -> Iterator[messages.Message | None]:
        for row in self._ask(_MESSAGES_2, (session_id, since)):
            yield messages.read_message_2(session_id, row, since)

    def _counted(self, session_id: str) -> tuple[StepUsage, int] | None:
        """Return None if the totals may hold steps whose rows are gone: an undo lowers no total."""
        if (totals := self._ask(_TOTALS_2, (session_id,)).fetchone()) is None:
            return None
        rows = [("idle", 0), *self._ask(_ORDER_2, (session_id,))]
        for (before, earlier), (kind, seq) in pairwise(rows):
            follows = type(seq) is type(earlier) is int and seq - earlier <= _EVENTS_BETWEEN_TURNS
            after_step = before in STEP_TYPES_2
            if (after_step and kind == "user") or not (after_step or follows):
                return None
        return StepUsage.of(*totals), sum(kind in STEP_TYPES_2 for kind, _ in rows)


def paths(env: Env) -> list[Path]:
    """Return where databases may be, with links resolved: SQLite's log is beside the real file.

    Each release channel has its own. Some clients pass on HOME but not the other settings.
    """
    found: list[Path] = []
    for data in filter(None, (env.get("XDG_DATA_HOME"), f"{home_folder(env)}/.local/share")):
        with suppress(OSError, ValueError, RuntimeError):
            folder = Path(data, "opencode").expanduser()
            names = env.get("OPENCODE_DB"), "opencode.db"
            usual = [folder / name for name in names if name and name != ":memory:"]
            found += [path.resolve() for path in [*usual, *sorted(folder.glob("opencode*.db"))]]
    return list(dict.fromkeys(found))


def read(path: Path, use: Callable[[Database], T], seconds: float = 1) -> T:
    """Call `use` on a database. This raises `OSError`."""
    return read_sqlite(path, lambda connection: use(Database(connection, path)), seconds)


def read_each(env: Env, use: Callable[[Database], T], seconds: float = 1) -> Iterator[T | None]:
    """Call `use` on each database that exists. Yield None for one that cannot be read."""
    for path in filter(os.path.exists, paths(env)):
        try:
            yield read(path, use, seconds)
        except OSError:
            yield None


def update(env: Env, history: History) -> History:
    """Read what is new in a session, from the first database that has it."""
    if any(read_each(env, lambda it: it.fill(history))):
        history.mark_read()
    return history


def stored_prompts(env: Env, since: int) -> list[StoredPrompt]:
    """Return all prompts from then on, oldest first, or none if some may be missing."""
    found = list(read_each(env, lambda it: it.prompts(since), 3))
    return [] if None in found else sorted(prompt for some in found for prompt in some or ())


def latest_session(env: Env, folder: str) -> str | None:
    """Return the main session of a folder that changed last."""
    query = "SELECT time_updated, id FROM {0} WHERE parent_id IS NULL AND directory IN (?, ?)"
    found = read_each(env, lambda it: it.rows(query, folder, Path(folder).as_posix()))
    rows = ((millis(at) or 0, key) for some in found for at, key in some or () if text(key))
    return max(rows, default=(0, None))[1]


def is_release_2(env: Env) -> bool:
    return any(read_each(env, lambda it: "session_v2" in it.releases))
