"""Hooks the Claude Agent SDK.

`query()` and `ClaudeSDKClient` both hand their transport to a `Query`, so that is where a
`Connection` is attached.
"""

import asyncio
import json
import os
import signal
import time
from collections import ChainMap, deque
from collections.abc import AsyncIterable, AsyncIterator, Awaitable, Callable, Sequence
from contextlib import suppress
from contextvars import ContextVar
from functools import partial
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary

import anyio
import sniffio

from agent_spend._runtimes.claude.command import is_prompt
from agent_spend._runtimes.claude.start import StartOptions, expected_session
from agent_spend._runtimes.claude.stream import StreamDecoder
from agent_spend.plugin import FREE, BudgetExceeded, Ended, Exit, Hook, OpenSend, connect, tools
from agent_spend.plugin.tools import Json, guarded, is_cancellation, obj, text

_Args = tuple[Any, ...]
_Keywords = dict[str, Any]
_Job = Callable[[], Awaitable[Any]]

_SIGKILL = getattr(signal, "SIGKILL", signal.SIGTERM)
_SHADOWED = ("write", "read_messages", "close")
_REQUEST_ID = "agent-spend-stop"
# The SDK's own `interrupt()` lets a queued prompt start.
_INTERRUPT = {
    "type": "control_request",
    "request_id": _REQUEST_ID,
    "request": {"subtype": "interrupt", "cancel_queued": True},
}

_opening: ContextVar["Connection | None"] = ContextVar("agent_spend.claude", default=None)
"""Carries the connection from an entry point to its `Query`."""
_connections: WeakKeyDictionary[Any, "Connection"] = WeakKeyDictionary()


def hooks() -> Sequence[Hook]:
    internal = "claude_agent_sdk._internal"
    return (
        Hook(f"{internal}.client", "InternalClient.process_query", _query),
        Hook("claude_agent_sdk.client", "ClaudeSDKClient.connect", _client),
        Hook(f"{internal}.query", "Query.start", _begin),
        Hook(f"{internal}.query", "Query.stream_input", _stream_input),
        Hook(f"{internal}.query", "Query.receive_messages", _receive),
    )


def _start(options: Any) -> StartOptions:
    extra = obj(getattr(options, "extra_args", None))
    resume_id = text(getattr(options, "resume", None) or extra.get("resume"))
    continued = getattr(options, "continue_conversation", False) or "continue" in extra
    return StartOptions(
        ChainMap(obj(getattr(options, "env", None)), os.environ),
        str(Path(getattr(options, "cwd", None) or "").absolute()),
        time.time_ns(),
        resumed=bool(resume_id or continued),
        resume_id=resume_id,
        continues=bool(continued),
        fork=bool(getattr(options, "fork_session", False)) or "fork-session" in extra,
        new_id=text(getattr(options, "session_id", None) or extra.get("session-id")),
        agent_name=text(extra.get("agent")),
    )


async def _open(options: Any, prompt: object, opening: _Job) -> Any:
    if (connection := guarded(Connection)(options)) is None:
        return await opening()
    if isinstance(prompt, str):
        await connection.admit()
    token, failure = _opening.set(connection), None
    try:
        return await opening()
    except BaseException as error:
        failure = error
        raise
    finally:
        tools.restore(token)
        if not connection.is_attached:
            await connection.never_started(failure)


class _Messages:
    """Stands in for the generator of `query()`, in order to wrap the step that connects."""

    def __init__(self, inner: AsyncIterator[Any], first: _Job) -> None:
        self._inner, self._next = inner, first

    def __aiter__(self) -> "_Messages":
        return self

    def __anext__(self) -> Awaitable[Any]:
        step, self._next = self._next, self._inner.__anext__
        return step()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._inner, name)


def _query(wrapped: Any, _: Any, args: _Args, kwargs: _Keywords) -> Any:
    given = dict(zip(("prompt", "options"), args, strict=False)) | kwargs
    inner = wrapped(*args, **kwargs)
    first = partial(_open, given.get("options"), given.get("prompt"), inner.__anext__)
    return _Messages(inner, first)


def _client(wrapped: Any, client: Any, args: _Args, kwargs: _Keywords) -> Any:
    options, prompt = getattr(client, "options", None), args[0] if args else kwargs.get("prompt")
    return _open(options, prompt, partial(wrapped, *args, **kwargs))


async def _begin(wrapped: Any, query: Any, args: _Args, kwargs: _Keywords) -> Any:
    if query not in _connections:
        _attach(query)
    return await wrapped(*args, **kwargs)


