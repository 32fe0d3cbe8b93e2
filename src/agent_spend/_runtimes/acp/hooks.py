"""Hooks into PyPI's `agent-client-protocol`, on the JSON-RPC connection under every transport.

They run on the caller's event loop, so they only pass messages down the connection's channel.
"""

import asyncio
import time
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from typing import Any
from weakref import WeakKeyDictionary

from agent_spend._runtimes.acp import NAME
from agent_spend._runtimes.acp.stream import REOPENS, ConnectionDecoder, Ending
from agent_spend.plugin import Ended, Hook, connect
from agent_spend.plugin.tools import Json, count, guarded, obj, text

_Request = Callable[[], Awaitable[object]]
_FOLLOWED = ("initialize", *REOPENS, "session/new", "session/fork", "session/set_config_option")


def hooks() -> Sequence[Hook]:
    links: WeakKeyDictionary[object, _Link] = WeakKeyDictionary()

    @guarded
    def link_of(connection: object) -> _Link:
        return links.get(connection) or links.setdefault(connection, _Link())

    def send_request(wrapped: Any, connection: Any, args: tuple[Any, ...], kwargs: Json) -> Any:
        given = dict(zip(("method", "params"), args, strict=False), **kwargs)
        method, params = given.get("method"), dict(obj(given.get("params")))
        if method == "session/prompt" and (link := link_of(connection)):
            return link.prompt(connection, params, lambda: wrapped(*args, **kwargs))
        if method in _FOLLOWED and (link := link_of(connection)):
            return link.follow(str(method), params, lambda: wrapped(*args, **kwargs))
        return wrapped(*args, **kwargs)

    def process_message(wrapped: Any, connection: Any, args: tuple[Any, ...], kwargs: Json) -> Any:
        """Take updates here, in the agent's order. The client's handlers run later."""
        message = obj(args[0] if args else kwargs.get("message"))
        if message.get("method") == "session/update" and (link := link_of(connection)):
            params = dict(obj(message.get("params")))
            link.channel.offer(link.channel.decoder.updated, params, time.time_ns())
        return wrapped(*args, **kwargs)

    return (
        Hook("acp.connection", "Connection.send_request", send_request),
        Hook("acp.connection", "Connection._process_message", process_message),
    )


class _Link:
    """Passes one connection's requests, and their answers, to its decoder."""

    def __init__(self) -> None:
        self.channel = connect(ConnectionDecoder)
        self._agent: str | None = None

    async def follow(self, method: str, params: Json, ask: _Request) -> object:
        channel = self.channel
        if method in REOPENS:
            channel.post(channel.decoder.reopening, text(params.get("sessionId")) or "")
        result = await ask()
        answer = dict(obj(result))
        if method == "initialize":
            info = obj(answer.get("agentInfo") or answer.get("info"))
            self._agent = text(info.get("name"))
            channel.post(channel.decoder.introduced, self._agent, text(info.get("version")))
        else:
            channel.post(channel.decoder.answered, method, params, answer)
        return result

    async def prompt(self, connection: Any, params: Json, ask: _Request) -> object:
        channel, session_id = self.channel, text(params.get("sessionId"))
        send = await channel.begin_async(NAME, session_id, agent_name=self._agent)
        loop, deadline = asyncio.get_running_loop(), asyncio.timeout(None)

        async def interrupt(attempt: int) -> None:
            with suppress(ConnectionError, RuntimeError):  # the prompt has ended meanwhile
                if attempt:  # the SDK then withdraws the request, with `$/cancel_request`
                    deadline.reschedule(loop.time())
                await connection.send_notification("session/cancel", {"sessionId": session_id})

        def stop(attempt: int) -> None:
            """Interrupt the prompt. This is called on the worker's thread."""
            if not loop.is_closed():
                asyncio.run_coroutine_threadsafe(interrupt(attempt), loop)

        channel.post(channel.decoder.prompted, send, stop)
        try:
            async with deadline:
                result = await ask()
        except BaseException as error:
            channel.post(channel.decoder.ended, send, _ending_of_error(error, time.time_ns()))
            if isinstance(error, Exception):  # a task that is cancelled may await nothing
                await channel.wait_async()
                if send.refusal is not None:
                    raise send.refusal from error
            raise
        channel.post(channel.decoder.ended, send, _ending_of_result(obj(result), time.time_ns()))
        await channel.wait_async()
        if send.refusal is not None:
            raise send.refusal
        return result


def _ending_of_result(result: Json, at_ns: int) -> Ending:
    reason = result.get("stopReason")
    if reason is None:  # the draft of version 2 answers as soon as it has taken the prompt
        return Ending(Ended("passed", None, at_ns), goes_on=True)
    if reason == "refusal":
        ended = Ended("failed", "refusal", at_ns)
    else:
        ended = Ended("cancelled" if reason == "cancelled" else "passed", None, at_ns)
    used = bool(count(obj(result.get("usage")).get("totalTokens")))
    return Ending(ended, answered=True, used_tokens=used)


def _ending_of_error(error: BaseException, at_ns: int) -> Ending:
    name = type(error).__qualname__
    if not isinstance(error, Exception):  # a cancellation, or Ctrl-C
        return Ending(Ended("cancelled", None, at_ns), goes_on=True)
    if name == "RequestError":
        return Ending(Ended("failed", name, at_ns), answered=True)
    return Ending(Ended("died", name, at_ns), goes_on=isinstance(error, TimeoutError))
