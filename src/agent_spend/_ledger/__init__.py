"""Stores the sends, totals and baselines that processes share."""

from pathlib import Path
from typing import Any

from agent_spend._base.ledger_location import locate
from agent_spend._ledger.store import Store


def open_store(setting: str | None = None) -> Store:
    """Return the store that a setting names, by default the environment's. It connects later."""
    kind, where = locate(setting)
    if kind == "server":
        from agent_spend._ledger.redis import RedisStore

        return RedisStore(where, _upgrade)
    from agent_spend._ledger.sqlite import SqliteStore

    return SqliteStore(Path(where) if kind == "file" else None, _upgrade)


def _upgrade(connection: Any) -> None:
    """Convert an old ledger. The code for that is loaded only when a store finds one."""
    from agent_spend._ledger.migrations import upgrade

    upgrade(connection)
