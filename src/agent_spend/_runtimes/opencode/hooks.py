"""Hooks for PyPI's `opencode-ai`.

Every call passes through the client's `request`, retries included. The resources' own methods would
not do: `with_raw_response` and `with_streaming_response` keep the ones that they first saw.
"""

import re
import time
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

import httpx

from agent_spend._base.cancellation import is_cancellation
from agent_spend._base.guard import guarded, warn_once
from agent_spend._base.json_lines import parse
from agent_spend._base.recent import Recent
from agent_spend._base.versions import installed_version
from agent_spend._base.wire import Json, obj, text
from agent_spend._contract.decoder import Channel, Connect, Send
from agent_spend._contract.runtime import Hook
from agent_spend._model.events import Ended
from agent_spend._runtimes.opencode import RUNTIME, connection
from agent_spend._runtimes.opencode.server import Server
from agent_spend._runtimes.opencode.turns import Ending, Turns

_SENDS = re.compile(r"/?session/([^/?]+)/(message|summarize|init|command|prompt_async)(?:\?.*)?")
_MAX_SESSIONS = 1000


class _Call(NamedTuple):
    channel: Channel[Turns]
    session_id: str
    server: Server
    waits: bool
    """The answer comes when the work is done."""

    def began(self, send: Send) -> None:
        self.channel.post(self.channel.decoder.began, send, self.server)

    def returned(self, send: Send, result: object) -> None:
        ended = Ended("passed", at_ns=time.time_ns())
        self._end(send, Ending(ended, left=not self.waits, reply=_reply(result)))

    def raised(self, send: Send, error: BaseException) -> None:
        name, response = type(error).__qualname__, getattr(error, "response", None)
        if _interrupts(error):
            ending = Ending(Ended("cancelled", None, time.time_ns()), left=True)
        elif not isinstance(response, httpx.Response):
            ending = Ending(Ended("died", name, time.time_ns()), left=True)
        else:
            retried = response.request.headers.get("x-stainless-retry-count", "0") != "0"
            ending = Ending(
                Ended("failed", name, time.time_ns()),
                # Any other server error is a gateway's, which may have given up on a busy server.
                left=response.status_code > 500,
                refused=response.is_client_error and not retried,
            )
        self._end(send, ending)

    def _end(self, send: Send, ending: Ending) -> None:
        self.channel.post(self.channel.decoder.ended, send, ending)


def hooks(connect: Connect) -> Sequence[Hook]:
    # One channel for each session, so that a server that hangs holds up no other's sends.
    channels: Recent[str, Channel[Turns]] = Recent(_MAX_SESSIONS)

    @guarded
    def recognise(client: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> _Call | None:
        options = args[1] if len(args) > 1 else kwargs.get("options")
        try:
            method, url, params, headers = (
                getattr(options, name) for name in ("method", "url", "params", "headers")
            )
        except AttributeError as missing:
            message = "opencode is not metered: opencode-ai %s has no request option %r"
            version = installed_version(RUNTIME.distribution)
            warn_once(("hooks", "opencode"), message, version, missing.name)
            return None
        match = _SENDS.fullmatch(url) if method.lower() == "post" else None
        if match is None or (session_id := text(match[1])) is None:
            return None
        channel = channels.get(session_id) or channels.setdefault(
            session_id, connect(lambda host: Turns(host, session_id))
        )
        channels.put(session_id, channel)
        params = {**httpx.URL(url).params, **(params or {})}
        server = Server(partial(connection.connect, client, params, dict(headers or {})))
        return _Call(channel, session_id, server, waits=match[2] != "prompt_async")

    def hook(name: str, meter: Callable[[_Call, Callable[[], Any]], Any]) -> Hook:
        def request(wrapped: Any, client: Any, args: tuple[Any, ...], kwargs: Json) -> Any:
            if (call := recognise(client, args, kwargs)) is None:
                return wrapped(*args, **kwargs)
            return meter(call, lambda: wrapped(*args, **kwargs))

        return Hook("opencode_ai._base_client", name, request)

    return hook("SyncAPIClient.request", _meter), hook("AsyncAPIClient.request", _meter_async)


def _meter(call: _Call, request: Callable[[], object]) -> object:
    send = call.channel.begin(RUNTIME.name, call.session_id)
    call.began(send)
    try:
        with send.current():
            result = request()
    except BaseException as error:
        call.raised(send, error)
        call.channel.wait()
        if send.refusal is not None and not _interrupts(error):
            raise send.refusal from error
        raise
    call.returned(send, result)
    call.channel.wait()
    if send.refusal is not None:
        if (response := _response(result)) is not None:
            response.close()
        raise send.refusal
    return result


async def _meter_async(call: _Call, request: Callable[[], Awaitable[object]]) -> object:
    send = await call.channel.begin_async(RUNTIME.name, call.session_id)
    call.began(send)
    try:
        with send.current():
            result = await request()
    except BaseException as error:
        call.raised(send, error)
        if not _interrupts(error):
            await call.channel.settled()
            if send.refusal is not None:
                raise send.refusal from error
        raise
    call.returned(send, result)
    await call.channel.settled()
    if send.refusal is not None:
        if (response := _response(result)) is not None:
            await response.aclose()
        raise send.refusal
    return result


def _interrupts(error: BaseException) -> bool:
    return is_cancellation(error) or not isinstance(error, Exception)


def _response(result: object) -> httpx.Response | None:
    """What lies under a raw or a streaming response."""
    response = getattr(result, "http_response", result)
    return response if isinstance(response, httpx.Response) else None


@guarded
def _reply(result: object) -> Json | None:
    """A streamed body is the caller's to read, so it stays unread."""
    if (response := _response(result)) is None:
        return dict(obj(getattr(result, "model_extra", result)))
    with suppress(httpx.ResponseNotRead):
        return parse(response.content)
    return None
