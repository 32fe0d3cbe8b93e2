"""Starts sends for a runtime: one at a time with `Send`, or from a decoder."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, TypeVar, get_args

from agent_spend._base.forks import between_forks
from agent_spend._contract.decoder import AgentProfile, Channel, Decoder, Host, LineDecoder
from agent_spend._contract.runtime import Launch, Plan, Reader, Runtime

if TYPE_CHECKING:
    from agent_spend._model.record import Outcome, Reason
    from agent_spend._model.usage import Usage

D = TypeVar("D", bound=Decoder)


class Send:
    """Meters a send that begins in one call and ends in another, in the context that is current.

    A `refusable` send has not reached the runtime yet, so a budget that is used up raises
    `BudgetExceeded` here. A `resumed` session may have spent money that the ledger never saw.
    """

    def __init__(
        self,
        runtime: str,
        *,
        session_id: str | None = None,
        resumed: bool = False,
        refusable: bool = False,
        started_ns: int | None = None,
        agent_name: str | None = None,
    ) -> None:
        with between_forks():
            from uuid import UUID

            from agent_spend._api.adapters import AdapterSend
            from agent_spend._base.labels import check_name
            from agent_spend._export import telemetry
            from agent_spend._model.usage import id_text

        if not isinstance(session_id, str | UUID | int | None):
            raise TypeError(f"session_id must be a string, not {type(session_id).__name__}")
        named, channel = id_text(session_id), telemetry.connect(lambda _: Decoder())
        send = channel.begin(
            check_name("runtime", runtime),
            named,
            agent_name=None if agent_name is None else check_name("agent_name", agent_name),
            started_ns=_check_time("started_ns", started_ns),
            refusable=refusable,
        )
        self._send = AdapterSend(channel, send, named, bool(resumed))

    def report(self, usage: "Usage") -> None:
        """Add what the runtime said, as often as needed.

        In an SDK's hook, this raises `BudgetExceeded` if a budget that stops sends is used up.
        """
        self._send.report(usage)

    def mark_unmetered(self, reason: "Reason" = "no_usage") -> None:
        """Say that some spend may be missing. What was reported stays, as a lower bound."""
        from agent_spend._model.record import Reason

        self._send.flag(_check_choice("a reason", reason, Reason))

    def end(self, outcome: "Outcome", *, ended_ns: int | None = None) -> None:
        """Export the send. One that died or was cancelled is unmetered. The first call counts."""
        from agent_spend._model.record import Outcome

        outcome = _check_choice("an outcome", outcome, Outcome)
        self._send.end(outcome, at_ns=_check_time("ended_ns", ended_ns))
        self._send.wait()


def connect(make: Callable[[Host], D]) -> Channel[D]:
    """Open a channel to a new decoder. `make` is called at once, so it must read no file."""
    with between_forks():
        from agent_spend._export import telemetry

    return telemetry.connect(make)


def decoder_plan(
    runtime: str,
    launch: Launch,
    make: Callable[[Host], LineDecoder],
    *,
    agent_name: str | None = None,
    is_prompt: Callable[[dict[str, Any]], bool] | None = None,
    **fields: Any,
) -> Plan:
    """Return a plan whose lines go to a decoder. `fields` are the other fields of `Plan`.

    Give `is_prompt` if prompts arrive as JSON lines on stdin. Otherwise the launch is one send.
    """

    def reader() -> Reader:
        from agent_spend._sources.lines import DecodedLines

        return DecodedLines(runtime, make, launch, plan.session_id, agent_name, is_prompt)

    plan = Plan(reader, reads_input=is_prompt is not None, **fields)
    return plan


def find_runtime(name: str) -> Runtime | None:
    """Return the built-in or installed runtime with this name, to use its parts or to test them."""
    with between_forks():
        from agent_spend._sources.registry import named

        return named(name)


def agent_profile(name: str | None, version: str | None) -> AgentProfile:
    """Return what a runtime says of the agent that gives this name, or else the defaults."""
    with between_forks():
        from agent_spend._sources.registry import runtimes

        found = (it.profiles[name] for it in runtimes() if name and name in it.profiles)
        return next(found, AgentProfile)(version)


def _check_time(name: str, value: object) -> int:
    if not isinstance(value, int | None) or isinstance(value, bool):
        raise TypeError(f"{name} must be an int, as from time.time_ns(), not {value!r:.60}")
    if not 0 <= (value or 0) < 2**63:
        raise ValueError(f"{name} must be nanoseconds since 1970, not {value!r:.60}")
    return value or 0


def _check_choice(what: str, value: Any, choices: object) -> Any:
    if value not in get_args(choices):
        raise ValueError(f"{value!r} is not {what}; choose from {', '.join(get_args(choices))}")
    return value
