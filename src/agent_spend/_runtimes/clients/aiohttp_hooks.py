"""Hooks aiohttp, which Google's client and aiobotocore use for their async calls."""

from collections import deque
from typing import Any

from agent_spend._runtimes.clients import calls
from agent_spend._runtimes.clients.calls import ApiCall
from agent_spend._runtimes.clients.routes import Route, find_route
from agent_spend.plugin import Hook
from agent_spend.plugin.tools import guarded

_NEVER_SENT = {"ClientConnectorError", "ConnectionTimeoutError", "InvalidURL"}


def hooks(module: str) -> list[Hook]:
    return [Hook(module, "ClientSession._request", _request)]


def _request(wrapped: Any, session: Any, args: Any, kwargs: Any) -> Any:
    async def send() -> Any:
        if (call := await calls.begin_async(route)) is None:
            return await wrapped(*args, **kwargs)
        with call.sending(_was_free):
            response = await wrapped(*args, **kwargs)
        _meter_response(call, response)
        return response

    route = _route(session, *args, **kwargs)
    return wrapped(*args, **kwargs) if route is None else send()


@guarded
def _route(session: Any, /, method: str, str_or_url: Any, **options: Any) -> Route | None:
    if method.upper() != "POST":
        return None
    given = {**session.headers, **dict(options.get("headers") or ())}
    headers = {name.lower(): value for name, value in given.items()}
    url = str(str_or_url)
    if "://" not in url:
        url = str(session._build_url(url))
    return find_route(url, headers, options.get("json") or options.get("data"))


def _was_free(error: BaseException) -> bool:
    """Return whether a request that raised an error cost nothing.

    With `raise_for_status`, a reply that is an error arrives as an exception.
    """
    status = getattr(error, "status", 0)
    is_refused = status >= 400 and status not in calls.GATEWAY_TIMEOUTS
    return is_refused or any(kind.__name__ in _NEVER_SENT for kind in type(error).__mro__)


@guarded
def _meter_response(call: ApiCall, response: Any) -> None:
    if not call.read_status(response.status, response.headers):
        return
    for data in (arrived := response.content._buffer):
        call.feed(data)
    if response.connection is None:  # the whole body came with the headers
        call.close()
    else:
        response.content._buffer = _MeteredBuffer(arrived, call)
        response.connection.add_callback(call.close)


class _MeteredBuffer(deque[bytes]):
    """Replaces the queue in which a response's decoded bytes wait for the program."""

    def __init__(self, arrived: deque[bytes], call: ApiCall) -> None:
        super().__init__(arrived)
        self._call = call

    def append(self, data: bytes, /) -> None:
        self._call.feed(data)
        super().append(data)
