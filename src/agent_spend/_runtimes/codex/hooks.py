"""Hooks for `openai-codex`. Its sync and async APIs share one client, whose messages we watch.

A send lasts from its request until Codex has finished the turn, whether or not anyone reads it.
In the async API all of these run on the SDK's threads, never on the event loop.
"""

import time
from collections.abc import Sequence
from typing import Any
from weakref import WeakKeyDictionary

from opentelemetry.context import get_current

from agent_spend._base.guard import guarded
from agent_spend._base.recent import Recent
from agent_spend._base.wire import obj, text
from agent_spend._contract.decoder import Channel, Connect, Exit, Send
from agent_spend._contract.runtime import Hook
from agent_spend._model.refusal import BudgetExceeded
from agent_spend._runtimes.codex.app_server import SENDS, Call, Connection, matters, turn_named_in
from agent_spend._runtimes.codex.control import Control
from agent_spend._runtimes.codex.usage import NAME

_MAX_TURNS = 1000
_STOP_SECONDS = 15.0
"""Longer than it takes until force has ended every subagent."""
_GLANCE_SECONDS = 0.01


class _Link:
    """One client's channel, and the sends whose readers may have a refusal coming."""

    def __init__(self, channel: Channel[Connection]) -> None:
        self.channel = channel
        self.closing = False
        self._by_call: dict[str, Send] = {}
        self._by_turn: Recent[str, list[Send]] = Recent(_MAX_TURNS)

    @guarded
    def call(self, payload: object) -> Call | BudgetExceeded | None:
        message = obj(payload)
        call_id, method = text(message.get("id")), text(message.get("method"))
        if call_id is None or method is None:
            return None
        params = obj(message.get("params"))
        thread_id, send = text(params.get("threadId")), None
        if method in SENDS:
            try:
                send = self.channel.begin(NAME, thread_id)
            except BudgetExceeded as refusal:
                return refusal
            if send.can_be_stopped:
                self._by_call[call_id] = send
        tier = text(params.get("serviceTierForTurn"))
        call = Call(call_id, method, thread_id, tier, get_current(), send)
        self.channel.post(self.channel.decoder.called, call)
        return call

    @guarded
    def not_written(self, call: Call) -> None:
        self._by_call.pop(call.id, None)
        self.channel.post(self.channel.decoder.rejected, call.id, time.time_ns())

    @guarded
    def take(self, message: object) -> None:
        if not isinstance(message, dict) or not matters(message):
            return
        method = message.get("method")
        send = None if method else self._by_call.pop(text(message.get("id")) or "", None)
        if send and (turn_id := turn_named_in(message)):
            self._by_turn.put(turn_id, [*self._by_turn.get(turn_id, ()), send])
        vital = method in (None, "turn/started", "turn/completed", "thread/closed")
        pass_on = self.channel.post if vital else self.channel.offer
        pass_on(self.channel.decoder.received, message, time.time_ns())

    @guarded
    def settle(self, subscription: object = None) -> BudgetExceeded | None:
        """Wait for the books. The refusal, if a budget has stopped the subscription's turn."""
        self.channel.wait()
        turn_id = getattr(getattr(subscription, "_state", None), "id", "")
        stopped = next((send for send in self._by_turn.get(turn_id, ()) if send.refusal), None)
        if stopped is None:
            return None
        deadline = time.monotonic() + _STOP_SECONDS
        while not stopped.ended and time.monotonic() < deadline:  # its subagents end a bit later
            time.sleep(_GLANCE_SECONDS)
        self.channel.wait()
        return stopped.refusal


class Hooks:
    def __init__(self, connect: Connect) -> None:
        self._connect = connect
        self._links: WeakKeyDictionary[object, _Link] = WeakKeyDictionary()
        """By the client's router, which is all that a turn's subscription knows of it."""

    def all(self) -> Sequence[Hook]:
        return (
            Hook("openai_codex.client", "CodexClient._write_message", self._write_message),
            Hook("openai_codex.client", "CodexClient._read_message", self._read_message),
            Hook("openai_codex.client", "CodexClient.close", self._close),
            Hook("openai_codex.client", "CodexClient._request_raw", self._request),
            Hook("openai_codex._message_router", "_TurnSubscription.next", self._next_event),
        )

    @guarded
    def _link(self, client: Any) -> _Link:
        if (link := self._links.get(client._router)) is None:
            control = Control(client)
            made = _Link(self._connect(lambda host: Connection(host, control)))
            link = self._links.setdefault(client._router, made)
        return link

    @guarded
    def _settle(self, waiter: Any) -> BudgetExceeded | None:
        """A caller learns of a send's end once it is booked, so phases and budgets include it."""
        link = self._links.get(waiter._router)
        return link.settle(waiter) if link else None

    def _write_message(self, wrapped: Any, client: Any, args: Any, kwargs: Any) -> Any:
        link = self._link(client)
        call = link.call(args[0] if args else kwargs.get("payload")) if link else None
        if isinstance(call, BudgetExceeded):
            raise call
        try:
            return wrapped(*args, **kwargs)
        except Exception:
            if link and call:
                link.not_written(call)
            raise

    def _read_message(self, wrapped: Any, client: Any, args: Any, kwargs: Any) -> Any:
        try:
            message = wrapped(*args, **kwargs)
        except Exception:
            if (link := self._link(client)) and not link.closing:
                link.channel.close(Exit("died"))
            raise
        if link := self._link(client):
            link.take(message)
        return message

    def _close(self, wrapped: Any, client: Any, args: Any, kwargs: Any) -> Any:
        """Running turns are ended only once Codex has exited, when their rollouts are whole."""
        if (link := self._link(client)) is None:
            return wrapped(*args, **kwargs)
        link.closing = True
        try:
            return wrapped(*args, **kwargs)
        finally:
            link.channel.close(Exit("cancelled"))
            link.closing = False
            link.settle()

    def _request(self, wrapped: Any, client: Any, args: Any, kwargs: Any) -> Any:
        try:
            return wrapped(*args, **kwargs)
        except Exception:
            self._settle(client)
            raise

    def _next_event(self, wrapped: Any, subscription: Any, args: Any, kwargs: Any) -> Any:
        try:
            event = wrapped(*args, **kwargs)
        except Exception as error:
            if refusal := self._settle(subscription):  # it took force
                raise refusal from error
            raise
        completed = getattr(event, "method", None) == "turn/completed"
        if completed and (refusal := self._settle(subscription)):
            raise refusal
        return event
