"""Adds up spend by any dimensions.

A report reads the ledger's totals, which are complete for all time. It reads the sends themselves
only to tell sessions or sends apart, or to begin or end within a quarter of an hour.
"""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime, timedelta, tzinfo
from functools import cache
from itertools import groupby
from operator import add, attrgetter, itemgetter, neg
from typing import Any, NamedTuple

from agent_spend._cli.report.dimensions import SESSION_DETAILS, TIMES, Field, Filter, Grouping
from agent_spend._ledger import retention, totals
from agent_spend._ledger.entries import Row
from agent_spend._ledger.store import END_OF_TIME_NS, Store
from agent_spend._ledger.totals import QUARTER, Figures, Series

Key = tuple[str | None, ...]

_QUARTER_NS = QUARTER * 10**9
_OF_A_SEND = frozenset({"session_id", "send_id", "ended_ns"})
_COUNTS = [Figures._fields.index(name) for name in ("sends", "unmetered", "guessed")]


@dataclass(slots=True, eq=False)
class Total:
    """Holds one row's figures. Money is in nanodollars, and the kinds of tokens do not overlap."""

    known: int = 0
    estimated: int = 0
    sends: int = 0
    unmetered: int = 0
    guessed: int = 0
    """The unmetered sends whose price is a guess."""
    incomplete: bool = False
    """Some spend may be missing. Unprompted spend can cause that without being a send."""
    approximate: bool = False
    """It includes a guessed price, so it may be too high."""
    uncached: int = 0
    cache_read: int = 0
    cache_write: int = 0
    output: int = 0

    @property
    def cost(self) -> int | None:
        """None if nothing is known of spend that there may have been."""
        return None if self.incomplete and not self.known else self.known

    @property
    def lower_bound(self) -> bool:
        return self.incomplete and not self.approximate

    @property
    def sign(self) -> str:
        """The character that follows its cost in a table."""
        return "~" if self.approximate else "+" if self.incomplete else " "

    @property
    def input(self) -> int:
        return self.uncached + self.cache_read + self.cache_write

    @property
    def cache_share(self) -> float | None:
        return self.cache_read / self.input if self.input else None


class Query(NamedTuple):
    by: Grouping
    where: tuple[Filter, ...] = ()
    since: datetime | None = None
    until: datetime | None = None
    zone: tzinfo | None = None
    """Whose days count. None is the machine's."""

    @property
    def period_ns(self) -> tuple[int, int]:
        since, until = self.since, self.until
        return _nanos(since) if since else 0, _nanos(until) if until else END_OF_TIME_NS

    @property
    def fields(self) -> tuple[Field, ...]:
        return *self.by.fields, *(it.field for it in self.where)


