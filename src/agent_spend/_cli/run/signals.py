"""Passes each signal on to the child once, and suspends `run` when the child is suspended.

On Windows the console gives Ctrl-C and Ctrl-Break to the child itself, so `run` only ignores them.
"""

import os
import select
import signal
import subprocess
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress


def _named(names: str) -> set[int]:
    return {getattr(signal, name) for name in names.split() if hasattr(signal, name)}


_FORWARDED = signal.valid_signals() - _named(
    "SIGKILL SIGSTOP SIGSEGV SIGBUS SIGFPE SIGILL SIGTRAP SIGSYS SIGPIPE SIGXFSZ"
)
_SUSPENDING = _named("SIGTSTP SIGTTIN SIGTTOU")
_ENDING = _named("SIGTERM SIGINT SIGHUP SIGQUIT SIGBREAK")
_ANSWER_SECONDS = 2.0

# It inherits our blocked signals, so they stay pending until it is asked about them.
_DETECTOR_PROGRAM = """
import _signal, os, sys
while asked := os.read(0, 1):
    seen = asked[0] in _signal.sigpending() and _signal.sigwait(asked)
    os.write(1, b"y" if seen else b"n")
os.kill(int(sys.argv[1]), 9)
"""


@contextmanager
def blocked() -> Iterator[Callable[[], None] | None]:
    """Block signals in this thread and all later ones. Yield the function that undoes it."""
    if sys.platform == "win32":
        yield None
        return
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, _FORWARDED)
    on_child = signal.signal(signal.SIGCHLD, lambda *_: None)  # if ignored, no status is kept

    def restore() -> None:
        signal.signal(signal.SIGCHLD, on_child)
        if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
            signal.signal(signal.SIGINT, signal.SIG_DFL)
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)

    try:
        yield restore
    finally:
        restore()


class SignalForwarder:
    """Waits for the child, and passes it the signals that reached only this process."""

    def __init__(self, child: subprocess.Popen[bytes]) -> None:
        self._child = child
        self._asked_to_suspend = self._passed_a_suspend = self._asked_to_end = False
        if sys.platform == "win32":
            for signum in _ENDING:
                signal.signal(signum, lambda *_: setattr(self, "_asked_to_end", True))
        self._detector = _GroupSignalDetector(child.pid)

    @property
    def asked_to_end(self) -> bool:
        is_pending = sys.platform != "win32" and bool(_ENDING & signal.sigpending())
        return self._asked_to_end or is_pending

    def until_exit(self) -> int:
        """Return the child's exit code, which is negative if a signal ended it."""
        code = self._child.wait() if sys.platform == "win32" else self._forward_until_exit()
        self._detector.close()
        return code

    def _forward_until_exit(self) -> int:
        while True:
            pid, status = os.waitpid(self._child.pid, os.WNOHANG | os.WUNTRACED)
            if pid and os.WIFSTOPPED(status):
                self._suspend(os.WSTOPSIG(status))
            elif pid:
                self._child.returncode = os.waitstatus_to_exitcode(status)
                return self._child.returncode
            elif (signum := signal.sigwait(_FORWARDED)) != signal.SIGCHLD:
                with suppress(OSError):  # it has just gone, or now runs as another user
                    self._forward_signal(signum)

    def _forward_signal(self, signum: int) -> None:
        self._asked_to_end |= signum in _ENDING
        sent_to_group = self._detector.received(signum)
        child_has_it = sent_to_group and os.getpgid(self._child.pid) == os.getpgrp()
        if child_has_it and signum in signal.sigpending():
            self._detector.received(signal.sigwait([signum]))  # the detector merged this repeat
        if signum in _SUSPENDING:
            self._asked_to_suspend = True
            self._passed_a_suspend |= not child_has_it
        elif signum == signal.SIGCONT:
            # The suspend that we passed on may have come after the group's SIGCONT.
            child_has_it &= not self._passed_a_suspend
            self._asked_to_suspend = self._passed_a_suspend = False
        if not child_has_it:
            os.kill(self._child.pid, signum)

    def _suspend(self, signum: int) -> None:
        """Suspend `run` too, so that a shell sees its job stop.

        It does not if someone suspended the child alone, because they would never wake `run`.
        """
        for pending in _SUSPENDING & signal.sigpending():
            self._detector.received(signal.sigwait([pending]))
            self._asked_to_suspend = True
        is_wanted = self._asked_to_suspend or _in_foreground()
        if is_wanted and signal.SIGCONT not in signal.sigpending():
            mask = signal.pthread_sigmask(signal.SIG_UNBLOCK, [signum])
            signal.raise_signal(signum)
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)


def _in_foreground() -> bool:
    """Return whether this process is in the terminal's foreground.

    A full-screen program reads Ctrl-Z as a key, and suspends only itself.
    """
    with suppress(OSError), open("/dev/tty", "rb", buffering=0) as terminal:  # noqa: PTH123
        return os.tcgetpgrp(terminal.fileno()) == os.getpgrp()
    return False


class _GroupSignalDetector:
    """Runs an idle process in our process group, which shows where a signal was sent.

    A signal to the group, such as Ctrl-C, has reached the child already, and one to our pid alone
    has not. Only the first kind also reaches this process. It also kills the child if `run` is
    killed.
    """

    def __init__(self, child: int) -> None:
        self._process: subprocess.Popen[bytes] | None = None
        with suppress(OSError):
            self._process = subprocess.Popen(
                # The real path, so that `pkill -f agent-spend` misses it.
                [os.path.realpath(sys.executable), "-ISc", _DETECTOR_PROGRAM, str(child)],
                bufsize=0,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.DEVNULL,
                creationflags=getattr(subprocess, "CREATE_NO_WINDOW", 0),  # Ctrl-C misses it
            )

    def received(self, signum: int) -> bool:
        """Return whether the whole group got this signal. If unsure, return False to lose none."""
        if self._process and self._process.stdin and self._process.stdout:
            with suppress(OSError):
                self._process.stdin.write(bytes([signum]))
                if select.select([self._process.stdout], [], [], _ANSWER_SECONDS)[0]:
                    return self._process.stdout.read(1) == b"y"
            self.close()
        return False

    def close(self) -> None:
        if self._process is not None:
            self._process.kill()
            self._process.wait()
            self._process = None
