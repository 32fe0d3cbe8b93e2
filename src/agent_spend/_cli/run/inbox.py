"""The bounded queue between the relays and the meter."""

import threading
import time
from collections import deque
from collections.abc import Iterator
from queue import SimpleQueue
from typing import Literal, NamedTuple

MAX_WAITING = 16 << 20
_ENTRY_BYTES = 200
_STALL_SECONDS = 10.0


class Piece(NamedTuple):
    stream: Literal["stdin", "stdout"]
    data: bytes | None
    """None where bytes were left out."""
    at_ns: int
    verdict: SimpleQueue[bool] | None = None
    """For a whole line of stdin that is held back: takes whether it may go on."""


class Inbox:
    """A meter that is behind slows the stream down. One that hangs or has died is passed by."""

    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._pieces: deque[Piece] = deque()
        self._size = 0
        self._closed = self._stalled = False

    def put(
        self,
        stream: Literal["stdin", "stdout"],
        data: bytes | None,
        verdict: SimpleQueue[bool] | None = None,
    ) -> bool:
        """False if the meter will not see it."""
        piece = Piece(stream, data, time.time_ns(), verdict)
        with self._changed:
            if self._closed or self._stalled:
                return False
            if not self._changed.wait_for(self._has_room, _STALL_SECONDS):
                self._stalled = True
                piece = Piece("stdout", None, piece.at_ns)
            self._pieces.append(piece)
            self._size += _weight(piece)
            self._changed.notify_all()
            return not (self._closed or self._stalled)

    def close(self) -> None:
        with self._changed:
            self._closed = True
            self._changed.notify_all()

    def __iter__(self) -> Iterator[Piece]:
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._pieces or self._closed)
                if not self._pieces:
                    return
                piece = self._pieces.popleft()
                self._size -= _weight(piece)
                self._stalled = False
                self._changed.notify_all()
            yield piece

    def _has_room(self) -> bool:
        return self._size < MAX_WAITING or self._closed


def _weight(piece: Piece) -> int:
    return len(piece.data or b"") + _ENTRY_BYTES