class Report(NamedTuple):
    query: Query
    groups: list[tuple[Key, Total]]
    """Periods in order, and within each the most expensive first."""
    total: Total
    still_open: Total
    """The part of `total` that open sends have spent so far."""
    incomplete: bool
    """Some closed send's spend is unmetered."""
    pruned_until: datetime | None
    """Set if sends that may be from the period have been pruned, and are missing."""
    span: tuple[datetime, datetime]
    """The first and last moment of the query's period for which the ledger can have spend."""
    left_out: Collection[Total] = ()
    """Groups that are in the total alone."""

    def top(self, count: int) -> "Report":
        by_cost = sorted((total for _, total in self.groups), key=lambda total: -total.known)
        rest = set(by_cost[count:])
        groups = [group for group in self.groups if group[1] not in rest]
        return self._replace(groups=groups, left_out=rest)

    def periods(self, field: Field) -> list[str]:
        """Names every hour, day, week or month of the report, with or without spend."""
        (first, last), step = self.span, timedelta(hours=1 if field.name == "hour" else 12)
        moments = [last, *(first + step * count for count in range((last - first) // step + 1))]
        names = {field.period_of(it.astimezone(self.query.zone)) for it in moments}
        return sorted(names | {str(key[0]) for key, _ in self.groups})


def add_up(store: Store, query: Query) -> Report:
    """Returns the report for a query. Raises `StoreError`."""
    sessions, quarters, since_ns = _Sessions(), store.quarters(), query.period_ns[0]
    closed, open_sums = _Sums(query, sessions), _Sums(query, sessions)
    pruned_ns = store.number(retention.PRUNED_UNTIL)
    is_cut = any(it and _nanos(it) % _QUARTER_NS for it in (query.since, query.until))
    has_detail = pruned_ns is None or pruned_ns < since_ns
    if _OF_A_SEND & closed.sources or (is_cut and has_detail):
        # With no end, because a send that ended after the period may have paid within it.
        closed.add_sends(store.history(since_ns))
    else:
        closed.add_totals(store, quarters)
        pruned_ns = store.number(retention.LOST_UNTIL)
    # After the closed ones, so that a send that ends meanwhile is not counted twice.
    open_sums.add_sends(open_rows(store))
    groups, still_open = closed.groups(), open_sums.total()
    for key, part in open_sums.groups().items():
        part.incomplete = still_open.incomplete = True
        groups[key] = combine([groups.get(key, Total()), part])
    total, pruned_until, periods = combine([closed.total(), still_open]), None, query.by.periods
    if pruned_ns is not None and since_ns <= pruned_ns:
        total.incomplete = True
        pruned_until = datetime.fromtimestamp(pruned_ns / 10**9).astimezone(query.zone)
        cut = {index: query.by.fields[index].period_of(pruned_until) for index in periods}
        for key, group in groups.items():
            group.incomplete |= all(str(key[index]) <= last for index, last in cut.items())
    ordered = sorted(groups.items(), key=lambda group: (-group[1].known, str(group[0])))
    if periods:
        period_of = itemgetter(*periods)
        ordered.sort(key=lambda group: period_of(group[0]))
    if query.by.names == ("session",):
        ordered = [(key + sessions.details(key), group) for key, group in ordered]
        query = query._replace(by=query.by._replace(fields=query.by.fields + SESSION_DETAILS))
    now = datetime.now().astimezone()
    first = datetime.fromtimestamp(quarters[0]).astimezone() if quarters else now
    last = min(now, query.until - timedelta(seconds=1)) if query.until else now
    span = min(last, max(first, query.since or first)), last
    return Report(query, ordered, total, still_open, closed.total().incomplete, pruned_until, span)


def open_rows(store: Store) -> list[Row]:
    """Returns the open sends. They are not unmetered yet, unless a price is a guess."""
    rows = (send.row._replace(cost=send.row.cost or 0) for send in store.open_sends())
    return [row if row.reason == "guessed_price" else row._replace(reason=None) for row in rows]


def combine(parts: Collection[Total]) -> Total:
    sums: list[Any] = [sum(map(attrgetter(name), parts)) for name in Total.__slots__]
    total = Total(*sums)
    total.incomplete, total.approximate = bool(total.incomplete), bool(total.approximate)
    return total


def _nanos(moment: datetime) -> int:
    return min(max(0, round(moment.timestamp() * 10**6) * 1000), END_OF_TIME_NS)


class _Sessions:
    """Finds each session's last day, and the project and model on which it spent most."""

    def __init__(self) -> None:
        self._last_ns: dict[Key, int] = {}
        self._projects = defaultdict[Key, Counter[str | None]](Counter)
        self._models = defaultdict[Key, Counter[str | None]](Counter)

    def add(self, key: Key, at_ns: int, series: Series, cost: int) -> None:
        self._last_ns[key] = max(at_ns, self._last_ns.get(key, 0))
        self._models[key][series.model] += cost
        if series.project:
            self._projects[key][series.project] += cost

    def details(self, key: Key) -> Key:
        if key[0] is None:  # these sends have nothing in common
            return None, None, None
        main = (it[key].most_common(1) or [(None, 0)] for it in (self._projects, self._models))
        day = datetime.fromtimestamp(self._last_ns[key] // 10**9).date().isoformat()
        return day, *(it[0][0] for it in main)


class _Sums:
    """Adds figures to the groups of a query."""

    def __init__(self, query: Query, sessions: _Sessions) -> None:
        self._query, self._sessions = query, sessions
        self.sources = {source for field in query.fields for source in field.sources}
        self._readers = [(cache(field.read), field.sources) for field in query.fields]
        self._groups: defaultdict[tuple[Key, int], list[Sequence[int]]] = defaultdict(list)
        """The figures that were added, by their group and their `Series.counts`."""
        self._times = cache(self._times_at)

    def add_sends(self, rows: Iterable[Row]) -> None:
        since_ns, until_ns = self._query.period_ns
        by_session = self._query.by.names == ("session",)
        for row in rows:
            of_send = {name: getattr(row, name) for name in _OF_A_SEND}
            for at_ns, series, figures in totals.split(row):
                if since_ns <= at_ns < until_ns:
                    values = of_send | self._times(at_ns // _QUARTER_NS * QUARTER)
                    if (key := self._add(values, series, figures)) and by_session:
                        self._sessions.add(key, at_ns, series, figures.cost)

    def add_totals(self, store: Store, quarters: list[int]) -> None:
        """Adds the whole quarters of an hour that overlap the query's period."""
        since_ns, until_ns = self._query.period_ns
        chosen = [at for at in quarters if since_ns - _QUARTER_NS < at * 10**9 < until_ns]
        in_use, views, known = set(quarters), self._views(), dict[str, Series]()
        for _, same in groupby(chosen, self._period_key()):
            starts = list(same)
            pieces = [
                (totals.bucket(view, level, at), sign)
                for level, at, sign in totals.cover(starts[0], starts[-1] + QUARTER)
                for view in views
                if level != "quarter" or at in in_use
            ]
            sums = _summed(store.buckets([name for name, _ in pieces]), [it for _, it in pieces])
            known |= store.series(sums.keys() - known.keys())
            rows = {known[name]: figures for name, figures in sums.items() if name in known}
            if len(views) > 1:
                _take_labelled_from_total(rows)
            for series, figures in rows.items():
                if figures[0] or any(figures[3:]):
                    self._add(self._times(starts[0]), series, figures)

    def groups(self) -> dict[Key, Total]:
        """Returns the groups. A send counts once in each that has a part of it."""
        parts, counted = defaultdict[Key, list[Sequence[int]]](list), _counted(self._query.fields)
        for (key, counts), figures in self._groups.items():
            parts[key].append(_sum(figures, has_sends=counts & counted == counted))
        return {key: _total(_sum(figures)) for key, figures in parts.items()}

    def total(self) -> Total:
        counted = _counted([it.field for it in self._query.where])
        by_counts = defaultdict[bool, list[Sequence[int]]](list)
        for (_, counts), figures in self._groups.items():
            by_counts[counts & counted == counted] += figures
        return _total(_sum([Figures(), *(_sum(it, has_sends=k) for k, it in by_counts.items())]))

    def _add(self, values: Mapping[str, Any], series: Series, figures: Sequence[int]) -> Key | None:
        """Adds figures to their group, and returns its key, unless a filter leaves them out."""
        cells = tuple(
            read(*(values[it] if it in values else getattr(series, it) for it in sources))
            for read, sources in self._readers
        )
        size, where = len(self._query.by.fields), self._query.where
        if where and any(it not in f.values for it, f in zip(cells[size:], where, strict=True)):
            return None
        added = self._groups[cells[:size], series.counts]
        added.append(figures)
        if len(added) >= 1000:
            added[:] = [_sum(added)]
        return cells[:size]

    def _times_at(self, quarter: int) -> dict[str, Any]:
        moment = datetime.fromtimestamp(quarter, self._query.zone)
        return {name: of(moment) for name, of in TIMES.items() if name in self.sources}

    def _period_key(self) -> Any:
        """Returns a function that is equal for the quarters which the query does not tell apart."""
        readers = [
            (read if field.is_period else str, source)
            for field, (read, _) in zip(self._query.fields, self._readers, strict=True)
            for source in field.sources
            if source in TIMES
        ]
        return lambda at: [read(self._times(at)[source]) for read, source in readers]

    def _views(self) -> list[str]:
        """Returns the smallest views of the totals that can answer the query."""
        names = {field.name for field in self._query.fields if "labels" in field.sources}
        if self.sources - {*TIMES, "billing", "labels"} or len(names) > 1 or "label" in names:
            return [totals.FULL]
        return [totals.TOTAL, *(totals.label_view(it.removeprefix("label:")) for it in names)]


def _summed(
    buckets: Iterable[Iterable[tuple[str, Sequence[int]]]], signs: Iterable[int]
) -> dict[str, Sequence[int]]:
    rows = defaultdict[str, list[Sequence[int]]](list)
    for bucket, sign in zip(buckets, signs, strict=True):
        for series, figures in bucket:
            rows[series].append(figures if sign > 0 else list(map(neg, figures)))
    return {series: _sum(figures) for series, figures in rows.items()}


def _take_labelled_from_total(rows: dict[Series, Sequence[int]]) -> None:
    """Leaves only the sends that lack the label in the rows of the `TOTAL` view."""
    for whole in [series for series in rows if not series.labels]:
        labelled = [
            it for name, it in rows.items() if name.labels and name.billing == whole.billing
        ]
        rows[whole] = list(map(add, rows[whole], map(neg, _sum([Figures(), *labelled]))))


def _counted(fields: Iterable[Field]) -> int:
    """Returns the bits of `Series.counts` that count a send once for each value of the fields."""
    names = {field.name for field in fields} & {"model", "agent"}
    if len(names) == 1:
        return totals.FOR_MODEL if "model" in names else totals.FOR_AGENT
    return 0 if names else totals.FOR_SEND


def _sum(figures: Sequence[Sequence[int]], *, has_sends: bool = True) -> Sequence[int]:
    if has_sends and len(figures) == 1:
        return figures[0]
    sums = list(map(sum, zip(*figures, strict=True)))
    for index in () if has_sends else _COUNTS:
        sums[index] = 0
    return sums


def _total(figures: Sequence[int]) -> Total:
    cost, _, _, estimated, sends, unmetered, guessed, incomplete, approximate, *tokens = figures
    flags = incomplete > 0, approximate > 0
    return Total(cost, estimated, sends, unmetered, guessed, *flags, *tokens)
