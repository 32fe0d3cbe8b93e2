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
from typing import Any, NamedTuple

from agent_spend._runtimes.copilot.session import EVENTS, SessionDecoder
from agent_spend.plugin import BudgetExceeded, Channel, Exit, Hook, OpenSend, connect
from agent_spend.plugin.tools import (
    Json,
    guarded,
    installed_version,
    items,
    log_fault,
    obj,
    restore,
    text,
    warn_once,
)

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
        self._sent: tuple[Channel[SessionDecoder], OpenSend] | None = None
        self._timeout: asyncio.Timeout | None = None

    async def start(self, session: _Session, prompts: Sequence[Json]) -> None:
        """Begin the send, or raise `BudgetExceeded`."""
        if self._sent is not None:
            return
        channel = session.channel
        try:
            send = await channel.begin_async("copilot", session.id)
            hashes = [hash(str(prompt.get("prompt"))) for prompt in prompts]
            channel.post(channel.decoder.prompt, send, hashes, self._wake)
            self._sent = channel, send
        except BudgetExceeded:
            raise
        except Exception as fault:
            log_fault(self.start, fault)

    @guarded
    def taken(self, reply: Json) -> None:
        if self._sent is not None:
            channel, send = self._sent
            self._aborted = reply.get("aborted") is True
            ids = [reply.get("messageId"), *items(reply.get("messageIds"))]
            channel.post(channel.decoder.taken, send, list(filter(None, map(text, ids))))

    async def wait_for(self, answer: Callable[[], Awaitable[Any]]) -> Any:
        """Await a call that returns when its send is over."""
        try:
            async with asyncio.timeout(None) as self._timeout:
                reply = await answer()
        except BaseException as error:
            await self.failed(error)
            raise
        finally:
            self._timeout = None
        if self._sent is not None:
            channel, send = self._sent
            channel.post(
                channel.decoder.dropped if self._aborted else channel.decoder.answered, send
            )
            await _end(channel, send)
        return reply

    async def failed(self, error: BaseException) -> None:
        self._timeout = None
        if self._sent is None:
            return
        channel, send = self._sent
        if self._aborted:
            channel.post(channel.decoder.dropped, send)
        elif isinstance(error, TimeoutError) or not isinstance(error, Exception):
            # The sender stops waiting, but the agent goes on spending.
            channel.post(channel.decoder.taken, send, list[str]())
        else:
            channel.post(channel.decoder.refused, send, type(error).__name__)
        if isinstance(error, Exception):
            await _end(channel, send)

    def _wake(self) -> None:
        """End the sender's wait. The worker calls this."""

        def stop_waiting() -> None:
            if self._timeout is not None and not self._timeout.expired():
                self._timeout.reschedule(self._loop.time())

        with suppress(RuntimeError):  # the loop is closed
            self._loop.call_soon_threadsafe(stop_waiting)


async def _end(channel: Channel[SessionDecoder], send: OpenSend) -> None:
    await channel.settled()
    if send.refusal is not None and send.ended:
        raise send.refusal from None


_waiting: ContextVar[_Call | None] = ContextVar("agent_spend.copilot.waiting", default=None)


def hooks() -> Sequence[Hook]:
    return _Hooks().all()


class _Hooks:
    _events_can_be_matched = True

    def all(self) -> Sequence[Hook]:
        rpc, session = "copilot._jsonrpc", "copilot.session"
        return (
            Hook(rpc, "JsonRpcClient.request", self._request),
            Hook(rpc, "JsonRpcClient._fail_pending_requests", _before(_runtime_gone)),
            Hook(session, "CopilotSession.send_and_wait", self._send_and_wait),
            Hook(session, "CopilotSession._dispatch_event", _before(self._event)),
            Hook(session, "CopilotSession._mark_disconnected", _before(self._disconnected)),
        )

    def _request(self, wrapped: Any, client: object, args: Args, kwargs: Json) -> Any:
        method = args[0] if args else kwargs.get("method")
        if method not in _SENDS:
            return wrapped(*args, **kwargs)
        params = obj(args[1] if len(args) > 1 else kwargs.get("params"))

        async def ask(call: _Call) -> Any:
            prompts = list(map(obj, items(params.get("messages", [params]))))
            matched = prompts and self._events_can_be_matched
            if matched and (session := guarded(self._session)(client, params.get("sessionId"))):
                await call.start(session, prompts)
            reply = await wrapped(*args, **kwargs)
            call.taken(obj(reply))
            return reply

        async def request() -> Any:
            if (outer := _waiting.get()) is not None:
                return await ask(outer)
            call = _Call()
            if method == _SEND_AND_WAIT:
                return await call.wait_for(lambda: ask(call))
            try:
                return await ask(call)
            except BaseException as error:
                await call.failed(error)
                raise

        return request()

    async def _send_and_wait(self, wrapped: Any, session: Any, args: Args, kwargs: Json) -> Any:
        guarded(self._client_of)(session)
        token = _waiting.set(call := _Call())
        try:
            return await call.wait_for(lambda: wrapped(*args, **kwargs))
        finally:
            restore(token)

    def _event(self, session: Any, event: Any) -> None:
        if event.type.value in EVENTS and (client := self._client_of(session)) is not None:
            found = self._session(client, session.session_id)
            channel, found.sdk_session = found.channel, weakref.ref(session)
            # Not `workspace_path`, which would keep the None that it has during `session.start`.
            folder = getattr(session, "_workspace_path", None)
            channel.offer(channel.decoder.event, event.to_dict(), folder, time.time_ns())
            if event.type.value == "session.idle":  # a handler may take it for the send's end
                channel.wait()

    def _disconnected(self, session: Any) -> None:
        client = self._client_of(session)
        connection = None if client is None else _connections.get(client)
        if connection and (found := connection.sessions.pop(text(session.session_id), None)):
            found.channel.close(Exit("cancelled"))
            found.channel.wait()

    def _session(self, client: object, session_id: object) -> _Session:
        if (connection := _connections.get(client)) is None:
            connection = _connections[client] = _Connection(asyncio.get_running_loop(), {})
        key = text(session_id)
        if key not in connection.sessions:
            connection.sessions[key] = _Session(client, key)
        return connection.sessions[key]

    def _client_of(self, session: Any) -> object:
        """Return the session's JSON-RPC client. Two clients can hold sessions with one id."""
        client = getattr(session, "_client", None)
        if client is None and self._events_can_be_matched:
            sdk = f"github-copilot-sdk {installed_version('github-copilot-sdk')}"
            message = "copilot is not metered: %s has no CopilotSession._client; try a newer %s"
            warn_once(("hooks", "copilot"), message, sdk, "agent-spend")
        self._events_can_be_matched = client is not None
        return client


_connections: weakref.WeakKeyDictionary[object, _Connection] = weakref.WeakKeyDictionary()
"""By JSON-RPC client. They outlast one `instrument()`, as their sends do."""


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
