"""Stops a CLI's process and all its descendants for a budget.

The first signal is SIGINT, as for Ctrl-C, because every agent then saves its session and most
report their cost. Windows has no such signal for a single process, so there they end at once.
"""

import signal
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from typing import TYPE_CHECKING

from agent_spend._base.processes import is_alive
from agent_spend._model.budgets import BudgetExceeded

if TYPE_CHECKING:
    import psutil

if sys.platform == "win32":
    _SIGNALS = [signal.SIGTERM] * 3
else:
    _SIGNALS = [signal.SIGINT, signal.SIGTERM, signal.SIGKILL]
_SECONDS_FOR_EACH = 5.0
_POLL_SECONDS = 0.05


class Interrupter:
    """Serves as a `Scope.interrupt`. `pid` returns None when there is no process to signal."""

    def __init__(self, pid: Callable[[], int | None]) -> None:
        self.pid = pid
        self.survivors: list[psutil.Process] = []
        """The processes that are still running. They are remembered after their parents end."""
        self.refusal: BudgetExceeded | None = None
        """Set once a stop has begun."""
        self._done = threading.Event()

    def __call__(self, refusal: BudgetExceeded, attempt: int) -> bool:
        """Begin to stop the process, with the signal that `attempt` selects.

        The stronger signals follow even if the send ends: a UI may only cancel its turn, and a
        wrapper may die and leave its agent running.
        """
        if self.refusal is None and (pid := self.pid()) is not None:
            self.refusal = refusal
            threading.Thread(target=self._stop, args=[pid, attempt], daemon=True).start()
        return self.refusal is not None

    def finish(self) -> BudgetExceeded | None:
        """Wait for a stop that is under way, and return its reason. None if there was no stop."""
        if self.refusal is None:
            return None
        self._done.wait(_SECONDS_FOR_EACH * (len(_SIGNALS) + 1))
        if self.survivors:
            pids = ", ".join(str(process.pid) for process in self.survivors)
            self.refusal.args = (f"{self.refusal}, but process {pids} could not be stopped",)
        return self.refusal

    def _stop(self, pid: int, attempt: int) -> None:
        import psutil

        with suppress(psutil.Error):
            self.survivors = [psutil.Process(pid)]
        for signum in _SIGNALS[attempt:]:
            is_sent = False
            deadline = time.monotonic() + _SECONDS_FOR_EACH
            while self._refresh() and time.monotonic() < deadline:
                # A process that starts after a mild signal may be part of an orderly exit.
                if signum == _SIGNALS[-1] or not is_sent:
                    for process in self.survivors:
                        with suppress(psutil.Error):
                            process.send_signal(signum)
                    is_sent = True
                time.sleep(_POLL_SECONDS)
        self._done.set()

    def _refresh(self) -> bool:
        import psutil

        running: dict[psutil.Process, None] = {}
        for process in self.survivors:
            with suppress(psutil.Error):
                if process not in running and process.is_running():
                    running |= dict.fromkeys([process, *process.children(recursive=True)])
        self.survivors = [process for process in running if is_alive(process.pid)]
        return bool(self.survivors)
