"""What every kind of ledger storage does. It keeps and finds things, and decides nothing."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, Protocol, TypeVar

from agent_spend._ledger.entries import Open, Row
from agent_spend._ledger.page import Credit, Page, Wanted
from agent_spend._model.events import Numbered

T = TypeVar("T")

RETENTION_DAYS = 90
"""Unless `retention` says otherwise."""
RETENTION_SENDS = 500_000
RETENTION_CHARGES = 1_000_000
LEASE_SECONDS = 30.0
"""Where no lock can show that an owner lives, it is dead after this long without a sign."""

Values = tuple[Any, ...]
COSTS = "ended_ns", "labels", "reason", "cost", "billing"


class StoreError(Exception):
    """The store cannot be used now. The message is safe to log."""


class StoreBusyError(StoreError):
    """Another process holds the store, most likely for a moment."""


class Store(Protocol):
    """Any method may raise `StoreError`. None waits for a lock, and only writing makes a file."""

    remote: bool
    """Other machines write to it, a call can take long, and a call that fails may have worked.

    Otherwise a call that fails has written nothing.
    """
    leased: bool
    """An owner stays alive only by calling `touch` within every `LEASE_SECONDS`."""
    untidy: bool
    """`prune` is due."""

    def read(self, wanted: Wanted) -> Page: ...

    def update(self, owner: str, wanted: Wanted, rule: Callable[[Page], T]) -> T:
        """Read a page, apply the rule and write its changes, atomically. The owner is now alive."""

    def touch(self, owner: str | None = None) -> None:
        """Write something that changes no figure, and renew the owner's lease."""

    def progress(self) -> object:
        """A value that changes when anyone writes."""

    def spent(self, accounts: Sequence[str]) -> list[int | None]:
        """What each account holds, or None if it does not exist."""

    def start_accounts(self, amounts: Mapping[str, Credit]) -> None:
        """Make those of the accounts that do not exist."""

    def costs_after(self, cursor: Any, since_ns: int) -> tuple[Any, list[Values]]:
        """A part of the history, in the order of writing, and the cursor for the next part.

        The first cursor is None, and the one that was given comes back at the end. Each send is
        its fields that `COSTS` names. Some may be from before `since_ns`.
        """

    def orphans(self, limit: int) -> dict[str, str]:
        """Pending sends whose owners are dead, each with its owner."""

    def charges_of(self, send_ids: Sequence[str]) -> dict[str, list[Numbered]]:
        """Those of a send that is no longer pending may have been pruned."""

    def open_sends(self) -> list[Open]:
        """The sends under way, oldest first, with those of dead owners that nobody has closed."""

    def history(self, since_ns: int, until_ns: int) -> Iterator[Row]:
        """The sends that ended from `since_ns` up to, but not at, `until_ns`."""

    def columns(self, names: Sequence[str], since_ns: int, until_ns: int) -> Iterator[Values]:
        """Two or more of the fields of `history`, which a store may read much faster.

        A part may be a plain sequence.
        """

    def retention_days(self) -> int:
        """How long the history is kept, once this process has written to it."""

    def pruned_until(self) -> int | None:
        """Sends that ended at or before this time may be gone. None if none is."""

    def places(self, folder: str) -> dict[str, str]:
        """How far watchers have got in a folder of session files, by session."""

    def keep_places(
        self, folder: str, places: Mapping[str, str | None], *, only_new: bool = False
    ) -> None:
        """None forgets a place."""

    def prune(self) -> None:
        """Drop a little of what is past its retention."""

    def resign(self, owner: str) -> None:
        """Let others adopt the owner's sends."""

    def close(self) -> None:
        """Let go of connections, while owners stay alive. A later call opens them again."""
