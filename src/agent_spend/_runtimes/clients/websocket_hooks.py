"""Hooks the client of `websockets`, on which OpenAI's client and Agents SDK call Responses.

Realtime audio sessions use it too. They cannot be priced, so each is reported as unmetered.
"""

import re
from collections import deque
from typing import Any
from weakref import WeakKeyDictionary

import msgspec

from agent_spend._runtimes.clients import calls, routes
from agent_spend._runtimes.clients.calls import ApiCall
from agent_spend._runtimes.clients.routes import Route
from agent_spend.plugin import Hook
from agent_spend.plugin.tools import guarded

_PATH = re.compile(r"/(responses|realtime)/?$|(BidiGenerateContent)")
_REALTIME_EVENTS = ("session.update", "response.create", "input_audio_buffer.append")


class _Message(msgspec.Struct):
    type: str | None = None
    model: str | None = None


_decode = msgspec.json.Decoder(_Message).decode

_waiting: WeakKeyDictionary[Any, deque[ApiCall]] = WeakKeyDictionary()
"""Each model connection's calls that have no answer yet, oldest first."""


def sync_hooks(module: str) -> list[Hook]:
    wrappers = {"send": _send, "recv": _receive, "close": _close}
    return [Hook(module, f"ClientConnection.{name}", it) for name, it in wrappers.items()]


def async_hooks(module: str) -> list[Hook]:
    wrappers = {"send": _send_async, "recv": _receive_async, "close": _close}
    return [Hook(module, f"ClientConnection.{name}", it) for name, it in wrappers.items()]


def _send(wrapped: Any, connection: Any, args: Any, kwargs: Any) -> Any:
    _wait_for_reply(connection, calls.begin(_route(connection, *args, **kwargs)))
    return wrapped(*args, **kwargs)


def _send_async(wrapped: Any, connection: Any, args: Any, kwargs: Any) -> Any:
    async def send() -> Any:
        _wait_for_reply(connection, await calls.begin_async(route))
        return await wrapped(*args, **kwargs)

    route = _route(connection, *args, **kwargs)
    return wrapped(*args, **kwargs) if route is None else send()


def _receive(wrapped: Any, connection: Any, args: Any, kwargs: Any) -> Any:
    message = wrapped(*args, **kwargs)
    _read(connection, message)
    return message


async def _receive_async(wrapped: Any, connection: Any, args: Any, kwargs: Any) -> Any:
    message = await wrapped(*args, **kwargs)
    _read(connection, message)
    return message


def _close(wrapped: Any, connection: Any, args: Any, kwargs: Any) -> Any:
    for call in _waiting.pop(connection, ()):
        call.close()
    return wrapped(*args, **kwargs)


@guarded
def _route(connection: Any, /, message: object, *_: Any, **__: Any) -> Route | None:
    request = connection.request
    if request is None or not (found := _PATH.search(path := request.path.partition("?")[0])):
        return None
    url = f"https://{request.headers.get('Host')}{path}"
    if found[1] == "responses":
        sent = _parse(message)
        return Route(routes.OPENAI, url, sent.model) if sent.type == "response.create" else None
    if connection in _waiting or not (found[2] or _parse(message).type in _REALTIME_EVENTS):
        return None
    return Route(routes.GEMINI if found[2] else routes.OPENAI, url, None, has_price=False)


def _wait_for_reply(connection: Any, call: ApiCall | None) -> None:
    if call is not None:
        waiting = _waiting.setdefault(connection, deque())
        if call.read_status(200, {}):
            waiting.append(call)


@guarded
def _read(connection: Any, message: str | bytes) -> None:
    if not (waiting := _waiting.get(connection)):
        return
    reply = waiting[0].reply
    reply.read_event(message.encode() if isinstance(message, str) else message)
    if reply.is_complete or (kind := _parse(message).type) == "response.failed":
        waiting.popleft().close()
    elif kind == "error":
        waiting.popleft().read_status(400, {})


def _parse(message: object) -> _Message:
    try:
        return _decode(message) if isinstance(message, str | bytes) else _Message()
    except (msgspec.DecodeError, UnicodeError):
        return _Message()
