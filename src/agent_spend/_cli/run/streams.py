"""Copies the child's stdout and stdin, and queues a copy of each for the meter."""

import errno
import os
import select
import stat
import sys
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from itertools import repeat
from queue import Empty, SimpleQueue
from typing import IO, Literal, NamedTuple

from agent_spend._cli.run.child import print_message, release
from agent_spend._sources.registry import MAX_LINE

_STDIN_READ_BYTES = 1 << 16
_STDOUT_READ_BYTES = 1 << 20
_MAX_QUEUED = 16 << 20
_ENTRY_BYTES = 200
_STALL_SECONDS = 10.0
_LINGER_SECONDS = 0.1  # for a wrapper's `tee`, which ends just after the wrapper does
_IDLE_SECONDS = 1.0
_BUDGET_CHECK_SECONDS = 30.0


class Chunk(NamedTuple):
    stream: Literal["stdin", "stdout"]
    data: bytes | None
    """None where bytes were left out."""
    at_ns: int
    may_pass: SimpleQueue[bool] | None = None
    """Set for a line of stdin that is held back. The meter answers whether the child may get it."""


class MeterQueue:
    """Queues chunks for the meter. A slow meter slows the stream, but one that hangs is skipped."""

    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._chunks: deque[Chunk] = deque()
        self._size = 0
        self._closed = self._stalled = False

    def put(self, chunk: Chunk) -> bool:
        """Queue a chunk. Return False if the meter will not see it."""
        with self._changed:
            if self._closed or self._stalled:
                return False
            if not self._changed.wait_for(self._has_room, _STALL_SECONDS):
                self._stalled = True
                chunk = Chunk("stdout", None, chunk.at_ns)
            self._chunks.append(chunk)
            self._size += len(chunk.data or b"") + _ENTRY_BYTES
            self._changed.notify_all()
            return not (self._closed or self._stalled)

    def close(self) -> None:
        with self._changed:
            self._closed = True
            self._changed.notify_all()

    def __iter__(self) -> Iterator[Chunk]:
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._chunks or self._closed)
                if not self._chunks:
                    return
                chunk = self._chunks.popleft()
                self._size -= len(chunk.data or b"") + _ENTRY_BYTES
                self._stalled = False
                self._changed.notify_all()
            yield chunk

    def _has_room(self) -> bool:
        return self._size < _MAX_QUEUED or self._closed


class OutputCopier(threading.Thread):
    """Copies the command's output to stdout."""

    def __init__(self, pipe: IO[bytes], queue: MeterQueue) -> None:
        super().__init__(name="stdout", daemon=True)
        self._pipe, self._queue = pipe, queue
        # Unlike `os.write`, this shows UTF-8 correctly on a Windows console.
        self._stdout = open(1, "wb", buffering=0, closefd=False)  # noqa: SIM115
        self._exited, self._report_exit = os.pipe()
        self._reading_since: float | None = None
        self.failed = False
        """The output could not be written, and not because its reader closed the pipe."""

    def finish(self, give_up: Callable[[], bool]) -> None:
        """Wait for the rest of the output once the child has exited."""
        os.close(self._report_exit)
        self.join(_IDLE_SECONDS)
        while self.is_alive() and not give_up():
            # Only on Windows does a read block: something that the child started holds the pipe.
            if (since := self._reading_since) and time.monotonic() - since > _IDLE_SECONDS:
                return
            self.join(0.05)

    def run(self) -> None:
        try:
            for _ in repeat(None) if sys.platform == "win32" else self._until_readable():
                if not self._copy():
                    break
        except OSError as error:
            # Windows gives EINVAL for a pipe that its reader has closed.
            if not isinstance(error, ConnectionError) and error.errno != errno.EINVAL:
                self.failed = True
                print_message(f"cannot write the agent's output: {error.strerror}")
                if sys.platform != "win32" and _ready(self._pipe, select.POLLIN, 0):
                    self._read()  # what it has printed was still paid for
        finally:
            self._pipe.close()  # the child's next write fails, as it would have without us
            release(1)

    def _until_readable(self) -> Iterator[None]:
        """Yield whenever the pipe can be read, until the child or our own reader has gone."""
        events = select.poll()
        events.register(self._pipe, select.POLLIN)
        events.register(self._exited, select.POLLIN)
        mode = os.fstat(1).st_mode
        if stat.S_ISFIFO(mode) or stat.S_ISSOCK(mode):
            events.register(1, 0)  # reports only that the reader has gone
        while self._exited not in (ready := dict(events.poll())):
            if self._pipe.fileno() not in ready:
                return
            yield
        deadline = time.monotonic() + _LINGER_SECONDS
        while _ready(self._pipe, select.POLLIN, max(0, deadline - time.monotonic())):
            yield
            if time.monotonic() > deadline:
                break
        if _ready(self._pipe, select.POLLIN, 0) != select.POLLHUP:
            # Something that the child started holds the pipe. `cat` passes on its later output.
            actions = [(os.POSIX_SPAWN_DUP2, self._pipe.fileno(), 0), (os.POSIX_SPAWN_CLOSE, 2)]
            with suppress(OSError):
                os.posix_spawn("/bin/cat", ["cat"], {}, file_actions=actions, setsigmask=[])

    def _read(self) -> bytes:
        self._reading_since = time.monotonic() if sys.platform == "win32" else None
        chunk = self._pipe.read(_STDOUT_READ_BYTES)
        self._reading_since = None
        self._queue.put(Chunk("stdout", chunk, time.time_ns()))
        return chunk

    def _copy(self) -> bool:
        chunk = self._read()  # it is queued first, so that no answer to it can overtake it
        _write(self._stdout, chunk)
        return bool(chunk)


