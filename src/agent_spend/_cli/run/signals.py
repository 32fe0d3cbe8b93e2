"""Passes signals on to the child, once each, and follows it when it stops."""

import os
import signal
from contextlib import suppress

from agent_spend._cli.run.child import PASSED_ON
from agent_spend._cli.run.witness import Witness

_STOPS = {signal.SIGTSTP, signal.SIGTTIN, signal.SIGTTOU}
_ENDINGS = {signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGQUIT}


class Signals:
    def __init__(self, child: int) -> None:
        self._child = child
        self._witness = Witness(child)
        self._asked_to_stop = self._passed_a_stop = self._asked_to_end = False

    @property
    def asked_to_end(self) -> bool:
        return self._asked_to_end or bool(_ENDINGS & signal.sigpending())

    def until_exit(self) -> int:
        """The child's exit code; a signal is negative."""
        while True:
            pid, status = os.waitpid(self._child, os.WNOHANG | os.WUNTRACED)
            if pid and os.WIFSTOPPED(status):
                self._follow_stop(os.WSTOPSIG(status))
            elif pid:
                self._witness.dismiss()
                return os.waitstatus_to_exitcode(status)
            elif (signum := signal.sigwait(PASSED_ON)) != signal.SIGCHLD:
                with suppress(OSError):  # it has just gone, or now runs as another user
                    self._pass_on(signum)

    def _pass_on(self, signum: int) -> None:
        self._asked_to_end |= signum in _ENDINGS
        arrived = self._witness.saw(signum) and os.getpgid(self._child) == os.getpgrp()
        if arrived and signum in signal.sigpending():
            self._witness.saw(signal.sigwait([signum]))  # a repeat, which the witness saw as one
        if signum in _STOPS:
            self._asked_to_stop = True
            self._passed_a_stop |= not arrived
        elif signum == signal.SIGCONT:
            arrived &= not self._passed_a_stop  # our stop may have come after the group's SIGCONT
            self._asked_to_stop = self._passed_a_stop = False
        if not arrived:
            os.kill(self._child, signum)

    def _follow_stop(self, signum: int) -> None:
        """Stop too, so that a shell sees its job stop.

        Not if someone stopped the child alone: they would never wake us.
        """
        for stop in _STOPS & signal.sigpending():
            self._witness.saw(signal.sigwait([stop]))
            self._asked_to_stop = True
        if (self._asked_to_stop or _in_foreground()) and signal.SIGCONT not in signal.sigpending():
            mask = signal.pthread_sigmask(signal.SIG_UNBLOCK, [signum])
            signal.raise_signal(signum)
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)


def _in_foreground() -> bool:
    """A full-screen program reads Ctrl-Z as a key, and stops itself."""
    with suppress(OSError), open("/dev/tty", "rb", buffering=0) as terminal:  # noqa: PTH123
        return os.tcgetpgrp(terminal.fileno()) == os.getpgrp()
    return False
