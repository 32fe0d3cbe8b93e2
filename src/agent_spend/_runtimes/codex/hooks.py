"""Hooks into `openai-codex`. Its sync and async APIs share one client, whose messages we read.

A send lasts from its request until Codex has finished the turn, whether or not anyone reads it.
In the async API all of these run on the SDK's threads, never on the event loop.
"""

import time
import uuid
from collections.abc import Sequence
from contextlib import suppress
from typing import Any
from weakref import WeakKeyDictionary, ref

from openai_codex.errors import TransportClosedError
from opentelemetry.context import get_current

from agent_spend._runtimes.codex.command import NAME
from agent_spend._runtimes.codex.stream import SENDS, VITAL, Call, ServerDecoder, matters
from agent_spend.plugin import BudgetExceeded, Exit, Hook, OpenSend, connect
from agent_spend.plugin.tools import Json, Recent, guarded, obj, text

_MAX_TURNS = 1000
_STOP_SECONDS = 15.0
"""This is longer than it takes until the app-server is killed, with all its subagents."""
_POLL_SECONDS = 0.01


class _Link:
    """Connects one client to its decoder, and remembers the sends that a budget may stop."""

    def __init__(self, client: Any) -> None:
        self._client = ref(client)
        self.channel = connect(lambda host: ServerDecoder(host, self))
        self.closing = False
        self._stoppable: Recent[str, list[OpenSend]] = Recent(_MAX_TURNS)  # by turn

    def accepted(self, turn_id: str, send: OpenSend) -> None:
        if send.can_be_stopped:
            self._stoppable.put(turn_id, [*self._stoppable.get(turn_id, ()), send])

    def request(self, method: str, params: Json) -> None:
        """Send a request and do not wait for its reply, since Codex may never give one."""
        if (client := self._client()) is not None:
            with suppress(TransportClosedError, OSError, ValueError):  # it has closed since
                client._write_message({"id": str(uuid.uuid4()), "method": method, "params": params})

    def kill(self) -> None:
        if process := getattr(self._client(), "_proc", None):
            process.kill()

    @guarded
    def call(self, payload: object) -> Call | BudgetExceeded | None:
        message = obj(payload)
        call_id, method = text(message.get("id")), text(message.get("method"))
        if call_id is None or method is None:
            return None
        params = obj(message.get("params"))
        thread_id, tier = text(params.get("threadId")), text(params.get("serviceTierForTurn"))
        try:
            send = self.channel.begin(NAME, thread_id) if method in SENDS else None
        except BudgetExceeded as refusal:
            return refusal
        call = Call(call_id, method, thread_id, tier, get_current(), send)
        self.channel.post(self.channel.decoder.called, call)
        return call

    @guarded
    def not_written(self, call: Call) -> None:
        self.channel.post(self.channel.decoder.rejected, call.id, time.time_ns())

    @guarded
    def take(self, message: object) -> None:
        if isinstance(message, dict) and matters(message):
            pass_on = self.channel.post if message.get("method") in VITAL else self.channel.offer
            pass_on(self.channel.decoder.received, message, time.time_ns())

    @guarded
    def wait_for_end(self, subscription: object = None) -> BudgetExceeded | None:
        """Wait until all is recorded. Return the refusal if a budget has stopped the turn."""
        self.channel.wait()
        turn_id = getattr(getattr(subscription, "_state", None), "id", "")
        stopped = next((send for send in self._stoppable.get(turn_id, ()) if send.refusal), None)
        if stopped is None:
            return None
        deadline = time.monotonic() + _STOP_SECONDS
        while not stopped.ended and time.monotonic() < deadline:  # its subagents end a bit later
            time.sleep(_POLL_SECONDS)
        self.channel.wait()
        return stopped.refusal


_links: WeakKeyDictionary[object, _Link] = WeakKeyDictionary()
"""The key is the client's router, which is all that a turn's subscription knows of the client."""


def hooks() -> Sequence[Hook]:
    return (
        Hook("openai_codex.client", "CodexClient._write_message", _write_message),
        Hook("openai_codex.client", "CodexClient._read_message", _read_message),
        Hook("openai_codex.client", "CodexClient.close", _close),
        Hook("openai_codex.client", "CodexClient._request_raw", _request),
        Hook("openai_codex._message_router", "_TurnSubscription.next", _next_event),
    )


@guarded
def _link(client: Any) -> _Link:
    return _links.get(client._router) or _links.setdefault(client._router, _Link(client))


@guarded
def _wait_for_end(waiter: Any) -> BudgetExceeded | None:
    """Hold a caller back until its send is recorded, so that phases and budgets include it."""
    link = _links.get(waiter._router)
    return link.wait_for_end(waiter) if link else None


def _write_message(wrapped: Any, client: Any, args: Any, kwargs: Any) -> Any:
    link = _link(client)
    call = link.call(args[0] if args else kwargs.get("payload")) if link else None
    if isinstance(call, BudgetExceeded):
        raise call
    try:
        return wrapped(*args, **kwargs)
    except Exception:
        if link and call:
            link.not_written(call)
        raise


def _read_message(wrapped: Any, client: Any, args: Any, kwargs: Any) -> Any:
    try:
        message = wrapped(*args, **kwargs)
    except Exception:
        if (link := _link(client)) and not link.closing:
            link.channel.close(Exit("died"))
        raise
    if link := _link(client):
        link.take(message)
    return message


def _close(wrapped: Any, client: Any, args: Any, kwargs: Any) -> Any:
    """End the running turns once Codex has exited, because their rollouts are whole then."""
    if (link := _link(client)) is None:
        return wrapped(*args, **kwargs)
    link.closing = True
    try:
        return wrapped(*args, **kwargs)
    finally:
        link.channel.close(Exit("cancelled"))
        link.closing = False
        link.wait_for_end()


def _request(wrapped: Any, client: Any, args: Any, kwargs: Any) -> Any:
    try:
        return wrapped(*args, **kwargs)
    except Exception:
        _wait_for_end(client)
        raise


def _next_event(wrapped: Any, subscription: Any, args: Any, kwargs: Any) -> Any:
    try:
        event = wrapped(*args, **kwargs)
    except Exception as error:
        if refusal := _wait_for_end(subscription):  # the app-server was killed
            raise refusal from error
        raise
    completed = getattr(event, "method", None) == "turn/completed"
    if completed and (refusal := _wait_for_end(subscription)):
        raise refusal
    return event
