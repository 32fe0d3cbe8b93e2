"""Meters a CLI that the program starts itself."""

import os
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Protocol, Self

from agent_spend._base.forks import between_forks
from agent_spend._base.guard import warn_once
from agent_spend._contract.decoder import Decoder
from agent_spend._contract.runtime import Launch
from agent_spend._export.telemetry import connect
from agent_spend._model.budgets import BudgetExceeded
from agent_spend._sources.interrupter import Interrupter
from agent_spend._sources.lines import Feed, give_hint
from agent_spend._sources.registry import find_runtime, is_idle, make_plan

StrPath = str | os.PathLike[str]


class Process(Protocol):
    @property
    def pid(self) -> int: ...

    @property
    def returncode(self) -> int | None: ...


class LineReader:
    """Meters one process of an agent's CLI from the lines that it prints.

        with agent_spend.LineReader(command) as reader:
            done = subprocess.run(command, stdout=subprocess.PIPE)
            reader.feed(done.stdout)
            reader.close(done.returncode)

    Make it just before the process starts, with the process's `env` and `cwd` if it has its own.
    It takes the current span, labels, phase and budgets, and raises `BudgetExceeded` if one is
    used up. Its methods may be called from any thread.
    """

    @between_forks()
    def __init__(
        self,
        command: Sequence[StrPath],
        *,
        runtime: str | None = None,
        env: Mapping[str, str] | None = None,
        cwd: StrPath | None = None,
    ) -> None:
        if isinstance(command, str | bytes) or not command:
            raise TypeError('command must be a list of arguments, such as ["claude", "-p", "Hi"]')
        args = [os.fsdecode(arg) for arg in command]
        found = find_runtime(args, runtime, "runtime=")
        folder = str(Path(cwd or ".").resolve())
        launch = Launch(args, dict(os.environ if env is None else env), folder, time.time_ns())
        plan = None
        if not is_idle(found.name, args):
            plan = make_plan(found, launch)
            session_id = plan.session_id if plan else None
            connect(lambda _: Decoder()).admit(found.name, session_id, refusable=True, sends=0)
        give_hint(plan)
        self._closed = False
        self._process: Process | None = None
        self._interrupter = Interrupter(self._pid)
        self._feed = Feed(plan, self._interrupter)

    def attach(self, process: Process) -> None:
        """Give the `subprocess` or `asyncio` process, so that a budget can stop it."""
        if not isinstance(getattr(process, "pid", None), int) or not hasattr(process, "returncode"):
            raise TypeError(f"attach() takes a Popen or an asyncio process, not {process!r:.60}")
        self._process = process

    def feed(self, line: str | bytes) -> None:
        """Give one or more whole lines of the process's stdout. No content makes this raise."""
        self._warn_if_not_attached()
        for one in _split(line):
            self._feed.output(one, time.time_ns())
        self._feed.wait()

    def feed_input(self, line: str | bytes) -> None:
        """Give a line before writing it to the process's stdin.

        If this raises `BudgetExceeded`, the line is a prompt that must not be written.
        """
        for one in _split(line):
            if refusal := self._feed.input(one, time.time_ns()):
                raise refusal

    def close(self, exit_code: int | None = None) -> None:
        """End every send, and ignore later calls. A signal is a negative code.

        Raises `BudgetExceeded` if a budget stopped the process.
        """
        if refusal := self._close(exit_code if isinstance(exit_code, int) else None):
            raise refusal

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: object, traceback: object) -> None:
        if (refusal := self._close(None)) and error is None:
            raise refusal

    def _close(self, exit_code: int | None) -> BudgetExceeded | None:
        if self._closed:
            return None
        self._closed = True
        self._warn_if_not_attached()
        self._interrupter.finish()  # a wrapper can end before its agent has saved its cost
        self._feed.close(exit_code, time.time_ns())
        return self._interrupter.refusal

    def _warn_if_not_attached(self) -> None:
        if self._feed.can_be_stopped and self._process is None:
            warn_once(
                "attach", "a budget can stop a LineReader's process only after attach(process)"
            )

    def _pid(self) -> int | None:
        """Return None once the process was waited for, because its id may then be reused."""
        if self._process is None:
            return None
        return self._process.pid if self._process.returncode is None else None


def _split(lines: object) -> Sequence[bytes | None]:
    if isinstance(lines, str):
        lines = lines.encode(errors="replace")
    if isinstance(lines, bytes | bytearray | memoryview):
        return bytes(lines).split(b"\n")
    warn_once("line type", "LineReader takes str or bytes, not %s", type(lines).__name__)
    return [None]