@guarded
def _attach(query: Any) -> None:
    if (connection := _opening.get()) is None or connection.is_attached:
        connection = Connection(None)
    connection.attach(query.transport)
    _connections[query] = connection


def _stream_input(wrapped: Any, query: Any, args: _Args, kwargs: _Keywords) -> Any:
    if args and (connection := _connections.get(query)) is not None:
        args = (connection.admit_each(args[0]), *args[1:])
    return wrapped(*args, **kwargs)


async def _receive(wrapped: Any, _: Any, args: _Args, kwargs: _Keywords) -> AsyncIterator[Any]:
    """Unwrap our error, since SDK 0.2.130 puts all that its reader raises in an `Exception`."""
    try:
        async for message in wrapped(*args, **kwargs):
            yield message
    except Exception as error:
        if error.args and isinstance(error.args[0], BudgetExceeded):
            raise error.args[0] from None
        raise


class Connection:
    """Reads what passes through the transport between the SDK and one CLI process.

    It is made before the process, so that a first prompt can be refused at no cost, and so that a
    process that fails to start still leaves a span.
    """

    def __init__(self, options: Any) -> None:
        self._options, self._start = options, _start(options)
        self._channel = connect(lambda host: StreamDecoder(host, self._start, self))
        self._admitted: deque[OpenSend] = deque()  # sends whose prompt is not yet written
        self.is_attached = False
        self._failure: Exception | None = None
        self._refused: BudgetExceeded | None = None  # it has ended a stream of prompts
        self._error: Json | None = None  # what the program reads next, once a send is stopped
        self._unprompted_error: Json = {}
        self._was_closed_by_us = False

    def attach(self, transport: Any) -> None:
        """Shadow the transport's own methods until it closes, since it can be of any class."""
        if _is_built_in(transport):  # it has the options as rewritten for a session store
            self._options = getattr(transport, "_options", self._options)
        self._start, self._spawn = _start(self._options), _spawner()
        self._write, self._close = transport.write, transport.close
        self._read = transport.read_messages
        self._replaced = {name: it for name, it in vars(transport).items() if name in _SHADOWED}
        self._transport, self.is_attached = transport, True
        vars(transport).update({name: getattr(self, name) for name in _SHADOWED})
        self._channel.post(self._channel.decoder.launched, self._start)

    async def wait_async(self) -> None:
        with anyio.CancelScope(shield=True):
            await self._channel.wait_async()

    # Prompts

    async def admit(self) -> None:
        """Begin the send of the next prompt. Raises `BudgetExceeded`."""
        channel, start = self._channel, self._start
        session_id = channel.session_id or start.session_id
        if session_id is None and start.resumed:
            session_id = await anyio.to_thread.run_sync(guarded(expected_session), start)
        send = await channel.begin_async("claude", session_id, agent_name=start.agent_name)
        self._admitted.append(send)

    async def admit_each(self, prompts: AsyncIterable[Any]) -> AsyncIterator[Any]:
        """End a stream of prompts at a refusal, which the SDK's own task would swallow."""
        async for prompt in prompts:
            if is_prompt(obj(prompt)):
                try:
                    await self.admit()
                except BudgetExceeded as refusal:
                    self._refused = refusal
                    return
            yield prompt

    async def write(self, data: str) -> Any:
        line = tools.parse(data) if isinstance(data, str) else None
        if line is None or not is_prompt(line):
            return await self._write(data)
        if not self._admitted:
            await self.admit()
        channel, send = self._channel, self._admitted.popleft()
        channel.post(channel.decoder.prompted, send, line, time.time_ns())
        self._unprompted_error["type"] = "agent_spend"  # the SDK now skips it, if it is unread
        try:
            return await self._write(data)
        except Exception as error:
            channel.post(channel.decoder.finish, send, _ending(error))
            await self.wait_async()
            raise

    def _end_unsent(self, error: BaseException | None) -> None:
        while self._admitted:
            send = self._admitted.popleft()
            self._channel.post(self._channel.decoder.finish, send, FREE, _ending(error))

    async def never_started(self, error: BaseException | None) -> None:
        """End the sends. Without an error, the SDK went on in a way that we do not know."""
        if error is None:
            self._channel.close(Exit("passed"))
        else:
            self._end_unsent(error)
        if error is not None and is_cancellation(error):
            self._channel.wait()
        else:
            await self.wait_async()

    # The stream

    async def read_messages(self) -> AsyncIterator[Any]:
        channel = self._channel
        try:
            async for line in self._read():
                kind = obj(line).get("type")
                if kind == "result":
                    channel.post(channel.decoder.received, line, time.time_ns())
                elif kind == "control_response" and _answers_interrupt(line):
                    channel.post(channel.decoder.interrupted, time.time_ns())
                else:
                    channel.offer(channel.decoder.received, obj(line), time.time_ns())
                    yield line
                    continue
                await self.wait_async()
                # A reader goes no further than a result, so the error must take its place.
                yield self._take_error() or line
        except Exception as error:
            self._failure = error
            if not (hasattr(error, "exit_code") or self._was_closed_by_us):
                raise  # the process is still running
        self._exited()
        await self.wait_async()
        if stopped := self._take_error():
            yield stopped
        elif self._refused is not None:
            yield _error_message(self._refused)
        if self._failure is not None:
            raise self._failure

    async def close(self) -> Any:
        """End the sends afterwards, since the CLI spends until this returns."""
        for name in _SHADOWED:
            vars(self._transport).pop(name, None)
        vars(self._transport).update(self._replaced)
        self._end_unsent(self._failure)
        was_cancelled = self._failure is None
        try:
            closed = await self._close()
        except BaseException:
            self._exited(was_cancelled=was_cancelled)
            self._channel.wait()
            raise
        self._exited(was_cancelled=was_cancelled)
        await self.wait_async()
        return closed

    def _exited(self, *, was_cancelled: bool = False) -> None:
        error_type = type(self._failure).__qualname__ if self._failure else None
        code = getattr(self._failure, "exit_code", None)
        self._channel.close(Exit("cancelled" if was_cancelled else "died", error_type, code))

    # Stopping. The decoder calls these on the worker, but the transport belongs to the event loop.

    def interrupt(self) -> None:
        self._on_loop(self._interrupt)

    def force(self, attempt: int) -> None:
        if self.is_attached and not self._signal(signal.SIGTERM if attempt == 1 else _SIGKILL):
            self._on_loop(self._force_close)

    def refuse(self, refusal: BudgetExceeded, *, unprompted: bool) -> None:
        """Make the program's stream raise, as a stopped send has ended."""
        self._error = _error_message(refusal)
        if unprompted:
            self._unprompted_error = self._error

    def _take_error(self) -> Json | None:
        error, self._error = self._error, None
        return error

    async def _interrupt(self) -> None:
        self._channel.post(self._channel.decoder.interrupting)
        try:
            await self._write(json.dumps(_INTERRUPT) + "\n")
        except Exception:  # `query()` closes the CLI's input after the prompt
            if not self._signal(signal.SIGINT):
                await self._force_close()

    async def _force_close(self) -> None:
        self._was_closed_by_us = True
        await self._transport.close()

    def _signal(self, number: int) -> bool:
        """Signal the CLI. Return False for a custom transport, which has no process of ours."""
        if not _is_built_in(self._transport):
            return False
        process = self._transport._process
        if process is not None and process.returncode is None:
            with suppress(OSError):
                os.kill(process.pid, number)
        return True

    def _on_loop(self, job: _Job) -> None:
        async def guarded_job() -> None:
            try:
                await job()
            except Exception as fault:  # it would end a trio program
                tools.log_fault(job, fault)

        with suppress(RuntimeError):  # the loop has ended
            self._spawn(guarded_job)


def _answers_interrupt(line: Json) -> bool:
    return obj(line.get("response")).get("request_id") == _REQUEST_ID


def _ending(error: BaseException | None) -> Ended:
    if error is None or is_cancellation(error):
        return Ended("cancelled", None, time.time_ns())
    return Ended("died", type(error).__qualname__, time.time_ns())


def _spawner() -> Callable[[Any], object]:
    """Return what another thread can call to start a task on this event loop."""
    if sniffio.current_async_library() == "trio":
        from trio.lowlevel import current_trio_token, spawn_system_task

        token = current_trio_token()

        def spawn(job: _Job) -> None:
            with suppress(RuntimeError):  # the program is ending
                spawn_system_task(job)

        return lambda job: token.run_sync_soon(spawn, job)
    loop = asyncio.get_running_loop()
    return lambda job: asyncio.run_coroutine_threadsafe(job(), loop)


def _is_built_in(transport: object) -> bool:
    return any(kind.__name__ == "SubprocessCLITransport" for kind in type(transport).__mro__)


def _error_message(refusal: BudgetExceeded) -> Json:
    """Make a message that the SDK raises as an error. The stream can be read afterwards."""
    return {"type": "error", "error": refusal, "exception": refusal}
