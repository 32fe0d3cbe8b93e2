"""Reads another program's JSON Lines files and SQLite databases, in bounded memory.

The files are private to their runtimes, so a line that is damaged simply gives nothing.
"""

import errno
import io
import json
import sqlite3
import time
from collections.abc import Callable, Iterator
from contextlib import closing
from functools import cache
from pathlib import Path
from typing import Any, TypeVar

import msgspec

from agent_spend._base.values import Json

T = TypeVar("T")

MAX_LINE = 32 << 20
"""The longest line of a file that is read, in bytes.

A prompt's line includes its attachments, and Anthropic accepts a request of up to 32 MB.
"""
_CHUNK = 1 << 16

_decoder: Callable[[Any], Any] = cache(msgspec.json.Decoder)
_ATTEMPTS = 4
_PAUSE_SECONDS = 0.05


def decode(line: bytes | str, shape: type[T]) -> T | None:
    """Decode a line as a msgspec type, or return None if it does not fit.

    The fields that the type does not name are skipped, which is much quicker than parsing them.
    """
    found: T
    try:
        try:
            found = _decoder(shape).decode(line)
        except msgspec.ValidationError:
            return None
        except ValueError:
            # JavaScript writes half of an emoji when it cuts a text. Only `json` accepts that.
            found = msgspec.convert(json.loads(line), shape)
    except (ValueError, RecursionError):
        return None
    return found


def convert(value: object, shape: type[T]) -> T | None:
    """Check parsed JSON against a msgspec type, and return None if it does not fit."""
    try:
        return msgspec.convert(value, shape)
    except (ValueError, RecursionError):
        return None


def parse(line: bytes | str) -> Json | None:
    """Decode a line as a JSON object, or return None."""
    return decode(line, dict)


def size(path: Path) -> int:
    """Return a file's size, or zero if it is out of reach."""
    try:
        return path.stat().st_size
    except (OSError, ValueError):
        return 0


class Tail:
    """Follows a file from an offset. A half-written last line is left for the next read."""

    def __init__(self, path: Path, offset: int = 0, *, strict: bool = False) -> None:
        """Start at `offset`. An unreadable file gives no lines, or with `strict` an `OSError`."""
        self.path, self.offset, self._strict = path, offset, strict

    def read(self, *markers: bytes) -> Iterator[Json]:
        """Yield the new lines that contain one of the markers, as JSON objects."""
        return self.read_as(dict, *markers)

    def read_as(self, shape: type[T], *markers: bytes) -> Iterator[T]:
        """Yield the new lines that contain one of the markers, as a msgspec type."""
        for line in self.lines(*markers):
            if (message := decode(line, shape)) is not None:
                yield message

    def lines(self, *markers: bytes) -> Iterator[bytes]:
        """Yield the new lines that contain one of the markers, or all if there are no markers."""
        end = size(self.path)
        if 0 < end < self.offset:  # it was rewritten, so nothing shows which part is new
            self.offset = end
        if end <= self.offset:
            return
        try:
            with self.path.open("rb") as file:
                file.seek(self.offset)
                while self.offset < end and (block := file.read(_CHUNK) + file.readline(MAX_LINE)):
                    if block.endswith(b"\n") and not _has(block, markers):
                        self.offset += len(block)
                        continue
                    for line in io.BytesIO(block):
                        if not line.endswith(b"\n") and len(line) < MAX_LINE:
                            return
                        self.offset += len(line)
                        if _has(line, markers):
                            yield line
        except OSError:
            if self._strict:
                raise


def offset_before(path: Path, at_ns: int, marker: bytes, time_of: Callable[[Json], int]) -> int:
    """Find the start of a line from which to read all that was written after a time.

    The search goes back from the end in growing steps. `time_of` gives the time of a line that
    has the marker, or zero.
    """
    end, back = size(path), 1 << 16
    while at_ns and back < end:
        tail = Tail(path, end - back, strict=True)
        line = next(filter(time_of, tail.read(marker)), None)
        if line is not None and time_of(line) < at_ns:
            return tail.offset
        back *= 4
    return 0


def read_backwards(path: Path, *markers: bytes, end: int | None = None) -> Iterator[Json]:
    """Yield the lines before offset `end` that contain one of the markers, the last one first."""
    position = size(path) if end is None else min(end, size(path))
    if not position:  # also a pipe, which would never open
        return
    try:
        with path.open("rb") as file:
            rest = b""
            while position:
                step = min(position, max(_CHUNK, len(rest)))
                position = file.seek(position - step)
                block = file.read(step) + rest
                rest, _, lines = block.partition(b"\n") if position else (b"", b"", block)
                if len(rest) > MAX_LINE:
                    rest = b""
                if _has(lines, markers):
                    for line in reversed(lines.split(b"\n")):
                        if _has(line, markers) and (message := parse(line)):
                            yield message
    except (OSError, ValueError):
        return


def _has(data: bytes, markers: tuple[bytes, ...]) -> bool:
    return not markers or any(map(data.__contains__, markers))


def read_sqlite(path: Path, use: Callable[[sqlite3.Connection], T], seconds: float) -> T:
    """Call `use` on one state of the database, and again if its owner starts or exits meanwhile.

    This raises `OSError`, also after `seconds`. It writes nothing beside the database, as a plain
    read-only connection would: one with no log is read as a plain file, and one with a log is read
    with a read-only index. That takes only SQLite's shared lock, for which no writer waits.
    """
    deadline, problem = time.monotonic() + seconds, "it keeps changing"
    for attempt in range(_ATTEMPTS):
        time.sleep(attempt * _PAUSE_SECONDS)
        before, at_rest = _version(path), not size(path.with_name(f"{path.name}-wal"))
        uri = f"{path.absolute().as_uri()}?mode=ro&{'immutable' if at_rest else 'readonly_shm'}=1"
        try:
            with closing(sqlite3.connect(uri, timeout=seconds, uri=True)) as database:
                database.text_factory = lambda raw: raw.decode(errors="replace")
                database.set_progress_handler(lambda: time.monotonic() > deadline, 1000)
                database.execute("BEGIN")
                found = use(database)
            if not at_rest or _version(path) == before:
                return found
        except sqlite3.Error as error:
            problem = str(error)
        if time.monotonic() > deadline:
            break
    raise OSError(errno.EIO, problem, str(path))


def _version(path: Path) -> tuple[int, int, int]:
    status = path.stat()
    return status.st_ino, status.st_size, status.st_mtime_ns
