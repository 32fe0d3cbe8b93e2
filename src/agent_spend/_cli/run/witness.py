"""A second, idle process in our process group, which the child shares.

A signal to the group (Ctrl-C, `killpg`) has reached the child already; one to our pid alone has
not. Nothing in a signal tells the two apart, but only the first also reaches the witness.
It also passes on the one signal that we cannot: if we are killed, it kills the child.
"""

import os
import select
import signal
import sys
from contextlib import suppress

_ANSWER_SECONDS = 2.0

# It inherits our blocked signals, so they stay pending until it is asked.
_PROGRAM = """
import _signal, posix, sys
while asked := posix.read(0, 1):
    seen = asked[0] in _signal.sigpending() and _signal.sigwait(asked)
    posix.write(1, b"y" if seen else b"n")
posix.kill(int(sys.argv[1]), 9)
"""


class Witness:
    def __init__(self, child: int) -> None:
        self._pid: int | None = None
        its_input, self._questions = os.pipe()
        self._answers, its_output = os.pipe()
        # Not a fork, and not by the environment's path: `pkill -f agent-spend` must miss it.
        python = os.path.realpath(sys.executable)
        with suppress(OSError):
            self._pid = os.posix_spawn(
                python,
                [python, "-ISc", _PROGRAM, str(child)],
                os.environ,
                file_actions=[
                    (os.POSIX_SPAWN_DUP2, its_input, 0),
                    (os.POSIX_SPAWN_DUP2, its_output, 1),
                    (os.POSIX_SPAWN_OPEN, 2, os.devnull, os.O_WRONLY, 0),
                ],
            )
        os.close(its_input)
        os.close(its_output)

    def saw(self, signum: int) -> bool:
        """Whether the whole group got this signal. In doubt it did not: twice beats never."""
        if self._pid is not None:
            with suppress(OSError):
                os.write(self._questions, bytes([signum]))
                if select.select([self._answers], [], [], _ANSWER_SECONDS)[0]:
                    return os.read(self._answers, 1) == b"y"
            self.dismiss()
        return False

    def dismiss(self) -> None:
        if self._pid is not None:
            os.kill(self._pid, signal.SIGKILL)
            os.waitpid(self._pid, 0)
            self._pid = None
