"""Adds up spend by any dimensions.

A report reads the ledger's totals, which are complete for all time. It reads the sends themselves
only to tell sessions or sends apart, or to begin or end within a quarter of an hour.
"""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from datetime import datetime, timedelta, tzinfo
from functools import cache
from itertools import groupby
from operator import add, neg, sub
from typing import Any, NamedTuple

from agent_spend._cli.report.dimensions import SESSION_DETAILS, Field, Filter, Grouping
from agent_spend._ledger import retention, totals
from agent_spend._ledger.entries import Row
from agent_spend._ledger.store import END_OF_TIME_NS, Store
from agent_spend._ledger.totals import QUARTER, Figures, Series

Key = tuple[Any, ...]
"""A row's value for each field of the query."""
_Entry = tuple[int, Mapping[str, Any], Series, Figures]
"""Spend to add up: the start of its quarter hour, any `_SEND_FIELDS`, a series and its figures."""

_QUARTER_NS = QUARTER * 10**9
_SEND_FIELDS = frozenset({"session_id", "send_id", "ended_ns"})


class SpendTotal(Figures):
    """Holds one row's figures, and says how exact its cost is."""

    __slots__ = ()

    @property
    def is_unknown(self) -> bool:
        """Return whether there may have been spend, and none of it was metered."""
        return self.incomplete_parts > 0 and not self.cost

    @property
    def lower_bound(self) -> bool:
        """Return whether spend may be missing. With a guessed price, the cost may be too high."""
        return self.incomplete_parts > 0 and not self.guessed_parts

    @property
    def sign(self) -> str:
        """Return the character that follows its cost in a table."""
        return "~" if self.guessed_parts else "+" if self.incomplete_parts else " "

    @property
    def input(self) -> int:
        return self.uncached + self.cache_read + self.cache_write

    @property
    def cache_share(self) -> float | None:
        return self.cache_read / self.input if self.input else None


def combine(parts: Iterable[Sequence[int]]) -> SpendTotal:
    return SpendTotal._make(map(sum, zip(SpendTotal(), *parts, strict=True)))


class Query(NamedTuple):
    by: Grouping
    where: tuple[Filter, ...] = ()
    since: datetime | None = None
    until: datetime | None = None
    zone: tzinfo | None = None
    """The time zone in which days begin. None means local time."""

    @property
    def period_ns(self) -> tuple[int, int]:
        since, until = self.since, self.until
        return _nanos(since) if since else 0, _nanos(until) if until else END_OF_TIME_NS

    @property
    def fields(self) -> tuple[Field, ...]:
        return *self.by.fields, *(it.field for it in self.where)

    @property
    def sources(self) -> set[str]:
        return {source for field in self.fields for source in field.sources}


