"""Keeps the totals for good. Every send adds to them, and reports and budgets read them.

A *series* is a combination of runtime, model, labels and so on. Its figures are added up by the
quarter of an hour, because every time zone's hours begin on one, and also by the day and month in
UTC, so that a long period needs few rows.

The same dollars are kept in several *views*. `FULL` has every combination. `TOTAL`, and one view
for each label's name, tell only the billing and that label's value apart. They stay small however
many other labels there are, and a budget finds its rows in them without a search.
"""

import time
from collections import defaultdict
from collections.abc import Iterable, Iterator
from functools import lru_cache
from operator import attrgetter
from typing import Literal, NamedTuple

from agent_spend._ledger.entries import Account, Row
from agent_spend._model.budgets import Period, month_start
from agent_spend._model.encoding import digest, storable
from agent_spend._model.record import Billing, Labels
from agent_spend._model.tally import whole

Level = Literal["quarter", "day", "month", "ever"]
Cell = tuple[str, str]
"""Names one row of the totals by its bucket, which is a span of time in a view, and its series."""

QUARTER, DAY = 900, 86_400
LEVELS: tuple[Level, ...] = "month", "day", "quarter"
FULL, TOTAL, _ACCOUNTS = "full", "total", "account"
BILLINGS: tuple[Billing | None, ...] = None, "api", "subscription"
FOR_SEND, FOR_MODEL, FOR_AGENT = 1, 2, 4

_SECONDS = {"quarter": QUARTER, "day": DAY, "month": 30 * DAY}
_LEVEL_OF: dict[Period | None, Level]
_LEVEL_OF = {"hour": "quarter", "day": "day", "month": "month", None: "ever"}


class Series(NamedTuple):
    billing: Billing | None = None
    labels: Labels = ()
    runtime: str | None = None
    provider: str | None = None
    model: str | None = None
    agent: str | None = None
    phase: str | None = None
    project: str | None = None
    branch: str | None = None
    counts: int = FOR_SEND | FOR_MODEL | FOR_AGENT
    """A send is counted under each pair of model and agent that it used. These bits pick out one
    of its pairs for the whole send, one for each model, and one for each agent."""


class Figures(NamedTuple):
    """What one row holds. Money is in nanodollars. The kinds of tokens do not overlap."""

    cost: int = 0
    open: int = 0
    """The cost so far of open sends, which are in no other figure."""
    extra: int = 0
    """What only budgets count: assumed costs, and spend that was restored after a loss."""
    estimated: int = 0
    sends: int = 0
    unmetered: int = 0
    guessed: int = 0
    """The unmetered sends whose price is a guess."""
    incomplete_parts: int = 0
    guessed_parts: int = 0
    """Unlike the counts of sends, these show every period and row that such a send has spent in."""
    uncached: int = 0
    cache_read: int = 0
    cache_write: int = 0
    output: int = 0


Sums = dict[Cell, Figures]


class BudgetScope(NamedTuple):
    """The sends that a budget can limit: all, those with one label, or those of an account."""

    view: str = TOTAL
    labels: Labels = ()

    def cells(self, per: Period | None, start: int, billing: Billing | None) -> list[Cell]:
        """Return the rows that make up the period which begins at `start`, in Unix seconds."""
        starts = range(start, start + 3600, QUARTER) if per == "hour" else [start]
        series = series_id(Series(billing, self.labels))
        return [(bucket(self.view, _LEVEL_OF[per], at), series) for at in starts]


def label_scope(name: str, value: str) -> BudgetScope:
    return BudgetScope(label_view(name), ((name, value),))


def label_view(name: str) -> str:
    return f"label:{storable(name)}"


def account_scope(name: str) -> BudgetScope:
    return BudgetScope(_ACCOUNTS, (("", name),))


def session_account(runtime: str, session_id: str) -> Account:
    """Name the account for a session's open sends. The session itself has the closed ones."""
    return Account(f"session:{runtime}/{session_id}")


def account_cell(account: Account, at: int, billing: Billing | None) -> Cell:
    view, labels = account_scope(account.name)
    return bucket(view, _LEVEL_OF[account.per], at), series_id(Series(billing, labels))


def scopes_of(row: Row) -> list[BudgetScope]:
    return [BudgetScope(), *(label_scope(*label) for label in row.labels)]


def accounts_of(row: Row, accounts: Iterable[Account]) -> list[Account]:
    """Return the accounts that count an open send's cost, with its session's."""
    found = [account for account in accounts if not account.assumed]
    return [*found, session_account(*row.session)] if row.session else found


def series_id(series: Series) -> str:
    return digest(tuple(series))


def bucket(view: str, level: Level, at: int) -> str:
    """Name the span of time that holds the Unix second `at`, in one view."""
    return f"{level[0]}{_index(level, at)} {view}"


