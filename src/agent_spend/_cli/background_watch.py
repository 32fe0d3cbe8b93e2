"""Runs `watch --once` in the background, for a hook or the status line.

Loading the engine and the prices takes several times as long as a hook may. So a hook only reads
the ledger, and a background process fills the ledger while the agent waits for its model.

A marker file shows that process's progress. The hook creates it with the suffix `.started`, and the
process renames it to `.reading` and then to `.done`. Its modification time stays that of its
creation. A `.done` file is empty unless the process failed.
"""

import os
import sys
import time
from contextlib import suppress
from hashlib import blake2b
from importlib import import_module
from pathlib import Path

from agent_spend._base.folders import modified_ns
from agent_spend._base.labels import SETTING as LABELS
from agent_spend._base.ledger_location import locate
from agent_spend._cli import settings_file

_MAX_WAIT_NS = 15 * 10**9
"""How long a hook waits for the background process. Agents give a hook 30 s or more."""
_KEEP_LABELS_NS = 30 * 86_400 * 10**9


def main(argv: list[str]) -> int:
    """Run as the background process. The argument is the marker file's name."""
    from filelock import FileLock

    watch = import_module("agent_spend._cli.watch")  # it imports this module
    marker = _folder() / argv[0]
    started, reading, done = map(marker.with_suffix, (".started", ".reading", ".done"))
    with FileLock(marker.with_name("lock")):  # only one process at a time can have an open turn
        at, status = modified_ns(started.replace(reading)), 1
        try:
            status = int(watch.main(["--once"], export_first=False))
        finally:
            reading.write_text("failed" if status else "", "utf-8")
            os.utime(reading, ns=(at, at))
            reading.replace(done)
    for old in marker.parent.glob("*.labels"):
        if time.time_ns() - modified_ns(old) > _KEEP_LABELS_NS:
            old.unlink(missing_ok=True)
    return status


class BackgroundWatch:
    """Starts and waits for the background process of one agent. Methods may raise `OSError`."""

    def __init__(self, agent_folder: Path) -> None:
        self._marker = _folder() / _hash(f"{locate().where} {agent_folder}")

    def start(self, session_id: str | None) -> None:
        """Start the process, unless an earlier one has yet to begin reading the files."""
        _folder().parent.mkdir(0o700, parents=True, exist_ok=True)
        _folder().mkdir(exist_ok=True)
        env = settings_file.given_environment()
        # These labels are for this session alone, whichever process records it.
        if (labels := env.pop(LABELS, None)) is not None and session_id:
            (new := _folder() / f"{os.getpid()}.new").write_bytes(os.fsencode(labels))
            new.replace(_labels_file(session_id))
        elif session_id:
            _labels_file(session_id).unlink(missing_ok=True)
        if 0 <= time.time_ns() - self._marker_ns("started") < _MAX_WAIT_NS:
            return
        from subprocess import DEVNULL, Popen

        self._marker.with_suffix(".started").touch()
        Popen(
            [sys.executable, "-P", "-m", "agent_spend", "background_watch", self._marker.name],
            stdin=DEVNULL,
            stdout=DEVNULL,
            stderr=DEVNULL,
            env=env,
            start_new_session=True,
            creationflags=0x08000000 if sys.platform == "win32" else 0,  # CREATE_NO_WINDOW
        )

    def last_started_ns(self) -> int:
        return max(map(self._marker_ns, ("started", "reading", "done")))

    def wait(self) -> bool:
        """Wait for the processes that have been started. Return whether they ended in time."""
        started = self.last_started_ns()
        while self._marker_ns("done") < started:
            if not 0 <= time.time_ns() - started < _MAX_WAIT_NS:
                return False
            time.sleep(0.01)
        return True

    def has_failed(self) -> bool:
        with suppress(FileNotFoundError):
            return self._marker.with_suffix(".done").stat().st_size > 0
        return False

    def _marker_ns(self, state: str) -> int:
        return modified_ns(self._marker.with_suffix(f".{state}"))


def labels_setting(session_id: str) -> str:
    """Return AGENT_SPEND_LABELS as a session's hooks had it, or else as this process has it."""
    with suppress(OSError):
        return os.fsdecode(_labels_file(session_id).read_bytes())
    return os.environ.get(LABELS, "")


def _labels_file(session_id: str) -> Path:
    return _folder() / f"{_hash(session_id)}.labels"


def _folder() -> Path:
    kind, where = locate()
    return Path(f"{where if kind == 'file' else locate('').where}-hooks")


def _hash(text: str) -> str:
    return blake2b(text.encode(errors="replace"), digest_size=12).hexdigest()
