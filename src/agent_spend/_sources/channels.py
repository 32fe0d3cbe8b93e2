"""Connects decoders to the engine, and the engine to the providers in use."""

from collections.abc import Callable
from typing import TypeVar

from agent_spend._base.values import Json
from agent_spend._contract.decoder import Decoder, Exit, Host, LineDecoder
from agent_spend._contract.runtime import Launch
from agent_spend._engine import lifecycle
from agent_spend._engine.channel import Channel
from agent_spend._engine.engine import Engine
from agent_spend._export import telemetry

D = TypeVar("D", bound=Decoder)


def engine() -> Engine:
    return lifecycle.engine(telemetry.current)


def connect(make: Callable[[Host], D]) -> Channel[D]:
    return Channel(make, telemetry.current)


class DecodedLines:
    """Passes a CLI's lines on to a decoder on the worker. It is a `Reader`."""

    def __init__(
        self,
        runtime: str,
        make: Callable[[Host], LineDecoder],
        launch: Launch,
        session_id: str | None,
        agent_name: str | None,
        is_prompt: Callable[[Json], bool] | None,
    ) -> None:
        self._runtime, self._session_id, self._agent_name = runtime, session_id, agent_name
        self._is_prompt = is_prompt
        self.channel = connect(make)
        if is_prompt is None:
            self._begin(None, launch.started_ns)

    def sent(self, message: Json, at_ns: int) -> None:
        if self._is_prompt is not None and self._is_prompt(message):
            self._begin(message, at_ns)

    def received(self, message: Json, at_ns: int) -> None:
        self.channel.offer(self.channel.decoder.received, message, at_ns)

    def skipped(self) -> None:
        self.channel.offer(self.channel.decoder.skipped)

    def close(self, exit_code: int | None, at_ns: int) -> None:
        self.channel.close(Exit("died", None, exit_code, at_ns))

    def _begin(self, prompt: Json | None, at_ns: int) -> None:
        """Begin a send. A launch cannot be refused here, because its process is running."""
        send = self.channel.begin(
            self._runtime,
            self.channel.session_id or self._session_id,
            agent_name=self._agent_name,
            started_ns=at_ns,
            refusable=prompt is not None,
        )
        self.channel.post(self.channel.decoder.prompted, send, prompt, at_ns)
