"""Writes a report as JSON, as CSV, or in FOCUS 1.2, the FinOps Foundation's kind of CSV."""

import csv
import io
import json
import unicodedata
from collections.abc import Iterable
from datetime import UTC, date, time, timedelta
from decimal import Decimal

from agent_spend._base.values import Json, dollars
from agent_spend._cli.printing import printable
from agent_spend._cli.report.dimensions import Field, Grouping, grouping
from agent_spend._cli.report.totals import Key, Query, SpendReport, SpendTotal, combine

_FOCUS_BY = "day", "provider", "model", "runtime", "billing"
_TAGS = Field("tags", ("labels",), lambda labels: json.dumps(dict(labels)) if labels else None)


def as_json(report: SpendReport, *, tokens: bool) -> str:
    query, rest = report.query, report.left_out
    document = {
        "by": ",".join(query.by.names),
        "since": query.since and query.since.isoformat(),
        "until": query.until and query.until.isoformat(),
        "rows": _rows(report, tokens),
        "total": _figures(report.total, tokens),
        "open_sends": report.still_open.sends,
        "open_usd": dollars(report.still_open.cost),
        "pruned_until": report.pruned_until and report.pruned_until.isoformat(),
        "where": {it.field.name: it.values for it in query.where},
        "left_out": {"rows": len(rest)} | _figures(combine(rest), tokens) if rest else None,
    }
    return json.dumps(document) + "\n"


def as_csv(report: SpendReport, *, tokens: bool) -> str:
    """Return CSV with no row for the total, so that a column can be summed."""
    return to_csv([*_key_names(report), *_figures(SpendTotal(), tokens)], _rows(report, tokens))


def to_csv(fields: Iterable[str], rows: Iterable[Json]) -> str:
    text = io.StringIO()
    # Text is always quoted: a spreadsheet that splits at semicolons must not find a formula in it.
    writer = csv.writer(text, quoting=csv.QUOTE_NONNUMERIC, lineterminator="\n")
    for row in fields, *(it.values() for it in rows):
        writer.writerow([_cell(it) if isinstance(it, str) else it for it in row])
    return text.getvalue()


def token_figures(total: SpendTotal) -> Json:
    return {
        "input_tokens": total.input,
        "output_tokens": total.output,
        "cache_read_tokens": total.cache_read,
        "cache_write_tokens": total.cache_write,
        "cache_read_share": total.cache_share,
    }


def _cell(value: str | None) -> str:
    """Escape text for a cell. An apostrophe keeps a spreadsheet from running it as a formula."""
    text = printable(value or "")
    formula = unicodedata.normalize("NFKC", text).lstrip().startswith(("=", "+", "-", "@"))
    return f"'{text}" if formula else text


def _key_names(report: SpendReport) -> list[str]:
    """Name the columns of the key. A label needs its name only beside other dimensions."""
    names = [field.name for field in report.query.by.fields]
    return names if len(names) > 1 else [names[0].partition(":")[0]]


def _rows(report: SpendReport, tokens: bool) -> list[Json]:
    names, groups = _key_names(report), report.groups.items()
    return [dict(zip(names, key, strict=True)) | _figures(total, tokens) for key, total in groups]


def _figures(total: SpendTotal, tokens: bool) -> Json:
    return {
        "cost_usd": None if total.is_unknown else dollars(total.cost),
        "sends": total.sends,
        "unmetered_sends": total.unmetered,
        "estimated_usd": dollars(total.estimated),
        "lower_bound": total.lower_bound,
        "guessed_sends": total.guessed,
        **(token_figures(total) if tokens else {}),
    }


def focus_query(query: Query) -> Query:
    """Return the query for FOCUS rows, whose days are in UTC, or raise `ValueError`."""
    by = grouping([*_FOCUS_BY, *(it for it in query.by.names if not it.startswith("label"))])
    if len(by.periods) > 1:
        raise ValueError("--focus has rows for each day, so --by cannot name another period")
    since, until = (
        it.replace(tzinfo=UTC) if it and it.time() == time.min else it
        for it in (query.since, query.until)
    )
    return Query(Grouping(by.names, (*by.fields, _TAGS)), query.where, since, until, UTC)


def as_focus(report: SpendReport) -> str:
    fields, text = report.query.by.fields, io.StringIO()
    extra = [f"x_{it.name.title()}" for it in fields[len(_FOCUS_BY) : -1]]
    columns = _focus_row(("2000-01-01", *[None] * len(fields[1:])), SpendTotal(), extra)
    writer = csv.DictWriter(text, list(columns), lineterminator="\n")
    writer.writeheader()
    writer.writerows(_focus_row(key, total, extra) for key, total in report.groups.items())
    return text.getvalue()


def _focus_row(key: Key, total: SpendTotal, extra: list[str]) -> Json:
    # A semicolon could begin a cell, and so a formula, in a spreadsheet that splits there.
    day, provider, model, runtime, billing, *more = (_cell(it).replace(";", ",") for it in key[:-1])
    start, seller = date.fromisoformat(day), provider or runtime
    month, cost = start.replace(day=1), f"{Decimal(total.cost).scaleb(-9):f}"
    billed = "0.0" if billing == "subscription" else cost
    tokens = total.input + total.output
    quantity, unit = (f"{tokens}.0", "Tokens") if tokens else (f"{total.sends}.0", "Sends")
    return {
        "BilledCost": billed,
        "EffectiveCost": billed,
        "ContractedCost": cost,
        "ListCost": cost,
        "BillingCurrency": "USD",
        "BillingAccountId": f"agent-spend/{seller}",
        "BillingAccountName": f"{seller}, as metered by agent-spend",
        "BillingPeriodStart": f"{month}T00:00:00Z",
        "BillingPeriodEnd": f"{(month + timedelta(31)).replace(day=1)}T00:00:00Z",
        "ChargePeriodStart": f"{start}T00:00:00Z",
        "ChargePeriodEnd": f"{start + timedelta(1)}T00:00:00Z",
        "ChargeCategory": "Usage",
        "ChargeClass": None,
        "ChargeDescription": f"Use of {model} by {runtime}",
        "ChargeFrequency": "Usage-Based",
        "CommitmentDiscountStatus": None,  # FOCUS defines the next column by this one
        "ConsumedQuantity": quantity,
        "ConsumedUnit": unit,
        "PricingQuantity": quantity,
        "PricingUnit": unit,
        "InvoiceId": None,
        "InvoiceIssuerName": seller,
        "ProviderName": seller,
        "PublisherName": seller,
        "ServiceCategory": "AI and Machine Learning",
        "ServiceSubcategory": "Generative AI",
        "ServiceName": runtime,
        "Tags": key[-1] and key[-1].replace(";", "\\u003b"),
        "x_Model": model,
        "x_Billing": billing,
        "x_Sends": total.sends,
        "x_UnmeteredSends": total.unmetered,
        "x_LowerBound": str(total.lower_bound).lower(),
        **dict(zip(extra, more, strict=True)),
    }
