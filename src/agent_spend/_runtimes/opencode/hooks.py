"""Hooks into PyPI's `opencode-ai`.

Every call passes through the client's `request`, retries included. The resources' own methods would
not do: `with_raw_response` and `with_streaming_response` keep the ones that they first saw.
"""

import re
import time
from collections.abc import Awaitable, Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

import httpx
from opentelemetry.instrumentation.utils import suppress_instrumentation

from agent_spend._runtimes.opencode import NAME
from agent_spend._runtimes.opencode.calls import CallMeter, Ending
from agent_spend._runtimes.opencode.server import Ask, Server
from agent_spend.plugin import Channel, Ended, Hook, OpenSend, connect
from agent_spend.plugin.tools import (
    Json,
    Recent,
    guarded,
    installed_version,
    obj,
    parse,
    text,
    warn_once,
)

_SENDS = re.compile(r"/?session/([^/?]+)/(message|summarize|init|command|prompt_async)(?:\?.*)?")
_MAX_SESSIONS = 1000


@dataclass
class _Call:
    channel: Channel[CallMeter]
    session_id: str
    server: Server
    waits: bool
    """The answer comes when the work is done."""
    result: object = None
    error: BaseException | None = None

    @property
    def is_cancelled(self) -> bool:
        """Whether its task was cancelled, or Ctrl-C was pressed."""
        return not isinstance(self.error, Exception | None)

    @contextmanager
    def metered(self, send: OpenSend) -> Iterator[None]:
        meter = self.channel.decoder
        self.channel.post(meter.began, send, self.server)
        try:
            with send.current():
                yield
        except BaseException as error:
            self.error = error
            raise
        finally:
            self.channel.post(meter.returned, send, self._ending(time.time_ns()))

    def _ending(self, at_ns: int) -> Ending:
        if self.error is None:
            return Ending(Ended("passed", None, at_ns), not self.waits, reply=_reply(self.result))
        if self.is_cancelled:
            return Ending(Ended("cancelled", None, at_ns), goes_on=True)
        name, response = type(self.error).__qualname__, getattr(self.error, "response", None)
        if not isinstance(response, httpx.Response):
            return Ending(Ended("died", name, at_ns), goes_on=True)
        retried = response.request.headers.get("x-stainless-retry-count", "0") != "0"
        return Ending(
            Ended("failed", name, at_ns),
            # Any other server error is a gateway's, which may have given up on a busy server.
            goes_on=response.status_code > 500,
            refused=response.is_client_error and not retried,
        )


