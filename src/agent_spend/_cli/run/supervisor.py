"""Follows the child from its start until its spend is exported."""

import os
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable

from agent_spend._base.notices import Notice
from agent_spend._cli.run import child
from agent_spend._cli.run.arguments import Options
from agent_spend._cli.run.signals import SignalForwarder
from agent_spend._cli.run.streams import InputCopier, MeterQueue, OutputCopier
from agent_spend._contract.runtime import Launch, Plan
from agent_spend._model.settings import BUDGETS_SETTING
from agent_spend._sources.interrupter import Interrupter
from agent_spend._sources.registry import is_own_program

_METER_SECONDS = 30.0
_BROKEN_PIPE = () if sys.platform == "win32" else (-signal.SIGPIPE, 128 + signal.SIGPIPE)


class Supervisor:
    """Holds a running command's state, which the main thread and the meter's thread share."""

    def __init__(
        self,
        options: Options,
        launch: Launch,
        plan: Plan | None,
        process: subprocess.Popen[bytes],
        notice: Notice | None,
    ) -> None:
        self.options, self.launch, self.plan, self.notice = options, launch, plan, notice
        self._process, self.queue = process, MeterQueue()
        self.interrupter = Interrupter(lambda: process.pid if process.returncode is None else None)
        self.holds_warnings = os.isatty(1) if process.stdout is None else child.is_output_merged()
        """Warnings wait for the child's end, since they would be mixed into its output."""
        self.exit_code = 0
        self.ended_ns = 0
        self.exited_at = 0.0
        """These three are set before the queue closes. The last is on the monotonic clock."""
        self.refusal: str | None = None
        """Why a budget stopped the child, or kept a prompt from it."""

    def supervise(
        self, terminal: child.SavedTerminal | None, meter: Callable[["Supervisor"], None]
    ) -> int:
        """Wait for the child and the meter, and return the exit code. A signal is negative."""
        output = self._copy_streams()
        signals = SignalForwarder(self._process)
        # Off the main thread, the engine sets no SIGTERM handler. That signal is the child's.
        thread = threading.Thread(target=self._run, args=[meter], name="meter", daemon=True)
        thread.start()

        code = self.exit_code = signals.until_exit()
        if stopped := self.interrupter.finish():
            self.refusal = self._describe_stop(str(stopped))
            if terminal is not None:
                terminal.restore()
        self.ended_ns, self.exited_at = time.time_ns(), time.monotonic()
        if output is not None:
            # It waits for a slow reader, but not for one that sent a signal and stopped reading.
            output.finish(lambda: self.exit_code < 0 or signals.asked_to_end)
            # The child wrote to our pipe, so it saw no error, or a SIGPIPE that only we caused.
            if output.failed and code in (0, *_BROKEN_PIPE):
                code = child.OUTPUT_LOST
        self.queue.close()
        thread.join(_METER_SECONDS)
        if thread.is_alive():
            child.print_message("metering did not finish; this run's spend may be missing")
        return code if self.refusal is None else child.print_message(self.refusal, child.REFUSED)

    def _copy_streams(self) -> OutputCopier | None:
        child.release_inherited()
        if self._process.stdin is None:
            child.release(0)
        else:
            # If `watch` is in use, a send must leave its notice before the agent gets the prompt.
            is_watched = self.notice is not None and self.notice.is_posted
            checks_lines = is_watched or bool(os.environ.get(BUDGETS_SETTING))
            InputCopier(self._process.stdin, self.queue, checks_lines=checks_lines).start()
        if self._process.stdout is None:
            child.release(1)
            return None
        output = OutputCopier(self._process.stdout, self.queue)
        output.start()
        return output

    def _describe_stop(self, reason: str) -> str:
        if self.interrupter.survivors:
            return reason
        if not is_own_program(self.options.runtime, self.options.command[0]):
            return (
                "the command was stopped (an agent in a container or on another machine may still"
                f" be running): {reason}"
            )
        return f"the agent was stopped: {reason}"

    def _run(self, meter: Callable[["Supervisor"], None]) -> None:
        try:
            meter(self)
        except BaseException as error:
            child.print_message(f"internal error; the agent runs, but is not metered: {error!r}")
        finally:
            if self.notice is not None:
                self.notice.withdraw()
            self.queue.close()
            for chunk in self.queue:
                if chunk.may_pass is not None:
                    chunk.may_pass.put(True)
