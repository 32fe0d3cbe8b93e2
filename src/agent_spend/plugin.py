"""What another package needs to add a runtime, through the `agent_spend.runtimes` entry point.

`agent-spend run` loads this before its child starts, so OpenTelemetry waits for the first `Send`.
"""

from typing import TYPE_CHECKING, get_args

from agent_spend._base.forks import between_forks
from agent_spend._base.labels import check_name
from agent_spend._base.wire import text
from agent_spend._contract.decoder import Decoder
from agent_spend._contract.runtime import Hook, Launch, Plan, Reader, Runtime, Sdk
from agent_spend._model.events import Ended, Unmetered
from agent_spend._model.record import Outcome

if TYPE_CHECKING:
    from agent_spend._api.usage import Usage

__all__ = ["Hook", "Launch", "Plan", "Reader", "Runtime", "Sdk", "Send"]


class Send:
    """A send that begins in one call and ends in another, under the context that is current now.

    A `refusable` send has not reached the runtime yet: a budget that is used up raises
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
    ) -> None:
        with between_forks():
            from agent_spend._api.adapter_send import AdapterSend
            from agent_spend._sources.channels import connect

        channel, named = connect(lambda _: Decoder()), text(session_id)
        send = channel.begin(
            check_name("runtime", runtime), named, started_ns=started_ns, refusable=refusable
        )
        self._send = AdapterSend(channel, send, named, bool(resumed))

    def report(self, usage: "Usage") -> None:
        """Add what the runtime said, as often as needed.

        In an SDK's hook, this raises `BudgetExceeded` if a budget that stops sends is used up.
        """
        self._send.report(usage)

    def mark_unmetered(self) -> None:
        """Say that some spend may be missing. What is reported stays, as a lower bound."""
        self._send.post(Unmetered("no_usage"))

    def end(self, outcome: Outcome, *, ended_ns: int | None = None) -> None:
        """Export the send. One that died or was cancelled is unmetered. The first call counts."""
        if outcome not in get_args(Outcome):
            choices = ", ".join(get_args(Outcome))
            raise ValueError(f"{outcome!r} is not an outcome; choose from {choices}")
        self._send.end(Ended(outcome, at_ns=ended_ns or 0))
        self._send.wait()