def hooks() -> Sequence[Hook]:
    # One channel for each session, so that a server that hangs holds up no other's sends.
    channels: Recent[str, Channel[CallMeter]] = Recent(_MAX_SESSIONS)

    @guarded
    def recognise(client: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> _Call | None:
        options = args[1] if len(args) > 1 else kwargs.get("options")
        try:
            method, url, params, headers = (
                getattr(options, name) for name in ("method", "url", "params", "headers")
            )
        except AttributeError as missing:
            message = "opencode is not metered: opencode-ai %s has no request option %r"
            version = installed_version("opencode-ai")
            warn_once(("hooks", "opencode"), message, version, missing.name)
            return None
        match = _SENDS.fullmatch(url) if method.lower() == "post" else None
        if match is None or (session_id := text(match[1])) is None:
            return None
        channel = channels.get(session_id) or channels.setdefault(
            session_id, connect(lambda host: CallMeter(host, session_id))
        )
        channels.put(session_id, channel)
        params = {**httpx.URL(url).params, **(params or {})}
        server = partial(_connect, client, params, dict(headers or {}))
        return _Call(channel, session_id, server, waits=match[2] != "prompt_async")

    def hook(name: str, meter: Callable[[_Call, Callable[[], Any]], Any]) -> Hook:
        def request(wrapped: Any, client: Any, args: tuple[Any, ...], kwargs: Json) -> Any:
            if (call := recognise(client, args, kwargs)) is None:
                return wrapped(*args, **kwargs)
            return meter(call, lambda: wrapped(*args, **kwargs))

        return Hook("opencode_ai._base_client", name, request)

    return hook("SyncAPIClient.request", _meter), hook("AsyncAPIClient.request", _meter_async)


def _meter(call: _Call, request: Callable[[], object]) -> object:
    send = call.channel.begin(NAME, call.session_id)
    try:
        with call.metered(send):
            call.result = request()
    finally:
        call.channel.wait()
        if send.refusal is not None and not call.is_cancelled:
            if (response := _response(call.result)) is not None:
                response.close()
            raise send.refusal from call.error
    return call.result


async def _meter_async(call: _Call, request: Callable[[], Awaitable[object]]) -> object:
    send = await call.channel.begin_async(NAME, call.session_id)
    try:
        with call.metered(send):
            call.result = await request()
    finally:
        if not call.is_cancelled:
            await call.channel.wait_async()
            if send.refusal is not None:
                if (response := _response(call.result)) is not None:
                    await response.aclose()
                raise send.refusal from call.error
    return call.result


def _response(result: object) -> httpx.Response | None:
    """Return the HTTP response under a raw or a streaming one."""
    response = getattr(result, "http_response", result)
    return response if isinstance(response, httpx.Response) else None


@guarded
def _reply(result: object) -> Json | None:
    """Return the reply's JSON. A streamed body is the caller's to read, so it stays unread."""
    if (response := _response(result)) is None:
        return dict(obj(getattr(result, "model_extra", result)))
    with suppress(httpx.ResponseNotRead):
        return parse(response.content)
    return None


@contextmanager
def _connect(
    client: Any, params: Mapping[str, Any], headers: Mapping[str, Any], seconds: float
) -> Iterator[Ask]:
    """Open a blocking connection of our own, with the settings of the caller's client and call.

    The caller's may belong to an event loop, be closed by now, or be taken up by the prompt.
    """
    theirs, deadline = client._client, time.monotonic() + seconds
    with ExitStack() as stack:
        # These requests are not the program's, and would each begin a trace.
        stack.enter_context(suppress_instrumentation())
        transport = theirs._transport_for_url(client.base_url)
        if type(transport) in (httpx.HTTPTransport, httpx.AsyncHTTPTransport):
            transport = stack.enter_context(_copy(transport._pool))
        elif not isinstance(transport, httpx.BaseTransport):  # it works only on its own loop
            transport = stack.enter_context(httpx.HTTPTransport())
        http = httpx.Client(
            base_url=client.base_url,
            transport=transport,
            auth=client.custom_auth or theirs.auth,
            headers=theirs.headers,
            cookies=theirs.cookies,
            follow_redirects=theirs.follow_redirects,
            event_hooks=theirs.event_hooks if isinstance(theirs, httpx.Client) else None,
        )
        http.headers.update(_given({**client.default_headers, **headers}))
        query = _given({**theirs.params, **client.default_query, **params})

        def ask(method: str, path: str, more: Mapping[str, str | int]) -> httpx.Response:
            if (timeout := deadline - time.monotonic()) <= 0:
                raise TimeoutError
            response = http.request(method, path, params={**query, **more}, timeout=timeout)
            return response.raise_for_status()

        yield ask


def _copy(pool: Any) -> httpx.HTTPTransport:
    proxy = None
    if url := getattr(pool, "_proxy_url", None):
        login = getattr(pool, "_proxy_auth", None)  # SOCKS; an HTTP proxy's is in its headers
        proxy = httpx.Proxy(
            bytes(url).decode(),
            auth=login and (login[0].decode(), login[1].decode()),
            headers=getattr(pool, "_proxy_headers", None),
            ssl_context=getattr(pool, "_proxy_ssl_context", None),
        )
    return httpx.HTTPTransport(verify=pool._ssl_context, uds=pool._uds, proxy=proxy)


def _given(values: Mapping[str, Any]) -> dict[str, Any]:
    """Drop the SDK's markers for a value that is left out."""
    return {key: value for key, value in values.items() if isinstance(value, str | int | float)}
