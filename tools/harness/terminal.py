"""Types into a program on a pseudo-terminal, as a person would.

with Terminal(box, ["claude"]) as screen:
    screen.wait_for("shortcuts")
    screen.enter("script: say")
"""

from __future__ import annotations

import fcntl
import os
import pty
import re
import sys
import termios
import threading
import time
from contextlib import suppress
from typing import Self

from harness.sandbox import Argv, Sandbox

ESC, CTRL_C = "\x1b", "\x03"

_LOGIN = "import os, sys; os.login_tty(0); os.execvp(sys.argv[1], sys.argv[1:])"
_CODES = re.compile(rb"\x1b(\[[0-?]*[ -/]*[@-~]|[\]P_].*?(\x07|\x1b\\)|[ -/]*[0-~])|\s", re.DOTALL)
_ANSWERS = {b"\x1b[6n": b"\x1b[1;1R", b"\x1b[c": b"\x1b[?62;22c"}  # a UI waits for these
_PASTE_SECONDS = 0.5  # keys that come faster are taken for pasted text, where Enter sends nothing


class Terminal:
    def __init__(self, box: Sandbox, argv: Argv, **env: str) -> None:
        self._ours, theirs = pty.openpty()
        termios.tcsetwinsize(theirs, (40, 140))
        self._device, self._shown = os.ttyname(theirs), b""
        self._grown = threading.Condition()
        login = [sys.executable, "-c", _LOGIN, *argv]
        self.process = box.popen(login, stdin=theirs, **{"TERM": "xterm-256color"} | env)
        os.close(theirs)
        threading.Thread(target=self._read, daemon=True).start()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc: object) -> None:
        self.process.kill()

    @property
    def text(self) -> str:
        """What was drawn since the last key, without white space: a UI moves its cursor instead."""
        return _CODES.sub(b"", self._shown).decode(errors="replace")

    def wait_for(self, *texts: str, timeout: float = 120) -> None:
        """Until one of them is drawn."""
        wanted = ["".join(text.split()) for text in texts]
        with self._grown:
            found = self._grown.wait_for(lambda: any(it in self.text for it in wanted), timeout)
        assert found, f"none of {texts} in {self.text[-3000:]!r}"

    def press(self, keys: str) -> None:
        with self._grown:
            self._shown = b""
        os.write(self._ours, keys.encode())

    def enter(self, line: str) -> None:
        self.press(line)
        with self._grown:
            self._grown.wait_for(lambda: self.text, 120)
        # A spinner draws too, so that does not show that a busy UI has read the line.
        deadline = time.monotonic() + 120
        while self._has_unread_keys() and time.monotonic() < deadline:
            time.sleep(0.02)
        time.sleep(_PASTE_SECONDS)
        self.press("\r")

    def _has_unread_keys(self) -> bool:
        theirs = os.open(self._device, os.O_RDONLY | os.O_NOCTTY)
        try:
            return any(fcntl.ioctl(theirs, termios.FIONREAD, bytes(4)))
        finally:
            os.close(theirs)

    def _read(self) -> None:
        with suppress(OSError):  # the program has gone
            while chunk := os.read(self._ours, 1 << 16):
                for question, answer in _ANSWERS.items():
                    os.write(self._ours, answer * chunk.count(question))
                with self._grown:
                    self._shown += chunk
                    self._grown.notify_all()
