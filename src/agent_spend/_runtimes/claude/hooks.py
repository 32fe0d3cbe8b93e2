"""Hooks the Claude Agent SDK.

`query()` and `ClaudeSDKClient` both hand their transport to a `Query`, so that is where a
`Connection` is attached. A send lasts from its prompt to the result that answers it.
"""

import os
import time
from collections import ChainMap
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable, Sequence
from contextvars import ContextVar
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

from agent_spend._base.finalisers import restore
from agent_spend._base.guard import guarded
from agent_spend._base.wire import obj, text
from agent_spend._contract.decoder import Connect
from agent_spend._contract.runtime import Hook
from agent_spend._model.refusal import BudgetExceeded
from agent_spend._runtimes.claude.brake import is_built_in
from agent_spend._runtimes.claude.connection import Connection
from agent_spend._runtimes.claude.start import Start

_Args = tuple[Any, ...]
_Keywords = dict[str, Any]


class _Opening(NamedTuple):
    """Goes from an entry point to its `Query`."""

    options: Any = None
    connection: Connection | None = None


_opening: ContextVar[_Opening | None] = ContextVar("agent_spend.claude", default=None)
_connections: WeakKeyDictionary[Any, Connection] = WeakKeyDictionary()


def hooks(connect: Connect) -> Sequence[Hook]:
    internal = "claude_agent_sdk._internal"
    return (
        Hook(f"{internal}.client", "InternalClient.process_query", partial(_query, connect)),
        Hook("claude_agent_sdk.client", "ClaudeSDKClient.connect", partial(_client, connect)),
        Hook(f"{internal}.query", "Query.start", partial(_begin, connect)),
        Hook(f"{internal}.query", "Query.stream_input", _stream_input),
        Hook(f"{internal}.query", "Query.receive_messages", _receive),
    )


def _start(options: Any) -> Start:
    extra = obj(getattr(options, "extra_args", None))
    resume_id = text(getattr(options, "resume", None) or extra.get("resume"))
    continued = getattr(options, "continue_conversation", False) or "continue" in extra
    return Start(
        ChainMap(obj(getattr(options, "env", None)), os.environ),
        str(Path(getattr(options, "cwd", None) or "").absolute()),
        time.time_ns(),
        resumed=bool(resume_id or continued),
        resume_id=resume_id,
        fork=bool(getattr(options, "fork_session", False)) or "fork-session" in extra,
        new_id=text(getattr(options, "session_id", None) or extra.get("session-id")),
        agent_name=text(extra.get("agent")),
    )


@guarded
def _connection(connect: Connect, options: Any) -> Connection:
    return Connection(connect, _start(options))


async def _open(
    connect: Connect, options: Any, prompt: object, opening: Callable[[], Awaitable[Any]]
) -> Any:
    connection = _connection(connect, options) if isinstance(prompt, str) else None
    if connection is not None:
        await connection.admit()
    token, failure = _opening.set(_Opening(options, connection)), None
    try:
        return await opening()
    except BaseException as error:
        failure = error
        raise
    finally:
        restore(token)
        if connection is not None and not connection.is_attached:
            await connection.never_started(failure)


class _Messages:
    """`query()`'s generator. Only its first step, which connects, is of interest."""

    def __init__(
        self, inner: AsyncGenerator[Any, Any], first: Callable[[], Awaitable[Any]]
    ) -> None:
        self._inner, self._next = inner, first

    def __aiter__(self) -> "_Messages":
        return self

    def __anext__(self) -> Awaitable[Any]:
        step, self._next = self._next, self._inner.__anext__
        return step()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._inner, name)


def _query(connect: Connect, wrapped: Any, _: Any, args: _Args, kwargs: _Keywords) -> Any:
    given = dict(zip(("prompt", "options"), args, strict=False)) | kwargs
    inner = wrapped(*args, **kwargs)
    first = partial(_open, connect, given.get("options"), given.get("prompt"), inner.__anext__)
    return _Messages(inner, first)


def _client(connect: Connect, wrapped: Any, client: Any, args: _Args, kwargs: _Keywords) -> Any:
    options, prompt = getattr(client, "options", None), args[0] if args else kwargs.get("prompt")
    return _open(connect, options, prompt, partial(wrapped, *args, **kwargs))


async def _begin(connect: Connect, wrapped: Any, query: Any, args: _Args, kwargs: _Keywords) -> Any:
    if query not in _connections:
        _attach(connect, query)
    return await wrapped(*args, **kwargs)


@guarded
def _attach(connect: Connect, query: Any) -> None:
    options, connection = _opening.get() or _Opening()
    if is_built_in(query.transport):  # it has the options as rewritten for a session store
        options = getattr(query.transport, "_options", options)
    start = _start(options)
    if connection is None or connection.is_attached:
        connection = Connection(connect, start)
    connection.attach(query.transport, start)
    _connections[query] = connection


def _stream_input(wrapped: Any, query: Any, args: _Args, kwargs: _Keywords) -> Any:
    if args and (connection := _connections.get(query)) is not None:
        args = (connection.admit_each(args[0]), *args[1:])
    return wrapped(*args, **kwargs)


async def _receive(wrapped: Any, _: Any, args: _Args, kwargs: _Keywords) -> AsyncIterator[Any]:
    """SDK 0.2.130 wraps whatever its reader raises in a plain `Exception`."""
    try:
        async for message in wrapped(*args, **kwargs):
            yield message
    except Exception as error:
        if error.args and isinstance(error.args[0], BudgetExceeded):
            raise error.args[0] from None
        raise
