"""Hooks into PyPI's `agent-client-protocol`, on the JSON-RPC connection under every transport.

They run on the caller's event loop, so they only pass messages down the connection's channel.
"""

import asyncio
import time
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any
from weakref import WeakKeyDictionary

from agent_spend._runtimes.acp import NAME
from agent_spend._runtimes.acp.session import Ending
from agent_spend._runtimes.acp.stream import SESSION_METHODS, ConnectionDecoder
from agent_spend.plugin import Channel, Ended, Hook, connect
from agent_spend.plugin.tools import Json, count, guarded, obj, text

_Request = Callable[[], Awaitable[object]]
_FOLLOWED = ("initialize", "session/prompt", *SESSION_METHODS)


@dataclass(slots=True)
class _Link:
    """Holds what the hooks keep for one connection."""

    channel: Channel[ConnectionDecoder]
    agent: str | None = None


def hooks() -> Sequence[Hook]:
    links: WeakKeyDictionary[object, _Link] = WeakKeyDictionary()

    @guarded
    def link_of(connection: object) -> _Link:
        return links.get(connection) or links.setdefault(
            connection, _Link(connect(ConnectionDecoder))
        )

    def send_request(wrapped: Any, connection: Any, args: tuple[Any, ...], kwargs: Json) -> Any:
        given = dict(zip(("method", "params"), args, strict=False), **kwargs)
        method, params = text(given.get("method")), dict(obj(given.get("params")))
        if method is None or method not in _FOLLOWED or not (link := link_of(connection)):
            return wrapped(*args, **kwargs)
        if method == "session/prompt":
            return _prompt(link, connection, params, lambda: wrapped(*args, **kwargs))
        return _follow(link, method, params, lambda: wrapped(*args, **kwargs))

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


async def _follow(link: _Link, method: str, params: Json, ask: _Request) -> object:
    channel = link.channel
    channel.post(channel.decoder.asking, method, params)
    result = await ask()
    answer = dict(obj(result))
    if method == "initialize":
        info = obj(answer.get("agentInfo") or answer.get("info"))
        link.agent = text(info.get("name"))
        channel.post(channel.decoder.introduced, link.agent, text(info.get("version")))
    else:
        channel.post(channel.decoder.answered, method, params, answer)
    return result


async def _prompt(link: _Link, connection: Any, params: Json, ask: _Request) -> object:
    channel, session_id = link.channel, text(params.get("sessionId"))
    send = await channel.begin_async(NAME, session_id, agent_name=link.agent)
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
        ending = _ending_of_error(error, time.time_ns())
        channel.post(channel.decoder.ended, send, ending)
        if ending.ended.outcome != "cancelled":  # a task that is cancelled may await nothing
            await channel.settled()
            if send.refusal is not None:
                raise send.refusal from error
        raise
    channel.post(channel.decoder.ended, send, _ending_of_result(obj(result), time.time_ns()))
    await channel.settled()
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
