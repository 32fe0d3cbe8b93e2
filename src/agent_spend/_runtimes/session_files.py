"""Reads the accounting lines of a runtime's JSON Lines files, in bounded time and memory.

The files are private to their runtimes, so one that is missing or damaged simply gives nothing.
"""

import json
import os
from collections.abc import Iterator
from pathlib import Path

from agent_spend._wire import Json

MAX_LINE = 8 << 20
MAX_SCAN = 256 << 20
"""How much of a file one call reads."""
_CHUNK = 1 << 16


def parse(line: bytes | str) -> Json | None:
    try:
        value = json.loads(line)
    except (ValueError, RecursionError):
        return None
    return value if isinstance(value, dict) else None


def size(path: Path) -> int:
    try:
        return path.stat().st_size
    except (OSError, ValueError):
        return 0


class Tail:
    """Follows a file from an offset. A half-written last line is left for the next read."""

    def __init__(self, path: Path, offset: int = 0) -> None:
        self.path = path
        self.offset = offset
        self.complete = True
        """False once something was passed over that might have been an accounting line."""

    def read(self, *markers: bytes) -> Iterator[Json]:
        """The new lines that contain one of the markers."""
        end = size(self.path)
        if end <= self.offset:
            return
        if end - self.offset > MAX_SCAN:
            self.offset, self.complete = end - MAX_SCAN, False
        try:
            with self.path.open("rb") as file:
                file.seek(self.offset)
                overlong = False
                while self.offset < end and (line := file.readline(MAX_LINE)):
                    whole = line.endswith(b"\n")
                    if not whole and len(line) < MAX_LINE:
                        return
                    self.offset += len(line)
                    if any(marker in line for marker in markers):
                        if whole and not overlong and (message := parse(line)) is not None:
                            yield message
                        else:
                            self.complete = False
                    overlong = not whole
        except OSError:
            self.complete = False


def read_backwards(path: Path, *markers: bytes, end: int | None = None) -> Iterator[Json]:
    """The lines before offset `end` that contain one of the markers, the last one first."""
    try:
        with path.open("rb") as file:
            position = file.seek(0, os.SEEK_END) if end is None else end
            stop = max(0, position - MAX_SCAN)
            rest = b""
            while position > stop:
                step = min(position, max(_CHUNK, len(rest)))
                position = file.seek(position - step)
                block = file.read(step) + rest
                rest, _, lines = block.partition(b"\n") if position else (b"", b"", block)
                if len(rest) > MAX_LINE:
                    rest = b""
                if any(marker in lines for marker in markers):
                    for line in reversed(lines.split(b"\n")):
                        if any(marker in line for marker in markers) and (message := parse(line)):
                            yield message
    except (OSError, ValueError):
        return
