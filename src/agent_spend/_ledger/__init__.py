"""The journal of sends, charges, baselines and budgets, in the place that the setting names."""

from pathlib import Path

from agent_spend._base.ledger_location import locate
from agent_spend._ledger.store import Store


def open_store(setting: str | None = None) -> Store:
    """The store that a setting names, by default the environment's. Nothing is connected yet."""
    kind, where = locate(setting)
    if kind == "memory":
        from agent_spend._ledger.memory import MemoryStore

        return MemoryStore()
    if kind == "server":
        from agent_spend._ledger.redis import RedisStore

        return RedisStore(where)
    from agent_spend._ledger.sqlite import SqliteStore

    return SqliteStore(Path(where))
