"""Writes a report as JSON or CSV."""

import csv
import io
import json
import unicodedata
from collections.abc import Iterable, Sequence

from agent_spend._base.values import dollars
from agent_spend._cli.report.totals import Report, Total, combine
from agent_spend._cli.terminal import printable

TOKENS = (
    "input_tokens",
    "output_tokens",
    "cache_read_tokens",
    "cache_write_tokens",
    "cache_read_share",
)
_FIGURES = "cost_usd", "sends", "unmetered_sends", "estimated_usd", "lower_bound", "guessed_sends"


def usd(nanos: int | None) -> float | None:
    return None if nanos is None else dollars(nanos)


def token_figures(total: Total) -> tuple[float | None, ...]:
    return total.input, total.output, total.cache_read, total.cache_write, total.cache_share


def as_json(report: Report, *, tokens: bool) -> str:
    query, figures = report.query, _FIGURES + TOKENS * tokens
    fields = _key_names(report) + figures

    def named(total: Total) -> dict[str, float | None]:
        return dict(zip(figures, _figures(total, tokens), strict=True))

    rows = (key + _figures(total, tokens) for key, total in report.groups)
    rest = {"rows": len(report.left_out)} | named(combine(report.left_out))
    document = {
        "by": ",".join(query.by.names),
        "since": query.since and query.since.isoformat(),
        "until": query.until and query.until.isoformat(),
        "rows": [dict(zip(fields, row, strict=True)) for row in rows],
        "total": named(report.total),
        "open_sends": report.still_open.sends,
        "open_usd": dollars(report.still_open.known),
        "pruned_until": report.pruned_until and report.pruned_until.isoformat(),
        "where": {it.field.name: it.values for it in query.where},
        "left_out": rest if report.left_out else None,
    }
    return json.dumps(document) + "\n"


def as_csv(report: Report, *, tokens: bool) -> str:
    """Writes no row for the total, so that a column can be summed."""
    rows = ((*map(cell, key), *_figures(total, tokens)) for key, total in report.groups)
    return csv_of(_key_names(report) + _FIGURES + TOKENS * tokens, rows)


def csv_of(fields: Sequence[str], rows: Iterable[Iterable[object]]) -> str:
    text = io.StringIO()
    # Text is always quoted: a spreadsheet that splits at semicolons must not find a formula in it.
    writer = csv.writer(text, quoting=csv.QUOTE_NONNUMERIC, lineterminator="\n")
    writer.writerow(map(cell, fields))
    writer.writerows(rows)
    return text.getvalue()


def cell(value: str | None) -> str:
    """Escapes text for a cell. An apostrophe keeps a spreadsheet from running it as a formula."""
    text = printable(value or "")
    formula = unicodedata.normalize("NFKC", text).lstrip().startswith(("=", "+", "-", "@"))
    return f"'{text}" if formula else text


def _key_names(report: Report) -> tuple[str, ...]:
    """Names the columns of the key. A label needs its name only beside other dimensions."""
    names = tuple(field.name for field in report.query.by.fields)
    return names if len(names) > 1 else (names[0].partition(":")[0],)


def _figures(total: Total, tokens: bool) -> tuple[float | None, ...]:
    estimated = dollars(total.estimated)
    plain = (
        usd(total.cost),
        total.sends,
        total.unmetered,
        estimated,
        total.lower_bound,
        total.guessed,
    )
    return plain + token_figures(total) if tokens else plain
