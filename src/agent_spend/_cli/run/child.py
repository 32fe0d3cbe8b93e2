"""Starts the command with the variables and files that `run` inherited, and exits as it did."""

import os
import signal
import stat
import subprocess
import sys
from collections.abc import Callable
from contextlib import suppress
from typing import NoReturn

from agent_spend._cli import settings_file
from agent_spend._contract.runtime import Launch, Plan

OUTPUT_LOST = 1
REFUSED = 77
CANNOT_RUN = 126
NOT_FOUND = 127

# Leaves the alternate screen, keeping the cursor's place if it was not in use. Then it turns off
# synchronized output, mouse and focus reports, bracketed paste and extended keys, shows the cursor,
# resets the colours, and frees the scrolling region.
_RESET_TERMINAL = (
    b"\x1b7\x1b[?1049l\x1b[?2026l\x1b[?1000l\x1b[?1002l\x1b[?1003l\x1b[?1006l\x1b[?1004l"
    b"\x1b[?2004l\x1b[<u\x1b[>4m\x1b[?25h\x1b[0m\x1b7\x1b[r\x1b8\r\n"
)


def print_message(message: str, status: int = 0) -> int:
    """Print a message on stderr, and return the status."""
    if sys.stderr is not None:  # else `print` would choose stdout
        with suppress(OSError):
            print(f"agent-spend: {message}", file=sys.stderr, flush=True)
    return status


def environment() -> dict[str, str]:
    """Return the variables, without the settings file's and the LC_CTYPE that Python may add."""
    env = settings_file.given_environment()
    if sys.flags.utf8_mode and env.get("LC_CTYPE") in ("C.UTF-8", "C.utf8", "UTF-8"):
        import psutil

        with suppress(psutil.Error, OSError):
            given = psutil.Process().environ()
            env["LC_CTYPE"] = given.get("LC_CTYPE", "")
            if "LC_CTYPE" not in given:
                del env["LC_CTYPE"]
    return env


def fill_closed_streams() -> list[int]:
    """Open the null device on any of descriptors 0 to 2 that is closed, and return those.

    Otherwise one of our own files would get that number. In the child they are closed again.
    """
    closed = []
    while (descriptor := os.open(os.devnull, os.O_RDWR)) <= 2:
        closed.append(descriptor)
    os.close(descriptor)
    return closed


def start(
    launch: Launch, plan: Plan | None, closed: list[int], before_exec: Callable[[], None] | None
) -> subprocess.Popen[bytes]:
    """Start the command, with pipes only for the streams that are read, or raise `OSError`."""
    reads_input = plan and plan.reads_input and 0 not in closed
    reads_output = plan and plan.reads_output and not plan.hint and 1 not in closed
    command = launch.args
    if sys.platform == "win32":
        from agent_spend._cli.run.windows import command_line

        command = command_line(command, launch.env)
    return subprocess.Popen(
        command,
        bufsize=0,
        stdin=subprocess.PIPE if reads_input else None,
        stdout=subprocess.PIPE if reads_output else None,
        # After `2>&1`, only one pipe for both keeps their bytes in order.
        stderr=subprocess.STDOUT if reads_output and is_output_merged() else None,
        preexec_fn=before_exec,
        close_fds=False,
        env=launch.env,
    )


def is_output_merged() -> bool:
    """Return whether stdout and stderr are one file or pipe. Windows gives a pipe no inode."""
    stdout = os.fstat(1)
    return bool(stdout.st_ino) and not stat.S_ISCHR(stdout.st_mode) and os.path.sameopenfile(1, 2)


def release(stream: int) -> None:
    """Close our copy of stdin or stdout, so that the other side sees when the child closes it."""
    null = os.open(os.devnull, os.O_RDWR)
    os.dup2(null, stream)
    os.close(null)


def release_inherited() -> None:
    """Close the inherited descriptors above 2. Our own are not inheritable, so they stay open."""
    with suppress(OSError):
        for descriptor in map(int, os.listdir("/dev/fd")):  # noqa: PTH208
            with suppress(OSError):
                if descriptor > 2 and os.get_inheritable(descriptor):
                    os.close(descriptor)


class SavedTerminal:
    """Remembers the terminal's settings, because a UI that is killed cannot restore them."""

    def __init__(self) -> None:
        self._descriptor = os.dup(1)
        if sys.platform != "win32":  # there, the shell restores the settings
            import termios

            self._settings = termios.tcgetattr(self._descriptor)

    def restore(self) -> None:
        if sys.platform != "win32":
            import termios

            with suppress(termios.error):  # the terminal has been closed
                termios.tcsetattr(self._descriptor, termios.TCSAFLUSH, self._settings)
        with suppress(OSError):
            os.write(self._descriptor, _RESET_TERMINAL)


def exit_as(code: int) -> NoReturn:
    """Exit, by a signal if the code is negative. It waits for no thread, since one may hang."""
    if code < 0:
        import resource

        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # our core would replace the child's
        with suppress(OSError):  # SIGKILL has no handler to reset
            signal.signal(-code, signal.SIG_DFL)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [-code])
        signal.raise_signal(-code)
        code = 128 - code  # process 1 cannot die of its own signal
    os._exit(code - 2**32 if code >= 2**31 else code)  # on Windows, codes have 32 bits and no sign
