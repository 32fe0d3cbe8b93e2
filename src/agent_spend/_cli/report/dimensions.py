"""Defines the dimensions by which `--by` groups spend, and `--where` filters it."""

from collections.abc import Callable, Iterable
from datetime import datetime, timedelta
from typing import Any, NamedTuple

from agent_spend._base.labels import unquoted
from agent_spend._cli.printing import NONE
from agent_spend._cli.report import dates
from agent_spend._model.record import UNKNOWN_BILLING


class Field(NamedTuple):
    """Describes one column by which rows are grouped or filtered."""

    name: str
    sources: tuple[str, ...]
    """What `read` takes: fields of a `Series`; the id, session or end of a send; or `time`, which
    is only as exact as the shortest period in the query."""
    read: Callable[..., Any] = lambda value: value

    @property
    def is_period(self) -> bool:
        return self.sources == ("time",)

    @property
    def title(self) -> str:
        return self.name.removeprefix("label:") if ":" in self.name else self.name.replace("_", " ")


class Filter(NamedTuple):
    field: Field
    values: tuple[str | None, ...]
    """Spend passes the filter if it has any of these values."""

    def __str__(self) -> str:
        values = (NONE if value is None else value for value in self.values)
        return f"{self.field.title} is {' or '.join(values)}"


class Grouping(NamedTuple):
    names: tuple[str, ...]
    """As given to `--by`."""
    fields: tuple[Field, ...]

    @property
    def periods(self) -> list[int]:
        """Return the positions of hours, days, weeks and months in a key."""
        return [index for index, field in enumerate(self.fields) if field.is_period]


def _monday(at: datetime) -> str:
    return (at.date() - timedelta(at.weekday())).isoformat()


def _second(at_ns: int) -> str:
    return datetime.fromtimestamp(at_ns // 10**9).isoformat(" ")


DAY = Field("day", ("time",), lambda at: at.date().isoformat())
_SESSION, _RUNTIME = Field("session", ("session_id",)), Field("runtime", ("runtime",))
_PROJECT = Field("project", ("project",))
SESSION_DETAILS = Field("last_day", ()), _PROJECT, Field("main_model", ())
"""Extra columns for `--by session`. They describe each row, and are not grouped by."""
# The first field is the dimension's own. The others tell its values apart, or say more about them.
_DIMENSIONS = {
    fields[0].name: fields
    for fields in (
        (Field("hour", ("time",), lambda at: f"{at.date()} {at.hour:02}:00"),),
        (DAY,),
        (Field("week", ("time",), _monday),),
        (Field("month", ("time",), lambda at: f"{at.year}-{at.month:02}"),),
        (_SESSION, _RUNTIME),
        (Field("send", ("send_id",)), Field("ended", ("ended_ns",), _second), _SESSION),
        (_RUNTIME,),
        (_PROJECT,),
        (Field("branch", ("branch",)), _PROJECT),
        (Field("provider", ("provider",)),),
        (Field("model", ("model",)),),
        (Field("agent", ("agent",)),),
        (Field("billing", ("billing",), lambda kind: kind or UNKNOWN_BILLING),),
        (Field("phase", ("phase",)),),
        (Field("label", ("labels",), lambda labels: ",".join(map("=".join, labels)) or None),),
    )
}
CHOICES = f"{', '.join(_DIMENSIONS)}, or one label as in label:team"


def grouping(typed: Iterable[str]) -> Grouping:
    """Parse `--by`. Raise `ValueError` with a message for the user."""
    dimensions = [_dimension(name, "group") for name in typed]
    names = {fields[0].name: None for fields in dimensions}
    by_name = {field.name: field for fields in dimensions for field in fields}
    return Grouping(tuple(names), tuple(by_name.values()))


def filters(typed: Iterable[str]) -> tuple[Filter, ...]:
    """Parse `--where`, like `grouping`. Conditions on one dimension are alternatives."""
    found: dict[str, Filter] = {}
    for condition in typed:
        name, equals, value = condition.partition("=")
        if not equals or name.endswith(("!", "<", ">", "~")) or value.startswith("="):
            raise ValueError(f"write --where like label:team=search, not {condition!r:.60}")
        field = _dimension(name, "filter")[0]
        others = found[field.name].values if field.name in found else ()
        found[field.name] = Filter(field, (*others, _value(field, unquoted(value))))
    return tuple(found.values())


def _dimension(typed: str, verb: str) -> tuple[Field, ...]:
    kind, _, label = (part.strip() for part in typed.partition(":"))
    kind = kind.lower().replace("branches", "branch").removesuffix("s")
    if kind == "label" and label:
        return (Field(f"label:{label}", ("labels",), lambda labels: dict(labels).get(label)),)
    if label or kind not in _DIMENSIONS:
        again = f"; give --{'by' if verb == 'group' else 'where'} once for each" * ("," in typed)
        raise ValueError(f"cannot {verb} by {typed!r:.60}; use {CHOICES}{again}")
    return _DIMENSIONS[kind]


def _value(field: Field, typed: str) -> str | None:
    if field.is_period:
        start, end = dates.parse(typed, datetime.now().astimezone())
        last = max(start, end - timedelta(seconds=1))
        if field.read(start) != field.read(last):
            raise ValueError(f"{typed!r} is more than one {field.name}; use --since and --until")
        return str(field.read(start))
    if field.name == "billing":
        if typed.lower() not in ("api", "subscription", UNKNOWN_BILLING):
            raise ValueError(f"billing is api, subscription or unknown, not {typed!r:.40}")
        return typed.lower()
    return None if typed == NONE else typed
