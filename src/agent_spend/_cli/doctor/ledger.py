"""Checks that the ledger can be written and keeps its data, and what its recent sends show."""

import os
import re
import tempfile
import time
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from contextlib import closing
from pathlib import Path
from typing import Any

import psutil

from agent_spend._cli import ledger_reading
from agent_spend._cli.doctor import Finding, ok, problem, warning
from agent_spend._cli.printing import counted
from agent_spend._ledger import open_store
from agent_spend._ledger.entries import Row
from agent_spend._ledger.redis import RedisStore
from agent_spend._ledger.sqlite import TRIAL_BYTES, SqliteStore
from agent_spend._ledger.store import Store, StoreError

_RECENT_DAYS = 7
_NO_AOF = "no append-only file, and does not show whether it takes snapshots"
_UNMETERED_SHARE = 0.1
_NETWORK_FILE_SYSTEMS = re.compile(
    r"nfs\d?|cifs|smb\w*|afs|afpfs|webdav|ceph|lustre|gpfs|beegfs"
    r"|fuse\.(sshfs|glusterfs|ceph-fuse|juicefs|gcsfuse|s3fs|rclone|blobfuse2?)"
)
_REMEDIES = {
    "no_usage": "Add the flag that `agent-spend run` names, or have your adapter report usage.",
    "no_baseline": "Give every machine that resumes a session the same AGENT_SPEND_LEDGER.",
    "ledger_unavailable": "Check why the ledger's server was slow or down.",
}
_DEFAULT_REMEDY = "`agent-spend report --by session` shows where. Their cost is a lower bound."


def check() -> Iterator[Finding]:
    with closing(open_store()) as store:
        if store.in_memory:
            yield warning(
                "ledger",
                "it is in memory: no report, and no baseline or budget outlasts a process",
                "Unset AGENT_SPEND_LEDGER, or name a file or a Redis server.",
            )
            return
        if (path := store.path) and (kind := _network_file_system(path)):
            yield warning(
                "ledger",
                f"{path} is on a network file system ({kind}), where SQLite can damage it",
                "Set AGENT_SPEND_LEDGER to a file on a local disk, or to a Redis server.",
            )
        try:
            yield _writable(store)
            if isinstance(store, RedisStore):
                yield from _keeps_data(store.server.settings())
            since_ns = time.time_ns() - _RECENT_DAYS * 86_400 * 10**9
            yield from ledger_reading.checked(store, lambda: [*_recent(store.history(since_ns))])
        except StoreError as error:
            yield problem("ledger", str(error), ledger_reading.remedy(store, error))


def _network_file_system(path: Path) -> str | None:
    """Return the kind of network file system that has the path, or None."""
    path = path.resolve()
    if path.drive.startswith("\\\\"):  # on Windows, a mapped drive resolves to its share
        return "a Windows share"
    try:
        # Of two mounts at one folder, the later hides the earlier.
        kinds = {Path(it.mountpoint): it.fstype for it in psutil.disk_partitions(all=True)}
    except OSError:
        return None
    kind = next((kinds[folder] for folder in path.parents if folder in kinds), "")
    return kind if _NETWORK_FILE_SYSTEMS.fullmatch(kind) else None


def _writable(store: Store) -> Finding:
    if not isinstance(store, SqliteStore) or store.path is None:
        ledger_reading.retry_while_locked(store.touch)
        return ok("ledger", "the server that AGENT_SPEND_LEDGER names answers, and takes writes")
    path = store.path
    if _exists(path) and not os.access(path, os.W_OK):
        raise StoreError(f"{path}: it is read-only")
    folder = next(filter(_exists, path.parents))
    if not folder.is_dir() or not os.access(folder, os.W_OK | os.X_OK):
        raise StoreError(f"{path}: {folder} is not a folder that you may write to")
    ledger_reading.checked(store, store.quarters)
    if not ledger_reading.retry_while_locked(store.try_writing):
        try:
            with tempfile.TemporaryFile(dir=folder) as trial:
                trial.write(bytes(TRIAL_BYTES))
        except OSError as error:
            raise StoreError(f"{path}: {error.strerror}") from error
    return ok("ledger", f"{path} {'is writable' if _exists(path) else 'can be made'}")


def _keeps_data(settings: Mapping[str, Any]) -> Iterator[Finding]:
    """Check a Redis server's eviction and persistence, as far as it shows them."""
    policy = str(settings.get("maxmemory_policy", ""))
    if policy.startswith("allkeys"):
        yield (problem if settings.get("maxmemory") else warning)(
            "ledger",
            f"with maxmemory-policy {policy}, a full Redis deletes budgets and totals",
            "Set it to noeviction, or to a volatile policy, which spares the ledger's keys.",
        )
    if settings.get("aof_enabled") == 0 and not settings.get("save"):
        saves = "neither an append-only file nor snapshots" if "save" in settings else _NO_AOF
        yield warning(
            "ledger",
            f"Redis has {saves}, so a restart may lose the totals and reset budgets",
            "Set appendonly to yes, or turn on your service's persistence.",
        )


def _exists(path: Path) -> bool:
    return os.access(path, os.F_OK)  # `Path.exists` raises in a folder that we may not read


def _recent(rows: Iterable[Row]) -> Iterator[Finding]:
    sends, last_ns = 0, 0
    reasons: Counter[str] = Counter()
    unpriced: set[str] = set()
    for row in rows:
        last_ns = max(last_ns, row.ended_ns)
        sends += not row.unprompted
        if row.reason == "unpriced":
            unpriced.update([it for it, share in row.weights.items() if not share] or row.weights)
        elif row.reason and not row.unprompted:
            reasons[row.reason] += 1
    if not sends:
        yield warning(
            "sends",
            f"the ledger has none from the last {_RECENT_DAYS} days, so there is nothing to chart",
            "Run `agent-spend` for your own sessions. Start an agent with `agent-spend run --"
            " COMMAND`, or a program with `opentelemetry-instrument python app.py`.",
        )
        return
    last = _ago(time.time() - last_ns / 10**9)
    yield ok("sends", f"{sends:,} in the last {_RECENT_DAYS} days, the latest {last}")
    if reasons.total() > sends * _UNMETERED_SHARE:
        ((reason, _),) = reasons.most_common(1)
        text = f"{reasons.total():,} of them unmetered, most often for {reason}"
        yield warning("sends", text, _REMEDIES.get(reason, _DEFAULT_REMEDY))
    if unpriced:
        names = ", ".join(sorted(unpriced)[:5])
        text = f"{counted(len(unpriced), 'model')} had no price: {names}"
        remedy = "Upgrade genai-prices, or add prices to the file that AGENT_SPEND_PRICES names."
        yield warning("sends", text, remedy)


def _ago(seconds: float) -> str:
    for unit, length in (("day", 86_400), ("hour", 3600), ("minute", 60)):
        if seconds >= length:
            return f"{counted(int(seconds // length), unit)} ago"
    return "just now"
