"""The watcher's loop: catch up, and then follow what the system says has changed."""

import threading
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from agent_spend._base.guard import warn_once
from agent_spend._contract.files import SessionFiles
from agent_spend._engine.others import GRACE_NS
from agent_spend._ledger.store import StoreError
from agent_spend._sources.watch.clerk import Clerk
from agent_spend._sources.watch.watched import Watched

_TICK_MS = 500
_SCAN_SECONDS = 60.0
"""A network file system tells of no change, and a busy system can drop one."""


class Watcher:
    def __init__(
        self,
        folders: Sequence[tuple[str, SessionFiles]],
        clerk: Clerk,
        since_ns: int,
        stop: threading.Event,
    ) -> None:
        """Raises `StoreError`."""
        self._clerk, self._stop = clerk, stop
        self.watched = [Watched(runtime, folder, clerk, since_ns) for runtime, folder in folders]
        self._roots = [root for _, folder in folders for root in folder.roots]

    def catch_up(self, progress: Callable[[float], object] = bool) -> None:
        """`progress` is told the share of the bytes that have been read. Raises `StoreError`."""
        self._clerk.new_pass()
        whole = sum(it.files.size(name) for it in self.watched for name in it.files.changed)
        done = 0
        for watched in self.watched:
            for size in watched.catch_up():
                if self._stop.is_set():
                    return
                done += size
                progress(min(1, done / (whole or 1)))

    def finish(self) -> None:
        """Come back once to the turns that were too young. Raises `StoreError`."""
        if self._clerk.others.is_early and not self._stop.wait(GRACE_NS / 1e9):
            self.catch_up()

    def follow(self) -> None:
        """Until it is stopped. While the ledger has a fault, the spend waits in the files."""
        for paths in self._changes():
            for watched in self.watched:
                watched.notice(paths)
            try:
                self.catch_up()
            except StoreError as error:
                warn_once("watch", "the ledger cannot be used (%s); waiting for it", str(error))

    def _changes(self) -> Iterator[set[str] | None]:
        """Twice a second, the paths that may have changed. None stands for all."""
        while not self._stop.is_set():
            folders, scan_at = self._folders(), 0.0
            others = {str(root) for root in self._roots if root not in folders}
            for paths in self._events(folders):
                if time.monotonic() >= scan_at:  # the first comes once nothing more can be missed
                    scan_at = time.monotonic() + _SCAN_SECONDS
                    yield None
                else:
                    yield paths | others
                if self._folders() != folders:
                    break

    def _folders(self) -> dict[Path, int]:
        """The roots that are folders now. One that is made anew has another inode, as a rule."""
        found = {}
        for root in self._roots:
            try:
                if root.is_dir():
                    found[root] = root.stat().st_ino
            except OSError:
                continue
        return found

    def _events(self, folders: dict[Path, int]) -> Iterator[set[str]]:
        import watchfiles

        try:
            for changes in watchfiles.watch(
                *folders,
                watch_filter=None,
                debounce=_TICK_MS,
                step=_TICK_MS // 5,
                stop_event=self._stop,
                rust_timeout=_TICK_MS,
                yield_on_timeout=True,
                ignore_permission_denied=True,
            ):
                yield {path for _, path in changes}
        except (OSError, RuntimeError) as error:
            message = "cannot be told of changes (%s), so a new turn can show a minute late"
            warn_once("events", message, str(error))
            while not self._stop.wait(_TICK_MS / 1000):
                yield set()
