"""Runs the watcher's loop: it reads what is new, and then waits for files to change."""

import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from agent_spend._base.guard import warn_once
from agent_spend._contract.files import SessionFiles
from agent_spend._ledger.store import StoreError
from agent_spend._sources.watch.folder import WatchedFolder
from agent_spend._sources.watch.others import GRACE_NS
from agent_spend._sources.watch.reader import ParserProcess
from agent_spend._sources.watch.writer import TurnWriter

_TICK_MS = 500
_SCAN_SECONDS = 60.0
"""How often all files are checked. A network file system reports no changes."""


class Watcher:
    """Follows several folders. All its methods but `follow` raise `StoreError`."""

    def __init__(
        self,
        sources: Sequence[tuple[str, SessionFiles]],
        reader: ParserProcess,
        writer: TurnWriter,
        since_ns: int,
        stop: threading.Event,
    ) -> None:
        self._reader, self._writer, self._stop = reader, writer, stop
        self.folders = [WatchedFolder(runtime, it, writer, since_ns) for runtime, it in sources]
        self._roots = [root for _, source in sources for root in source.roots]

    def catch_up(self, progress: Callable[[float], object] = bool) -> None:
        """Record what is new. `progress` is called with the share of the bytes that are read."""
        self._writer.new_pass()
        whole = sum(it.files.size(name) for it in self.folders for name in it.files.changed)
        done = 0
        for folder in self.folders:
            for size in folder.catch_up(self._reader):
                if self._stop.is_set():
                    return
                done += size
                progress(min(1, done / (whole or 1)))

    def finish(self) -> None:
        """Try once more the turns that were so new that a hook may have been about to take them."""
        if self._writer.others.is_early and not self._stop.wait(GRACE_NS / 1e9):
            self.catch_up()

    def follow(self) -> None:
        """Record new turns until stopped. While the ledger fails, the spend waits in the files."""
        for paths in self._changes():
            for folder in self.folders:
                folder.notice(paths)
            try:
                self.catch_up()
            except StoreError as error:
                warn_once("watch", "the ledger cannot be used (%s); waiting for it", str(error))

    def _changes(self) -> Iterator[set[str] | None]:
        """Yield, twice a second, the paths that may have changed. None stands for all."""
        while not self._stop.is_set():
            folders, scan_at = self._existing_roots(), 0.0
            others = {str(root) for root in self._roots if root not in folders}
            for paths in self._events(folders):
                if time.monotonic() >= scan_at:  # the first comes once nothing more can be missed
                    scan_at = time.monotonic() + _SCAN_SECONDS
                    yield None
                else:
                    yield paths | others
                if self._existing_roots() != folders:
                    break

    def _existing_roots(self) -> dict[Path, int]:
        """Return the roots that exist, with their inodes, which show if one is made again."""
        found = {}
        for root in self._roots:
            with suppress(OSError):
                if root.is_dir():
                    found[root] = root.stat().st_ino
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
            message = "changes to files are not reported (%s), so a new turn can show a minute late"
            warn_once("events", message, str(error))
            while not self._stop.wait(_TICK_MS / 1000):
                yield set()
