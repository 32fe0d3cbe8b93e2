"""Recorded databases of both releases, as they stood at any moment.

`stored_2/` has the rows that OpenCode 2.2.5 wrote against the loopback provider.
"""

import json
import math
import sqlite3
from contextlib import closing
from pathlib import Path

from harness.recordings import case
from tests.opencode.stand_ins import SCHEMA, exports, without_ids

SCHEMA_2 = """
CREATE TABLE session_v2 (
    id PRIMARY KEY, parent_id, fork_session_id, version, time_created, cost, tokens_input,
    tokens_output, tokens_reasoning, tokens_cache_read, tokens_cache_write, directory,
    time_updated
);
CREATE TABLE session_message (
    id PRIMARY KEY, session_id, type, seq, time_created, time_updated, data
);
"""
NO_TOKENS = {"input": 0, "output": 0, "reasoning": 0, "cache": {"read": 0, "write": 0}}


def recorded(name):
    """Each table's rows."""
    if (file := Path(__file__).with_name("stored_2") / f"{name}.jsonl").exists():
        rows = [json.loads(line) for line in file.read_text().splitlines()]
        return {
            "session_v2": [row for row in rows if "data" not in row],
            "session_message": [row for row in rows if "data" in row],
        }
    found = case("opencode", name)
    stored = found.json("stored.json") if "stored" in found.meta else []
    tables = {"session": [], "message": [], "part": []}
    for session, messages in exports(found) or [(it["session"], it["messages"]) for it in stored]:
        row = {"id": session["id"], "parent_id": session.get("parentID"), "cost": session["cost"]}
        tables["session"].append(row | _born(session) | {"directory": "/workspace"})
        for message in messages:
            info = message["info"]
            row = {"id": info["id"], "session_id": session["id"], "data": without_ids(info)}
            tables["message"].append(row | _born(info))
            tables["part"] += [
                {"id": part["id"], "message_id": info["id"], "data": without_ids(part)}
                for part in message["parts"]
            ]
    return tables


def _born(info):
    return {"time_created": info["time"]["created"]}


def messages(tables):
    return [*tables.get("message", ()), *tables.get("session_message", ())]


def moments(tables):
    return sorted({at for row in messages(tables) for at in row["data"]["time"].values()})


def shifted(value, by):
    """The same rows, `by` milliseconds later."""
    if isinstance(value, dict):
        return {key: shifted(item, by) for key, item in value.items()}
    if isinstance(value, list):
        return [shifted(item, by) for item in value]
    return value + by if type(value) is int and value > 10**12 else value


def at(tables, now):
    """Later rows are missing, and a step that had not ended has no usage."""
    found = {
        name: [row for row in rows if row.get("time_created", 0) <= now]
        for name, rows in json.loads(json.dumps(tables)).items()
    }
    running = set()
    for row in messages(found):
        data = row["data"]
        if data["time"].get("completed", 0) > now:
            running.add(row["id"])
            for key in ("finish", "error", "cost", "tokens"):
                data.pop(key, None)
            del data["time"]["completed"]
            data |= {"cost": 0, "tokens": NO_TOKENS} if "role" in data else {}
    for row in found.get("part", ()):
        if row["message_id"] in running and row["data"]["type"] == "step-finish":
            row["data"] = {}
    for session in found.get("session_v2", ()):
        for row in tables["session_message"]:
            ended = row["data"]["time"].get("completed", row["time_created"])
            if row["session_id"] == session["id"] and ended > now and "cost" in row["data"]:
                tokens = row["data"]["tokens"]
                counts = tokens | {f"cache_{key}": n for key, n in tokens["cache"].items()}
                session["cost"] -= row["data"]["cost"]
                for key in counts.keys() - {"cache"}:
                    session[f"tokens_{key}"] -= counts[key]
    return found


def connect(home):
    path = home / ".local/share/opencode/opencode.db"
    path.parent.mkdir(parents=True, exist_ok=True)
    database = sqlite3.connect(path)
    database.execute("PRAGMA journal_mode = WAL")
    database.execute("PRAGMA synchronous = OFF")
    return database


def write(home, tables, now=math.inf):
    """Replaces what these tables held. Without another connection, no log is left."""
    with closing(connect(home)) as database, database:
        for first, schema in (("session", SCHEMA), ("session_v2", SCHEMA_2)):
            if first in tables:
                database.executescript(schema.replace("TABLE", "TABLE IF NOT EXISTS"))
        for name, rows in at(tables, now).items():
            database.execute(f"DELETE FROM {name}")
            for row in rows:
                if "data" in row:
                    row["data"] = json.dumps(row["data"], separators=(",", ":"))
                marks = ", ".join(f":{column}" for column in row)
                database.execute(f"INSERT INTO {name} ({', '.join(row)}) VALUES ({marks})", row)
    return home / ".local/share/opencode/opencode.db"
