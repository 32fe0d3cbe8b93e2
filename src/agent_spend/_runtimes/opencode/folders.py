"""Shows the watcher each database and its log. The rest of OpenCode's data has nothing to meter."""

from collections.abc import Mapping
from pathlib import Path

from agent_spend._contract.files import Folder, Reader
from agent_spend._runtimes.opencode.paths import databases, log_of


def folders(env: Mapping[str, str]) -> list[Folder]:
    return [_folder(database) for database in databases(env)]


def _folder(database: Path) -> Folder:
    def reader(group: str, since_ns: int) -> Reader:
        from agent_spend._runtimes.opencode.watch import Follower

        return Follower(database, since_ns)

    roots = database, log_of(database)
    return Folder(roots, set(map(str, roots)).__contains__, lambda path: "database", reader)
