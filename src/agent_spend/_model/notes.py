"""Writes a pending send's events as JSON, for the process that may have to finish it.

Another release may read them, so fields go by name, and one that is unknown is ignored.
"""

import json
from collections.abc import Iterable
from typing import Any, get_args

from agent_spend._model.events import Charge, Event, Numbered, SendTotal, Started, Trace
from agent_spend._model.record import Tokens

_KINDS = {kind.__name__: kind for kind in get_args(Event)}


def write_notes(started: Started, events: Iterable[Numbered]) -> str:
    entries = [(place, type(event).__name__, _fields(event)) for place, event in events]
    return json.dumps({"started": _fields(started), "facts": entries}, separators=(",", ":"))


def read_notes(notes: str) -> tuple[Started, list[Numbered]]:
    found = json.loads(notes)
    started: Started = _make(Started, found["started"])
    started = started._replace(
        labels=tuple((name, value) for name, value in started.labels),
        trace=started.trace and Trace(*started.trace),
    )
    known = (entry for entry in found["facts"] if entry[1] in _KINDS)
    return started, [Numbered(place, _make(_KINDS[kind], fields)) for place, kind, fields in known]


def _fields(value: Event | Started) -> dict[str, Any]:
    if isinstance(value, SendTotal):
        return {"parts": [_fields(part) for part in value.parts]}
    defaults = value._field_defaults
    return {k: v for k, v in value._asdict().items() if k not in defaults or v != defaults[k]}


def _make(kind: Any, fields: dict[str, Any]) -> Any:
    if kind is SendTotal:
        return SendTotal(tuple(_make(Charge, part) for part in fields["parts"]))
    if kind is Charge and fields.get("tokens"):
        fields["tokens"] = Tokens(*fields["tokens"])
    return kind(**{name: value for name, value in fields.items() if name in kind._fields})
