"""Defines the one exception that agent-spend raises into a program."""

from typing import TYPE_CHECKING, Literal

if TYPE_CHECKING:
    from datetime import datetime

Limit = Literal["sends", "cost", "seconds"]


class BudgetExceeded(Exception):
    """A budget refused a send or a request, or stopped a send that was running."""

    def __init__(
        self,
        message: str,
        limit: Limit = "cost",
        *,
        budget: str | None = None,
        spent_usd: float | None = None,
        limit_usd: float | None = None,
        resets_at: "datetime | None" = None,
    ) -> None:
        super().__init__(message)
        self.limit = limit
        """What ran out."""
        self.budget = budget
        """The budget as text, such as `tenant=$5.00/day` or `max_sends=3`."""
        self.spent_usd = spent_usd
        """None if the limit is not one of cost, or the ledger could not be read."""
        self.limit_usd = limit_usd
        """None if the limit is not one of cost."""
        self.resets_at = resets_at
        """When the budget's period ends, in UTC. None if it has no period."""
