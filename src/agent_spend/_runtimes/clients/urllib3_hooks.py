"""Hooks botocore and requests, which both hand over the body as a response of urllib3."""

from collections.abc import Iterator
from typing import Any

import wrapt

from agent_spend._runtimes.clients import calls
from agent_spend._runtimes.clients.calls import ApiCall
from agent_spend._runtimes.clients.routes import Route, find_route
from agent_spend.plugin import Hook
from agent_spend.plugin.tools import guarded

_NEVER_SENT = {
    "EndpointConnectionError",
    "ConnectTimeoutError",
    "ProxyConnectionError",
    "NewConnectionError",
    "NameResolutionError",
    "ProxyError",
}


def botocore(module: str) -> list[Hook]:
    return [Hook(module, "URLLib3Session.send", _send)]


def requests(module: str) -> list[Hook]:
    return [Hook(module, "HTTPAdapter.send", _send)]


def _send(wrapped: Any, _: Any, args: Any, kwargs: Any) -> Any:
    if (call := calls.begin(_route(*args, **kwargs))) is None:
        return wrapped(*args, **kwargs)
    with call.sending(_was_free):
        response = wrapped(*args, **kwargs)
    _meter_response(call, response)
    return response


@guarded
def _route(request: Any, *_: Any, **__: Any) -> Route | None:
    if request.method != "POST":
        return None
    return find_route(request.url, request.headers, request.body)


def _was_free(error: BaseException) -> bool:
    """Return whether the request was never sent. requests wraps urllib3's error twice."""
    inner = getattr(error.args[0], "reason", None) if error.args else None
    return type(inner or error).__name__ in _NEVER_SENT


@guarded
def _meter_response(call: ApiCall, response: Any) -> None:
    if not call.read_status(response.status_code, response.headers):
        return
    if isinstance(response._content, bytes):  # botocore has read it already
        call.feed(response._content)
        call.close()
    else:
        response.raw = _MeteredBody(response.raw, call)


class _MeteredBody(wrapt.ObjectProxy):  # type: ignore[type-arg]
    """Passes a response's bytes to its `ApiCall`, as the program reads them."""

    def __init__(self, raw: Any, call: ApiCall) -> None:
        super().__init__(raw)
        self._self_call = call

    def stream(self, *args: Any, **kwargs: Any) -> Iterator[bytes]:
        try:
            for data in self.__wrapped__.stream(*args, **kwargs):
                self._self_call.feed(data)
                yield data
        except Exception as error:
            self._self_call.fail(error)
            raise
        self._self_call.close()

    def read(self, amt: int | None = None, *args: Any, **kwargs: Any) -> Any:
        data = self.__wrapped__.read(amt, *args, **kwargs)
        self._self_call.feed(data)
        if amt is None or len(data) < amt:
            self._self_call.close()
        return data

    def close(self) -> None:
        self._self_call.close()
        self.__wrapped__.close()
