"""Meters and stops the sessions of `github-copilot-sdk`.

Every way to send ends in one of three JSON-RPC requests, so a send starts there, in the sender's
context. Events arrive on the event loop without that context.
"""

import asyncio
import subprocess
import time
import weakref
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from contextvars import Context, ContextVar
from functools import partial
from typing import Any, NamedTuple

from agent_spend._runtimes.copilot.stream import EVENTS, SdkSend, SessionDecoder
from agent_spend.plugin import BudgetExceeded, Channel, Exit, Hook, connect, tools
from agent_spend.plugin.tools import Json, guarded, items, obj, text, warn_once

Args = tuple[Any, ...]

_SEND_AND_WAIT = "session.sendAndWait"
_SENDS = ("session.send", _SEND_AND_WAIT, "session.sendMessages")


class _Session:
    """Connects one SDK session to its decoder, and keeps neither it nor its client alive."""

    def __init__(self, client: object, session_id: str | None) -> None:
        self.id, self._client = session_id, weakref.ref(client)
        self._loop = asyncio.get_running_loop()
        self._tasks: set[asyncio.Task[None]] = set()
        self.sdk_session: Callable[[], Any] = lambda: None
        """A weak reference, once an event has shown the session."""
        self.channel = connect(lambda host: SessionDecoder(host, session_id, self._stop))

    def _stop(self, attempt: int) -> None:
        """Abort, then disconnect, then kill. The worker calls this."""

        def start() -> None:
            self._tasks.add(task := self._loop.create_task(self._ask_to_stop(attempt)))
            task.add_done_callback(self._tasks.discard)

        if attempt < 2:
            with suppress(RuntimeError):  # the loop is closed
                self._loop.call_soon_threadsafe(start, context=Context())
        elif isinstance(process := getattr(self._client(), "process", None), subprocess.Popen):
            process.kill()  # a runtime behind a socket is out of reach

    async def _ask_to_stop(self, attempt: int) -> None:
        client: Any = self._client()
        try:
            if attempt == 0 and client is not None:
                await client.request("session.abort", {"sessionId": self.id})
            elif (session := self.sdk_session()) is not None:
                await session.disconnect()
        except Exception as error:
            name = type(error).__name__
            warn_once(("stop", "copilot"), "copilot did not take a budget's stop: %s", name)


class _Connection(NamedTuple):
    loop: asyncio.AbstractEventLoop
    sessions: dict[str | None, _Session]

    def close(self) -> None:
        while self.sessions:
            self.sessions.popitem()[1].channel.close(Exit("died"))


class _Call:
    """Follows one call by the program. `send_and_wait` may try two requests for its one prompt."""

    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._aborted = False
        self._sent: tuple[Channel[SessionDecoder], SdkSend] | None = None
        self._timeout: asyncio.Timeout | None = None

    async def request(
        self, session: _Session | None, prompts: Sequence[Json], work: Callable[[], Awaitable[Any]]
    ) -> Any:
        """Make a request. The first one begins the send, or raises `BudgetExceeded`."""
        try:
            if self._sent is None and session is not None:
                channel, hashes = session.channel, [hash(str(it.get("prompt"))) for it in prompts]
                turn = SdkSend(await channel.begin_async("copilot", session.id), hashes, self._wake)
                channel.post(channel.decoder.queue, turn)
                self._sent = channel, turn
        except BudgetExceeded:
            raise
        except Exception as fault:
            tools.log_fault(self.request, fault)
        reply = await work()
        if self._sent is not None:
            (channel, turn), answer = self._sent, obj(reply)
            self._aborted = answer.get("aborted") is True
            ids = [answer.get("messageId"), *items(answer.get("messageIds"))]
            channel.post(channel.decoder.taken, turn, list(filter(None, map(text, ids))))
        return reply

    async def run(self, work: Callable[[], Awaitable[Any]], *, waits: bool) -> Any:
        """Await the program's call. One that `waits` returns only when its send is over."""
        try:
            async with asyncio.timeout(None) as timeout:
                self._timeout = timeout if waits else None
                reply = await work()
        except BaseException as error:
            await self._finish(error)
            raise
        if waits:
            await self._finish(None)
        return reply

    async def _finish(self, error: BaseException | None) -> None:
        self._timeout = None
        if self._sent is None:
            return
        channel, turn = self._sent
        if self._aborted:
            channel.post(channel.decoder.dropped, turn)
        elif error is None:
            channel.post(channel.decoder.answered, turn)
        elif isinstance(error, TimeoutError) or not isinstance(error, Exception):
            # The sender stops waiting, but the agent goes on spending.
            channel.post(channel.decoder.taken, turn, list[str]())
        else:
            channel.post(channel.decoder.refused, turn, type(error).__name__)
        if isinstance(error, Exception | None):
            await channel.wait_async()
            if turn.send.refusal is not None and turn.send.ended:
                raise turn.send.refusal from None

    def _wake(self) -> None:
        """End the sender's wait. The worker calls this."""

        def stop_waiting() -> None:
            if self._timeout is not None and not self._timeout.expired():
                self._timeout.reschedule(self._loop.time())

        with suppress(RuntimeError):  # the loop is closed
            self._loop.call_soon_threadsafe(stop_waiting)


