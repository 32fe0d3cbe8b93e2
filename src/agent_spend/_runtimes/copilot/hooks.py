"""Hooks into `github-copilot-sdk`.

Every way to send ends in one of three JSON-RPC requests, so a send starts there, in the sender's
context. Events arrive on the event loop without that context.
"""

import asyncio
import time
import weakref
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from contextvars import ContextVar
from typing import Any, NamedTuple

from agent_spend._base.finalisers import restore
from agent_spend._base.guard import guarded, log_fault, warn_once
from agent_spend._base.versions import installed_version
from agent_spend._base.wire import Json, items, obj, text
from agent_spend._contract.decoder import Channel, Connect, Exit, Send
from agent_spend._contract.runtime import Hook
from agent_spend._model.refusal import BudgetExceeded
from agent_spend._runtimes.copilot.remote import Remote
from agent_spend._runtimes.copilot.session import EVENTS, SessionDecoder
from agent_spend._runtimes.copilot.turn import fingerprint

Args = tuple[Any, ...]

_SEND_AND_WAIT = "session.sendAndWait"
_SENDS = ("session.send", _SEND_AND_WAIT, "session.sendMessages")


class _Session(NamedTuple):
    id: str | None
    channel: Channel[SessionDecoder]
    remote: Remote


class _Connection(NamedTuple):
    loop: asyncio.AbstractEventLoop
    sessions: dict[str | None, _Session]

    def close(self) -> None:
        while self.sessions:
            self.sessions.popitem()[1].channel.close(Exit("died"))


class _Call:
    """One call of the program's. `send_and_wait` may try two requests for its one prompt."""

    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._aborted = False
        self._sent: tuple[Channel[SessionDecoder], Send] | None = None
        self._patience: asyncio.Timeout | None = None

    async def start(self, session: _Session, prompts: Sequence[Json]) -> None:
        """Raises `BudgetExceeded`."""
        if self._sent is not None:
            return
        channel = session.channel
        try:
            send = await channel.begin_async("copilot", session.id)
            fingerprints = [fingerprint(prompt.get("prompt")) for prompt in prompts]
            channel.post(channel.decoder.prompt, send, fingerprints, self._wake)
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
        """For a call that returns when its send is over."""
        try:
            async with asyncio.timeout(None) as self._patience:
                reply = await answer()
        except BaseException as error:
            await self.failed(error)
            raise
        finally:
            self._patience = None
        if self._sent is not None:
            channel, send = self._sent
            channel.post(
                channel.decoder.dropped if self._aborted else channel.decoder.answered, send
            )
            await _end(channel, send)
        return reply

    async def failed(self, error: BaseException) -> None:
        self._patience = None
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
        """On the worker."""

        def stop_waiting() -> None:
            if self._patience is not None and not self._patience.expired():
                self._patience.reschedule(self._loop.time())

        with suppress(RuntimeError):  # the loop is closed
            self._loop.call_soon_threadsafe(stop_waiting)


async def _end(channel: Channel[SessionDecoder], send: Send) -> None:
    await channel.settled()
    if send.refusal is not None and send.ended:
        raise send.refusal from None


_waiting: ContextVar[_Call | None] = ContextVar("agent_spend.copilot.waiting", default=None)


class SdkHooks:
    def __init__(self, connect: Connect, distribution: str) -> None:
        self._connect, self._distribution = connect, distribution
        self._events_can_be_matched = True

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
            _, channel, remote = self._session(client, session.session_id)
            remote.session = weakref.ref(session)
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
            remote = Remote(client, key)
            channel = self._connect(lambda host: SessionDecoder(host, key, remote))
            connection.sessions[key] = _Session(key, channel, remote)
        return connection.sessions[key]

    def _client_of(self, session: Any) -> object:
        """The session's JSON-RPC client. Two clients can hold sessions with one id."""
        client = getattr(session, "_client", None)
        if client is None and self._events_can_be_matched:
            message = "copilot is not metered: %s %s has no CopilotSession._client; try a newer %s"
            version = installed_version(self._distribution)
            warn_once(("hooks", "copilot"), message, self._distribution, version, "agent-spend")
        self._events_can_be_matched = client is not None
        return client


_connections: weakref.WeakKeyDictionary[object, _Connection] = weakref.WeakKeyDictionary()
"""By JSON-RPC client. They outlast one `instrument()`, as their sends do."""


def _before(observe: Callable[..., None]) -> Callable[[Any, Any, Args, Json], Any]:
    """We go first, so that what ends a send is posted by the time that its sender wakes."""
    safely = guarded(observe)

    def wrapper(wrapped: Callable[..., Any], instance: Any, args: Args, kwargs: Json) -> Any:
        safely(instance, *args, **kwargs)
        return wrapped(*args, **kwargs)

    return wrapper


def _runtime_gone(client: object) -> None:
    """On the SDK's reader thread, whose last events are still waiting for the loop."""
    if (connection := _connections.get(client)) is not None:
        try:
            connection.loop.call_soon_threadsafe(guarded(connection.close))
        except RuntimeError:  # the loop is closed
            connection.close()