class SpendReport(NamedTuple):
    query: Query
    groups: dict[Key, SpendTotal]
    """Periods in order, and within each the most expensive first."""
    total: SpendTotal
    still_open: SpendTotal
    """The part of `total` that open sends have spent so far."""
    incomplete: bool
    """Some closed send's spend is unmetered."""
    pruned_until: datetime | None
    """Set if sends that may be from the period have been pruned, and are missing."""
    span: tuple[datetime, datetime]
    """The first and last moment of the query's period for which the ledger can have spend."""
    left_out: Collection[SpendTotal] = ()
    """The groups that `top` removed. They still count in `total`."""

    def top(self, count: int) -> "SpendReport":
        """Return the report with only its most expensive groups."""
        groups = dict(self.groups)
        rest = [groups.pop(key) for key in sorted(groups, key=lambda it: -groups[it].cost)[count:]]
        return self._replace(groups=groups, left_out=rest)

    def periods(self, field: Field) -> list[str]:
        """Name every hour, day, week or month of the report, with or without spend."""
        (first, last), step = self.span, timedelta(hours=1 if field.name == "hour" else 12)
        moments = [last, *(first + step * count for count in range((last - first) // step + 1))]
        names = {field.read(it.astimezone(self.query.zone)) for it in moments}
        return sorted(names | {key[0] for key in self.groups})


def add_up(store: Store, query: Query) -> SpendReport:
    """Return the report for a query, or raise `StoreError`."""
    sums, quarters, since_ns = _GroupTotals(query), store.quarters(), query.period_ns[0]
    pruned_ns = store.number(retention.PRUNED_UNTIL)
    splits_quarter = any(it and _nanos(it) % _QUARTER_NS for it in (query.since, query.until))
    has_all_sends = pruned_ns is None or pruned_ns < since_ns
    if _SEND_FIELDS & query.sources or (splits_quarter and has_all_sends):
        # Read past the period's end: a send that ended later may have made requests within it.
        closed = sums.add(_from_sends(query, store.history(since_ns)))
    else:
        closed = sums.add(_from_totals(query, store, quarters))
        pruned_ns = store.number(retention.LOST_UNTIL)
    # Read the open sends last, so that a send that ends meanwhile is not counted twice.
    still_open = sums.add(_from_sends(query, open_rows(store), are_open=True))
    groups, total, pruned_until = sums.groups, combine([closed, still_open]), None
    if pruned_ns is not None and since_ns <= pruned_ns:
        total = total._replace(incomplete_parts=1)
        pruned_until = datetime.fromtimestamp(pruned_ns / 10**9).astimezone(query.zone)
        for key, group in groups.items():
            if all(key[at] <= query.by.fields[at].read(pruned_until) for at in query.by.periods):
                groups[key] = group._replace(incomplete_parts=1)
    periods = query.by.periods
    order = sorted(groups, key=lambda it: ([it[at] for at in periods], -groups[it].cost, str(it)))
    groups = {key + sums.session_details(key): groups[key] for key in order}
    if query.by.names == ("session",):
        query = query._replace(by=query.by._replace(fields=query.by.fields + SESSION_DETAILS))
    now = datetime.now().astimezone()
    first = datetime.fromtimestamp(quarters[0]).astimezone() if quarters else now
    last = min(now, query.until - timedelta(seconds=1)) if query.until else now
    span = min(last, max(first, query.since or first)), last
    incomplete = closed.incomplete_parts > 0
    return SpendReport(query, groups, total, still_open, incomplete, pruned_until, span)


def open_rows(store: Store) -> list[Row]:
    """Return the open sends. Unless a price is a guess, they do not count as unmetered yet."""
    rows = (send.row._replace(cost=send.row.cost or 0) for send in store.open_sends())
    return [row if row.reason == "guessed_price" else row._replace(reason=None) for row in rows]


def _nanos(moment: datetime) -> int:
    return min(max(0, round(moment.timestamp() * 10**6) * 1000), END_OF_TIME_NS)


def _from_sends(query: Query, rows: Iterable[Row], *, are_open: bool = False) -> Iterator[_Entry]:
    since_ns, until_ns = query.period_ns
    for row in rows:
        send_fields = {name: getattr(row, name) for name in _SEND_FIELDS}
        for at_ns, series, figures in totals.split(row):
            if since_ns <= at_ns < until_ns:
                figures = figures._replace(incomplete_parts=1) if are_open else figures
                yield at_ns // _QUARTER_NS * QUARTER, send_fields, series, figures


def _from_totals(query: Query, store: Store, quarters: list[int]) -> Iterator[_Entry]:
    """Read the whole quarters of an hour that overlap the query's period."""
    since_ns, until_ns = query.period_ns
    chosen = [at for at in quarters if since_ns - _QUARTER_NS < at * 10**9 < until_ns]
    periods = [field.read for field in query.fields if field.is_period]
    in_use, views, known = set(quarters), _views(query), dict[str, Series]()

    def period_of(at: int) -> list[str]:
        return [read(datetime.fromtimestamp(at, query.zone)) for read in periods]

    for _, same in groupby(chosen, period_of):
        starts, added = list(same), defaultdict[str, list[Sequence[int]]](list)
        signs = [
            (totals.bucket(view, level, at), sign)
            for level, at, sign in totals.cover(starts[0], starts[-1] + QUARTER)
            for view in views
            if level != "quarter" or at in in_use
        ]
        for bucket, (_, sign) in zip(store.buckets([it for it, _ in signs]), signs, strict=True):
            for name, figures in bucket:
                added[name].append(figures if sign > 0 else list(map(neg, figures)))
        known |= store.series(added.keys() - known.keys())
        rows = {known[name]: combine(some) for name, some in added.items() if name in known}
        if len(views) > 1:
            _subtract_labelled(rows)
        for series, total in rows.items():
            if total.cost or any(total[3:]):  # other rows hold only amounts for budgets
                yield starts[0], {}, series, total


def _views(query: Query) -> list[str]:
    """Return the smallest views of the totals that can answer the query."""
    names = {field.name for field in query.fields if "labels" in field.sources}
    if query.sources - {"time", "billing", "labels"} or len(names) > 1 or "label" in names:
        return [totals.FULL]
    return [totals.TOTAL, *(totals.label_view(it.removeprefix("label:")) for it in names)]


def _subtract_labelled(rows: dict[Series, SpendTotal]) -> None:
    """Leave only the sends that lack the label in the rows of the `TOTAL` view."""
    for whole in [series for series in rows if not series.labels]:
        labelled = (rows[it] for it in rows if it.labels and it.billing == whole.billing)
        rows[whole] = SpendTotal._make(map(sub, rows[whole], combine(labelled)))


class _GroupTotals:
    """Adds spend to the groups of a query. A send counts once in each that has a part of it."""

    def __init__(self, query: Query) -> None:
        self._query, self.groups = query, dict[Key, SpendTotal]()
        self._session_costs = defaultdict[Key, Counter[Key]](Counter)
        """What each session spent, by the time, project and model."""

    def add(self, spend: Iterable[_Entry]) -> SpendTotal:
        """Add the spend that passes the filters, and return its total."""
        query, size = self._query, len(self._query.by.fields)
        readers = [(cache(field.read), field.sources) for field in query.fields]
        sums: dict[tuple[Key, int], Sequence[int]] = {}  # by group and `Series.counts`
        for at, send_fields, series, figures in spend:
            values = {"time": datetime.fromtimestamp(at, query.zone), **send_fields}
            cells = tuple(
                read(*[values[it] if it in values else getattr(series, it) for it in sources])
                for read, sources in readers
            )
            key, filtered = cells[:size], zip(cells[size:], query.where, strict=True)
            if query.where and any(it not in wanted.values for it, wanted in filtered):
                continue
            before = sums.get((key, series.counts))
            sums[key, series.counts] = list(map(add, before, figures)) if before else figures
            if query.by.names == ("session",):
                self._session_costs[key][at, series.project, series.model] += figures.cost
        in_group = _count_flags(query.fields)
        in_total = _count_flags(it.field for it in query.where)
        for (key, counts), it in sums.items():
            part = _with_send_counts(it, counts, in_group)
            self.groups[key] = combine([self.groups.get(key, SpendTotal()), part])
        return combine(_with_send_counts(it, counts, in_total) for (_, counts), it in sums.items())

    def session_details(self, key: Key) -> Key:
        """Return a session's last day, and the project and model on which it spent most."""
        if not (spent := self._session_costs.get(key)):
            return ()
        if key[0] is None:  # these sends have nothing in common
            return None, None, None
        projects, models = Counter[str | None](), Counter[str | None]()
        for (_, project, model), cost in spent.items():
            models[model] += cost
            if project:
                projects[project] += cost
        day = datetime.fromtimestamp(max(at for at, _, _ in spent)).date().isoformat()
        return day, *(max(it, key=it.__getitem__, default=None) for it in (projects, models))


def _count_flags(fields: Iterable[Field]) -> int:
    """Return the bits of `Series.counts` that count a send once for each value of the fields."""
    names = {field.name for field in fields} & {"model", "agent"}
    if len(names) == 1:
        return totals.FOR_MODEL if "model" in names else totals.FOR_AGENT
    return 0 if names else totals.FOR_SEND


def _with_send_counts(figures: Sequence[int], counts: int, needed: int) -> SpendTotal:
    """Return the figures, with the counts of sends set to zero unless `counts` has those bits."""
    total = SpendTotal._make(figures)
    return total if counts & needed == needed else total._replace(sends=0, unmetered=0, guessed=0)