_waiting: ContextVar[_Call | None] = ContextVar("agent_spend.copilot.waiting", default=None)


def hooks() -> Sequence[Hook]:
    rpc, session, wrappers = "copilot._jsonrpc", "copilot.session", _Wrappers()
    return (
        Hook(rpc, "JsonRpcClient.request", wrappers.request),
        Hook(rpc, "JsonRpcClient._fail_pending_requests", _before(_runtime_gone)),
        Hook(session, "CopilotSession.send_and_wait", wrappers.send_and_wait),
        Hook(session, "CopilotSession._dispatch_event", _before(wrappers.event)),
        Hook(session, "CopilotSession._mark_disconnected", _before(wrappers.disconnected)),
    )


class _Wrappers:
    _events_can_be_matched = True

    def request(self, wrapped: Any, client: object, args: Args, kwargs: Json) -> Any:
        method = args[0] if args else kwargs.get("method")
        if method not in _SENDS:
            return wrapped(*args, **kwargs)
        params = obj(args[1] if len(args) > 1 else kwargs.get("params"))

        async def request() -> Any:
            prompts, session = list(map(obj, items(params.get("messages", [params])))), None
            if prompts and self._events_can_be_matched:
                session = guarded(_session_of)(client, params.get("sessionId"))
            call = (outer := _waiting.get()) or _Call()
            ask = partial(call.request, session, prompts, lambda: wrapped(*args, **kwargs))
            return await (ask() if outer else call.run(ask, waits=method == _SEND_AND_WAIT))

        return request()

    async def send_and_wait(self, wrapped: Any, session: Any, args: Args, kwargs: Json) -> Any:
        guarded(self._client_of)(session)
        token = _waiting.set(call := _Call())
        try:
            return await call.run(lambda: wrapped(*args, **kwargs), waits=True)
        finally:
            tools.restore(token)

    def event(self, session: Any, event: Any) -> None:
        if event.type.value in EVENTS and (client := self._client_of(session)) is not None:
            found = _session_of(client, session.session_id)
            channel, found.sdk_session = found.channel, weakref.ref(session)
            # Not `workspace_path`, which would keep the None that it has during `session.start`.
            folder = getattr(session, "_workspace_path", None)
            channel.offer(channel.decoder.event, event.to_dict(), folder, time.time_ns())
            if event.type.value == "session.idle":  # a handler may take it for the send's end
                channel.wait()

    def disconnected(self, session: Any) -> None:
        client = self._client_of(session)
        connection = None if client is None else _connections.get(client)
        if connection and (found := connection.sessions.pop(text(session.session_id), None)):
            found.channel.close(Exit("cancelled"))
            found.channel.wait()

    def _client_of(self, session: Any) -> object:
        """Return the session's JSON-RPC client. Two clients can hold sessions with one id."""
        client = getattr(session, "_client", None)
        if client is None and self._events_can_be_matched:
            sdk = f"github-copilot-sdk {tools.installed_version('github-copilot-sdk')}"
            message = "copilot is not metered: %s has no CopilotSession._client; try a newer %s"
            warn_once(("hooks", "copilot"), message, sdk, "agent-spend")
        self._events_can_be_matched = client is not None
        return client


_connections: weakref.WeakKeyDictionary[object, _Connection] = weakref.WeakKeyDictionary()
"""By JSON-RPC client. They outlast one `instrument()`, as their sends do."""


def _session_of(client: object, session_id: object) -> _Session:
    connection = _connections.get(client) or _Connection(asyncio.get_running_loop(), {})
    _connections[client] = connection
    if (key := text(session_id)) not in connection.sessions:
        connection.sessions[key] = _Session(client, key)
    return connection.sessions[key]


def _before(observe: Callable[..., None]) -> Callable[[Any, Any, Args, Json], Any]:
    """Run `observe` first, so that what ends a send is posted before its sender wakes."""
    safely = guarded(observe)

    def wrapper(wrapped: Callable[..., Any], instance: Any, args: Args, kwargs: Json) -> Any:
        safely(instance, *args, **kwargs)
        return wrapped(*args, **kwargs)

    return wrapper


def _runtime_gone(client: object) -> None:
    """Close after the last events, which the SDK's reader thread has left on the loop."""
    if (connection := _connections.get(client)) is not None:
        try:
            connection.loop.call_soon_threadsafe(guarded(connection.close))
        except RuntimeError:  # the loop is closed
            connection.close()
