"""Provides `send` and `wrap`, with which users meter an agent of their own."""

import inspect
import sys
from collections.abc import Callable
from typing import Any

from opentelemetry.context import get_current

from agent_spend._api.adapter_send import AdapterSend
from agent_spend._api.block import Block
from agent_spend._api.calls import observe_call
from agent_spend._base.labels import check_name
from agent_spend._base.wrappers import Wrapper
from agent_spend._contract.decoder import Decoder
from agent_spend._engine import lifecycle
from agent_spend._engine.groups import Enclosure
from agent_spend._engine.scope import scope_of, with_scope
from agent_spend._engine.send import Send
from agent_spend._model.usage import Usage
from agent_spend._sources.channels import connect

_GENERATOR = inspect.CO_GENERATOR | inspect.CO_ASYNC_GENERATOR


class send(Block[AdapterSend]):
    """Meters the block as one send.

        with agent_spend.send("acme", session_id=session) as send:
            send.report(Usage(session_cost_usd=1.25))

    Pass `resumed=True` for a session that may have spent money that the ledger never saw.
    If other sends run inside this one, `includes_nested` says whether its reports include them.
    """

    def __init__(
        self,
        runtime: str,
        *,
        session_id: str | None = None,
        resumed: bool = False,
        agent_name: str | None = None,
        includes_nested: bool | None = None,
    ) -> None:
        super().__init__()
        self._runtime = check_name("runtime", runtime)
        self._session_id = None if session_id is None else check_name("session_id", session_id)
        self._agent_name = None if agent_name is None else check_name("agent_name", agent_name)
        if not isinstance(resumed, bool):
            raise TypeError(f"resumed must be True or False, not {resumed!r}")
        if not isinstance(includes_nested, bool | None):
            raise TypeError(f"includes_nested must be True or False, not {includes_nested!r}")
        self._resumed = resumed
        self._includes_nested = includes_nested
        self._in_generator = bool(sys._getframe(1).f_code.co_flags & _GENERATOR)
        self._usage: Callable[[Any], Usage | None] | None = None

    def _start(self) -> AdapterSend:
        channel = connect(lambda _: Decoder())
        begun = channel.begin(
            self._runtime,
            self._session_id,
            agent_name=self._agent_name,
            enclosure=self._enclosure(),
        )
        return self._activity(AdapterSend(channel, begun, self._session_id, self._resumed), begun)

    async def _start_async(self) -> AdapterSend:
        channel = connect(lambda _: Decoder())
        begun = await channel.begin_async(
            self._runtime,
            self._session_id,
            agent_name=self._agent_name,
            enclosure=self._enclosure(),
        )
        return self._activity(AdapterSend(channel, begun, self._session_id, self._resumed), begun)

    def _enclosure(self) -> Enclosure | None:
        if self._includes_nested is False:
            return None
        return Enclosure(certain=self._includes_nested is True)

    def _activity(self, activity: AdapterSend, begun: Send) -> AdapterSend:
        scope = scope_of(get_current())
        around = (enclosure for enclosure in scope.enclosures if not enclosure.closed)
        inside = scope._replace(
            enclosures=(*around, *filter(None, [begun.enclosure])),
            adapters=(*(outer for outer in scope.adapters if not outer.ended), begun),
        )
        # A span that is current at a `yield` leaks to the consumer.
        activity.context = with_scope(begun.parent if self._in_generator else begun.context, inside)
        activity.usage = self._usage
        return activity


class _Metered(Wrapper):
    """Marks a function that `wrap` has wrapped."""


def wrap(
    owner: object,
    name: str,
    *,
    runtime: str,
    usage: Callable[[Any], Usage | None],
    agent_name: str | None = None,
    includes_nested: bool | None = None,
) -> None:
    """Meter every call of a class's, a module's or an object's function as one send.

    `usage` gets the result, or each item that a generator yields. Wrapping again replaces it.
    """
    block = send(runtime, agent_name=agent_name, includes_nested=includes_nested)
    if not callable(usage) or inspect.iscoroutinefunction(usage):
        raise TypeError("usage must be a plain function that returns a Usage or None")
    block._usage = usage
    original = getattr(owner, check_name("name", name))
    if not callable(original) or inspect.isclass(original):
        raise TypeError(f"{name!r} of {owner!r} is not a function")
    if inspect.isclass(owner):  # as it stands in the class, be it a class or a static method
        original = inspect.getattr_static(owner, name)
    if type(original) is _Metered or type(getattr(original, "_self_parent", None)) is _Metered:
        original = original.__wrapped__

    def wrapper(wrapped: Any, _: Any, args: Any, kwargs: Any) -> Any:
        return observe_call(block, wrapped, args, kwargs)

    setattr(owner, name, _Metered(original, wrapper))
    lifecycle.watch_sigterm()  # the first send may come on another thread, which cannot
