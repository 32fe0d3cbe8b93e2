"""Restores the terminal after an agent's interactive UI has been stopped."""

import os
import sys
from contextlib import suppress

# Leaves the alternate screen, keeping the cursor's place if it was not in use. Then it turns off
# synchronized output, mouse and focus reports, bracketed paste and extended keys, shows the cursor,
# resets the colours, and frees the scrolling region.
_RESET = (
    b"\x1b7\x1b[?1049l\x1b[?2026l\x1b[?1000l\x1b[?1002l\x1b[?1003l\x1b[?1006l\x1b[?1004l"
    b"\x1b[?2004l\x1b[<u\x1b[>4m\x1b[?25h\x1b[0m\x1b7\x1b[r\x1b8\r\n"
)


class Terminal:
    """Remembers the terminal's settings, because a UI that is killed cannot restore them."""

    def __init__(self) -> None:
        self._descriptor = os.dup(1)
        if sys.platform != "win32":  # its shells do this
            import termios

            self._settings = termios.tcgetattr(self._descriptor)

    def restore(self) -> None:
        if sys.platform != "win32":
            import termios

            with suppress(termios.error):  # the terminal has been closed
                termios.tcsetattr(self._descriptor, termios.TCSAFLUSH, self._settings)
        with suppress(OSError):
            os.write(self._descriptor, _RESET)
