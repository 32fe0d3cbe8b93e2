"""Listens in on the transport between the SDK and one CLI process."""

import time
from collections import deque
from collections.abc import AsyncIterable, AsyncIterator
from typing import Any

import anyio

from agent_spend._base.cancellation import is_cancellation
from agent_spend._base.json_lines import parse
from agent_spend._base.wire import obj
from agent_spend._contract.decoder import Channel, Connect, Exit, Send
from agent_spend._model.events import Ended
from agent_spend._model.record import Outcome
from agent_spend._model.refusal import BudgetExceeded
from agent_spend._runtimes.claude.brake import Brake, answers_interrupt, error_message
from agent_spend._runtimes.claude.decoder import ClaudeDecoder
from agent_spend._runtimes.claude.plan import is_prompt
from agent_spend._runtimes.claude.start import Start


class Connection:
    """It is made before the process, so that a first prompt can be refused at no cost, and so that
    a process that fails to start still leaves a span."""

    def __init__(self, connect: Connect, start: Start) -> None:
        self._start = start
        self._brake = Brake(lambda: self._channel.post(self._channel.decoder.interrupting))
        self._channel: Channel[ClaudeDecoder] = connect(
            lambda host: ClaudeDecoder(host, self._start, self._brake)
        )
        self._admitted: deque[Send] = deque()  # sends whose prompt is not yet written
        self._transport: Any = None
        self._shadowed: dict[str, object] = {}
        self._failure: Exception | None = None
        self._refused: BudgetExceeded | None = None  # it has ended a stream of prompts

    def attach(self, transport: Any, start: Start) -> None:
        """A transport can be of any class, so its own methods are shadowed until it closes."""
        self._start = start
        self._brake.attach(transport)
        self._write, self._close = transport.write, transport.close
        self._read = transport.read_messages
        shadows = {"write": self.write, "read_messages": self.read_messages, "close": self.close}
        self._shadowed = {name: vars(transport).get(name) for name in shadows}
        self._transport = transport
        vars(transport).update(shadows)
        self._channel.post(self._channel.decoder.launched, start)

    @property
    def is_attached(self) -> bool:
        return self._transport is not None

    async def settled(self) -> None:
        with anyio.CancelScope(shield=True):
            await self._channel.settled()

    # Prompts

    async def admit(self) -> None:
        """Begin the send of the next prompt. Raises `BudgetExceeded`."""
        channel, start = self._channel, self._start
        session_id = channel.session_id or start.session_id
        send = await channel.begin_async("claude", session_id, agent_name=start.agent_name)
        self._admitted.append(send)

    async def admit_each(self, prompts: AsyncIterable[Any]) -> AsyncIterator[Any]:
        """Ends a stream of prompts at a refusal, which the SDK's own task would swallow."""
        async for prompt in prompts:
            if is_prompt(obj(prompt)):
                try:
                    await self.admit()
                except BudgetExceeded as refusal:
                    self._refused = refusal
                    return
            yield prompt

    async def write(self, data: str) -> Any:
        line = parse(data) if isinstance(data, str) else None
        if line is None or not is_prompt(line):
            return await self._write(data)
        if not self._admitted:
            await self.admit()
        channel, send = self._channel, self._admitted.popleft()
        channel.post(channel.decoder.prompted, send, line, time.time_ns())
        self._brake.prompted()
        try:
            return await self._write(data)
        except Exception as error:
            channel.post(channel.decoder.withdrawn, send, _ending(error))
            await self.settled()
            raise

    def _end_unsent(self, error: BaseException | None) -> None:
        while self._admitted:
            ended = _ending(error)
            self._channel.post(self._channel.decoder.unsent, self._admitted.popleft(), ended)

    async def never_started(self, error: BaseException | None) -> None:
        """If there is no error, the SDK went on in a way that we do not know."""
        if error is None:
            self._channel.close(Exit("passed"))
        else:
            self._end_unsent(error)
        if error is not None and is_cancellation(error):
            self._channel.wait()
        else:
            await self.settled()

    # The stream

    async def read_messages(self) -> AsyncIterator[Any]:
        channel = self._channel
        try:
            async for line in self._read():
                kind = obj(line).get("type")
                if kind == "result":
                    channel.post(channel.decoder.received, line, time.time_ns())
                elif kind == "control_response" and answers_interrupt(line):
                    channel.post(channel.decoder.interrupted, time.time_ns())
                else:
                    channel.offer(channel.decoder.received, obj(line), time.time_ns())
                    yield line
                    continue
                await self.settled()
                # A reader goes no further than a result, so the error must take its place.
                yield self._brake.take_error() or line
        except Exception as error:
            self._failure = error
            if not (hasattr(error, "exit_code") or self._brake.has_closed):
                raise  # the process is still at work
        channel.close(self._exit("died"))
        await self.settled()
        if stopped := self._brake.take_error():
            yield stopped
        elif self._refused is not None:
            yield error_message(self._refused)
        if self._failure is not None:
            raise self._failure

    async def close(self) -> Any:
        """The CLI goes on spending until this returns, with nobody reading its output."""
        self._detach()
        outcome: Outcome = "died" if self._failure else "cancelled"
        try:
            closed = await self._close()
        except BaseException:
            self._channel.close(self._exit(outcome))
            self._channel.wait()
            raise
        self._channel.close(self._exit(outcome))
        await self.settled()
        return closed

    def _detach(self) -> None:
        while self._shadowed:
            name, own = self._shadowed.popitem()
            if own is None:
                vars(self._transport).pop(name, None)
            else:
                vars(self._transport)[name] = own
        self._end_unsent(self._failure)

    def _exit(self, outcome: Outcome) -> Exit:
        error_type = type(self._failure).__qualname__ if self._failure else None
        return Exit(outcome, error_type, getattr(self._failure, "exit_code", None))


def _ending(error: BaseException | None) -> Ended:
    if error is None or is_cancellation(error):
        return Ended("cancelled", None, time.time_ns())
    return Ended("died", type(error).__qualname__, time.time_ns())
