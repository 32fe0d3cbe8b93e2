"""Turns a CLI's lines into calls of its runtime's reader, for `run` and `LineReader` alike."""

import json
import threading
from collections.abc import Callable

from opentelemetry.context import get_current

from agent_spend._base.guard import guarded, warn_once
from agent_spend._base.values import Json
from agent_spend._contract.decoder import Exit, Host, LineDecoder
from agent_spend._contract.runtime import Launch, Plan
from agent_spend._engine.scope import attached, scope_of, with_scope
from agent_spend._export.telemetry import connect
from agent_spend._model.budgets import BudgetExceeded
from agent_spend._sources.interrupter import Interrupter
from agent_spend._sources.registry import MAX_LINE

_PADDING = b" \t\r\n\xef\xbb\xbf"  # white space, and a byte order mark


class DecodedLines:
    """Passes a CLI's lines on to a decoder on the worker. It is a `Reader`."""

    def __init__(
        self,
        runtime: str,
        make: Callable[[Host], LineDecoder],
        launch: Launch,
        session_id: str | None,
        agent_name: str | None,
        is_prompt: Callable[[Json], bool] | None,
    ) -> None:
        self._runtime, self._session_id, self._agent_name = runtime, session_id, agent_name
        self._is_prompt = is_prompt
        self.channel = connect(make)
        if is_prompt is None:
            self._begin(None, launch.started_ns)

    def sent(self, message: Json, at_ns: int) -> None:
        if self._is_prompt is not None and self._is_prompt(message):
            self._begin(message, at_ns)

    def received(self, message: Json, at_ns: int) -> None:
        self.channel.offer(self.channel.decoder.received, message, at_ns)

    def skipped(self) -> None:
        self.channel.offer(self.channel.decoder.skipped)

    def close(self, exit_code: int | None, at_ns: int) -> None:
        self.channel.close(Exit("died", None, exit_code, at_ns))

    def _begin(self, prompt: Json | None, at_ns: int) -> None:
        """Begin a send. A launch cannot be refused here, because its process is running."""
        send = self.channel.begin(
            self._runtime,
            self.channel.session_id or self._session_id,
            agent_name=self._agent_name,
            started_ns=at_ns,
            refusable=prompt is not None,
        )
        self.channel.post(self.channel.decoder.prompted, send, prompt, at_ns)


class Splitter:
    """Cuts a stream into lines. One that is too long comes out as None, and is never held whole."""

    def __init__(self) -> None:
        self._held: bytearray | None = bytearray()

    def feed(self, chunk: bytes) -> list[bytes | None]:
        first, *others = chunk.split(b"\n")
        self._hold(first)
        if not others:
            return []
        lines = [self.rest(), *others[:-1]]
        self._hold(others[-1])
        return lines

    def rest(self) -> bytes | None:
        """Take the line that has begun."""
        held, self._held = self._held, bytearray()
        return None if held is None else bytes(held)

    def lose(self) -> None:
        """Give up the line that has begun."""
        self._held = None

    def _hold(self, part: bytes) -> None:
        if self._held is not None and len(self._held) + len(part) <= MAX_LINE:
            self._held += part
        else:
            self.lose()


class _Documents:
    """Joins a JSON object that is printed indented, over many lines, into one line."""

    def __init__(self) -> None:
        self._held: bytearray | None = None

    def join(self, line: bytes | None) -> bytes | None:
        """Return the line, or nothing while it is inside an object, or the object at its end."""
        held, self._held = self._held, None
        if line is not None and line.rstrip() == b"{":
            self._held = bytearray(line)
        elif line is None or held is None or not line.startswith((b" ", b"}")):
            return line
        elif line.startswith(b"}") or len(held) > MAX_LINE:
            return bytes(held + line)
        else:
            held += line
            self._held = held
        return b""


def messages_in(line: bytes | None) -> list[Json] | None:
    """Return a line's JSON objects, or None if a message may have been lost."""
    if line is None or len(line) > MAX_LINE:
        return None
    line = line.lstrip(_PADDING)
    if line.startswith((b"{", b"[")):
        try:
            found = json.loads(line.decode(errors="replace"), strict=False)
        except (ValueError, RecursionError):
            pass
        else:
            items = found if isinstance(found, list) else [found]
            return [item for item in items if isinstance(item, dict)]
    return None if b'{"' in line else []  # a wrapper's banner or log line is no loss


def give_hint(plan: Plan | None) -> None:
    if plan and plan.hint:
        warn_once(("hint", plan.hint), "this command prints nothing to meter; %s", plan.hint)


class Feed:
    """Calls one process's reader, a line at a time, in the context that made the feed."""

    def __init__(self, plan: Plan | None, interrupter: Interrupter | None = None) -> None:
        pid = interrupter.pid if interrupter else None
        scope = scope_of(get_current())._replace(interrupt=interrupter, pid=pid, origin="run")
        self.can_be_stopped = scope.stops
        self._context = with_scope(get_current(), scope)
        self._lock, self._documents = threading.RLock(), _Documents()
        self._reads_input = plan is not None and plan.reads_input
        with attached(self._context):
            self._reader = guarded(plan.reader)() if plan else None
        self._channel = self._reader.channel if isinstance(self._reader, DecodedLines) else None

    def output(self, line: bytes | None, at_ns: int) -> None:
        messages = messages_in(self._documents.join(line))
        if messages is None:
            self._tell("skipped")
        for message in messages or ():
            self._tell("received", message, at_ns)

    def input(self, line: bytes | None, at_ns: int) -> BudgetExceeded | None:
        """Take a line of input. Return the refusal if it must not reach the process."""
        for message in (self._reads_input and messages_in(line)) or ():
            if refusal := self._tell("sent", message, at_ns):
                return refusal
        return None

    def close(self, exit_code: int | None, at_ns: int) -> None:
        """Whatever comes after this is ignored."""
        with self._lock:
            self._tell("close", exit_code, at_ns)
            self._reader = None
        self.wait()

    def wait(self) -> None:
        """Wait until the lines so far are in the ledger. A `Send` does that by itself."""
        if self._channel is not None:
            self._channel.wait()

    @guarded
    def _tell(self, event: str, *args: object) -> BudgetExceeded | None:
        with self._lock, attached(self._context):
            try:
                if self._reader is not None:
                    getattr(self._reader, event)(*args)
            except BudgetExceeded as refusal:
                return refusal
        return None