def split(row: Row) -> Iterator[tuple[int, Series, Figures]]:
    """Yield the parts of a send, each with the nanosecond at which it was paid.

    The send itself counts at the time of its last part.
    """
    counts: dict[tuple[str, str | None], int] = {}
    unmetered = bool(row.reason) or row.cost is None
    guessed = row.reason == "guessed_price"
    parts = row.parts or whole(row.cost or 0, row.weights)
    for before_ns, model, agent, cost, *tokens in sorted(parts, key=attrgetter("before_ns")):
        sends = int((model, agent) not in counts and not row.unprompted)
        if (model, agent) not in counts:
            counts[model, agent] = (
                FOR_SEND * (not counts)
                | FOR_MODEL * all(model != it for it, _ in counts)
                | FOR_AGENT * all(agent != it for _, it in counts)
            )
        names = row.runtime, row.provider, model, agent, row.phase, row.project, row.branch
        flags = sends * unmetered, sends * guessed, int(unmetered), int(guessed)
        yield (
            row.ended_ns - before_ns,
            Series(row.billing, row.labels, *names, counts[model, agent]),
            Figures(cost, 0, 0, cost * row.estimated, sends, *flags, *tokens),
        )


class Additions:
    """What a batch of entries adds to the totals."""

    def __init__(self) -> None:
        self.added = defaultdict[Cell, list[Figures]](list)
        self.series: set[Series] = set()
        self.quarters: set[int] = set()
        """When each quarter of an hour began in which a closed send paid something."""

    def sums(self) -> Sums:
        """Return the sum for each row that changes."""
        for added in self.added.values():
            if len(added) > 1:
                added[:] = [Figures._make(map(sum, zip(*added, strict=True)))]
        return {cell: added[0] for cell, added in self.added.items() if any(added[0])}

    def add_closed(self, row: Row, accounts: Iterable[Account] = ()) -> None:
        scopes = [(view, Series(row.billing, labels)) for view, labels in scopes_of(row)]
        self.series.update(series for _, series in scopes)
        for at_ns, series, figures in split(row):
            at = _second(at_ns)
            self.series.add(series)
            self.quarters.add(at - at % QUARTER)
            self._add(FULL, at, series, figures)
            if not series.counts & FOR_SEND:
                figures = figures._replace(sends=0, unmetered=0, guessed=0)
            for view, brief in scopes:
                self._add(view, at, brief, figures)
            for account in accounts:
                if not account.assumed:
                    self.added[account_cell(account, at, row.billing)].append(figures)
        for account in accounts:
            if row.reason and (extra := account.assumed - (row.cost or 0)) > 0:
                cell = account_cell(account, _second(row.ended_ns), row.billing)
                self.added[cell].append(Figures(extra=extra))

    def add_open(self, row: Row, accounts: Iterable[Account], sign: int = 1) -> None:
        """Add an open send's cost so far to what budgets read. A `sign` of -1 takes it back."""
        if not row.cost:
            return
        for part in row.parts or whole(row.cost, row.weights):
            at, figures = _second(row.ended_ns - part.before_ns), Figures(open=sign * part.cost)
            for view, labels in scopes_of(row):
                self._add(view, at, Series(row.billing, labels), figures)
            for account in accounts_of(row, accounts):
                self.added[account_cell(account, at, row.billing)].append(figures)

    def _add(self, view: str, at: int, series: Series, figures: Figures) -> None:
        name = series_id(series)
        for each in _buckets(view, at // QUARTER):
            self.added[each, name].append(figures)


def cover(
    since: int, until: int, levels: tuple[Level, ...] = LEVELS
) -> Iterator[tuple[Level, int, int]]:
    """Yield few buckets that add up to a period of whole quarters, each as level, start and sign.

    A month in Berlin is the month in UTC, plus the hour before it, minus its last hour.
    """
    if since > until:
        yield from ((level, at, -sign) for level, at, sign in cover(until, since, levels))
        return
    level, finer = levels[0], levels[1:]
    if finer and until - since < _SECONDS[level] / 2:
        yield from cover(since, until, finer)
        return
    first, last = (_index(level, at + _SECONDS[level] // 2) for at in (since, until))
    yield from ((level, _start(level, index), 1) for index in range(first, last))
    if finer:
        yield from cover(since, _start(level, first), finer)
        yield from cover(_start(level, last), until, finer)


@lru_cache(maxsize=256)
def _buckets(view: str, quarter: int) -> list[str]:
    return [bucket(view, level, quarter * QUARTER) for level in LEVELS]


def _index(level: Level, at: int) -> int:
    if level == "month":
        year, month, *_ = time.gmtime(at)
        return year * 12 + month - 1
    return 0 if level == "ever" else at // _SECONDS[level]


def _start(level: Level, index: int) -> int:
    if level == "month":
        return month_start(index // 12, index % 12 + 1)
    return index * _SECONDS[level]


def _second(at_ns: int) -> int:
    return max(0, min(at_ns, 2**63 - 1)) // 10**9
