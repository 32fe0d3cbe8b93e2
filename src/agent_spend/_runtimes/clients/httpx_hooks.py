"""Hooks httpx and httpx2, which the OpenAI, Anthropic and Google clients and LiteLLM use.

The hook is below the public `send`, which the OpenAI client inspects. There it sees each attempt,
with any transport.
"""

from collections.abc import AsyncIterator, Iterator
from copy import copy
from typing import Any

import wrapt

from agent_spend._runtimes.clients import calls
from agent_spend._runtimes.clients.calls import ApiCall
from agent_spend._runtimes.clients.routes import Route, ask_for_usage, find_route
from agent_spend.plugin import Hook
from agent_spend.plugin.tools import guarded

_NEVER_SENT = {"ConnectError", "ConnectTimeout", "PoolTimeout", "ProxyError", "UnsupportedProtocol"}


def hooks(module: str) -> list[Hook]:
    return [
        Hook(module, "Client._send_single_request", _send),
        Hook(module, "AsyncClient._send_single_request", _send_async),
    ]


def _send(wrapped: Any, _: Any, args: Any, kwargs: Any) -> Any:
    if (call := calls.begin(_route(*args, **kwargs))) is None:
        return wrapped(*args, **kwargs)
    request = _request(*args, **kwargs)
    with call.sending(_was_free):
        response = wrapped(_with_usage(call, request) or request)
    _meter_response(call, request, response)
    return response


def _send_async(wrapped: Any, _: Any, args: Any, kwargs: Any) -> Any:
    async def send() -> Any:
        if (call := await calls.begin_async(route)) is None:
            return await wrapped(*args, **kwargs)
        request = _request(*args, **kwargs)
        with call.sending(_was_free):
            response = await wrapped(_with_usage(call, request) or request)
        _meter_response(call, request, response)
        return response

    route = _route(*args, **kwargs)
    return wrapped(*args, **kwargs) if route is None else send()


def _request(request: Any) -> Any:
    """Return the hooked method's argument, whether it was passed by position or by name."""
    return request


@guarded
def _route(request: Any) -> Route | None:
    if request.method != "POST":
        return None
    return find_route(str(request.url), request.headers, getattr(request, "_content", None))


def _was_free(error: BaseException) -> bool:
    return type(error).__name__ in _NEVER_SENT


@guarded
def _with_usage(call: ApiCall, request: Any) -> Any:
    """Return a copy of a chat stream's request that asks for usage, if we may ask."""
    if not call.route.omits_usage:
        return None
    if (content := ask_for_usage(str(request.url), request.headers, request.content)) is None:
        return None
    headers = request.headers.copy()
    headers["Content-Length"] = str(len(content))
    call.hides_usage = True
    return type(request)(
        "POST", request.url, headers=headers, content=content, extensions=request.extensions
    )


@guarded
def _meter_response(call: ApiCall, request: Any, response: Any) -> None:
    response.request = request
    if not call.read_status(response.status_code, response.headers):
        return
    if hasattr(response, "_content"):  # a transport that replays or caches has read it already
        visible, rest = call.feed(response.content), call.close()
        if visible is not None:  # None means an internal error, which must not empty the body
            response._content = visible + (rest or b"")
        return
    decoder = None
    if "content-encoding" in response.headers:
        decoder = copy(response)._get_content_decoder()
        if call.hides_usage:  # the program gets the body as we decoded it
            del response.headers["content-encoding"]
    response.stream = _MeteredBody(response.stream, call, decoder)


class _MeteredBody(wrapt.ObjectProxy):  # type: ignore[type-arg]
    """Passes a response's bytes to its `ApiCall`, in whichever way the program reads them."""

    def __init__(self, stream: Any, call: ApiCall, decoder: Any) -> None:
        super().__init__(stream)
        self._self_call, self._self_decoder = call, decoder

    def __iter__(self) -> Iterator[bytes]:
        try:
            for data in self.__wrapped__:
                yield self._pass_on(data)
        except Exception as error:
            self._self_call.fail(error)
            raise
        if rest := self._self_call.close():
            yield rest

    async def __aiter__(self) -> AsyncIterator[bytes]:
        parts = aiter(self.__wrapped__)
        try:
            async for data in parts:
                yield self._pass_on(data)
        except Exception as error:
            self._self_call.fail(error)
            raise
        finally:
            if hasattr(parts, "aclose"):
                await parts.aclose()
        if rest := self._self_call.close():
            yield rest

    def close(self) -> None:
        self._self_call.close()
        self.__wrapped__.close()

    async def aclose(self) -> None:
        self._self_call.close()
        await self.__wrapped__.aclose()

    def _pass_on(self, data: bytes) -> bytes:
        call, plain = self._self_call, data
        if self._self_decoder is not None:
            decoded = self._self_decoder.decode(data)  # httpx returns bytes, and httpx2 yields them
            plain = decoded if isinstance(decoded, bytes) else b"".join(decoded)
        visible = call.feed(plain)
        if not call.hides_usage:
            return data
        return plain if visible is None else visible