class InputCopier(threading.Thread):
    """Copies stdin to the command.

    With `checks_lines`, each line waits for the meter, and a refused line ends the input.
    """

    def __init__(self, pipe: IO[bytes], queue: MeterQueue, *, checks_lines: bool) -> None:
        super().__init__(name="stdin", daemon=True)
        self._pipe, self._queue, self._checks_lines = pipe, queue, checks_lines

    def run(self) -> None:
        passing = self._checked if self._checks_lines else self._unchecked
        with suppress(OSError):
            for data in passing(iter(self._read, b"")):
                _write(self._pipe, data)
        self._pipe.close()
        release(0)

    def _read(self) -> bytes:
        while True:
            try:
                return os.read(0, _STDIN_READ_BYTES)
            except BlockingIOError:
                _ready(0, select.POLLIN)

    def _unchecked(self, chunks: Iterable[bytes]) -> Iterator[bytes]:
        for chunk in chunks:
            self._queue.put(Chunk("stdin", chunk, time.time_ns()))
            yield chunk
        # The child takes a last line even if it has no line break.
        self._queue.put(Chunk("stdin", b"\n", time.time_ns()))

    def _checked(self, chunks: Iterable[bytes]) -> Iterator[bytes]:
        held = bytearray()
        too_long = False
        for part in (part for chunk in chunks for part in chunk.splitlines(keepends=True)):
            held += part
            ended = part.endswith(b"\n")
            if ended or too_long or len(held) > MAX_LINE:
                if not too_long and not self._may_pass(bytes(held)):
                    return
                yield bytes(held)
                held.clear()
                too_long = not ended
        if held and self._may_pass(bytes(held)):
            yield bytes(held)

    def _may_pass(self, line: bytes) -> bool:
        may_pass: SimpleQueue[bool] = SimpleQueue()
        with suppress(Empty):
            if self._queue.put(Chunk("stdin", line, time.time_ns(), may_pass)):
                return may_pass.get(timeout=_BUDGET_CHECK_SECONDS)
        return True


def _write(file: IO[bytes], data: bytes) -> None:
    left = memoryview(data)
    while left:
        if written := file.write(left):
            left = left[written:]
        else:  # the caller's descriptor is non-blocking, and not ours to change
            _ready(file, select.POLLOUT)


def _ready(file: IO[bytes] | int, event: int, seconds: float | None = None) -> int:
    events = select.poll()
    events.register(file, event)
    return sum(found for _, found in events.poll(None if seconds is None else seconds * 1000))
