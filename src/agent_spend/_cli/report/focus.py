"""Writes a report in FOCUS 1.2, the FinOps Foundation's format for cost tools."""

import csv
import io
import json
from datetime import UTC, date, datetime, time, timedelta
from decimal import Decimal

from agent_spend._cli.report.data import cell
from agent_spend._cli.report.dimensions import Field, Grouping, grouping
from agent_spend._cli.report.totals import Key, Query, Report, Total

_ALWAYS = "day", "provider", "model", "runtime", "billing"
_TAGS = Field("tags", ("labels",), lambda labels: json.dumps(dict(labels)) if labels else None)


def query_for(query: Query) -> Query:
    """Returns the query for FOCUS rows, whose days are in UTC. Raises `ValueError`."""
    by = grouping([*_ALWAYS, *(it for it in query.by.names if not it.startswith("label"))])
    if len(by.periods) > 1:
        raise ValueError("--focus has rows for each day, so --by cannot name another period")
    since, until = (
        it.replace(tzinfo=UTC) if it and it.time() == time.min else it
        for it in (query.since, query.until)
    )
    return Query(Grouping(by.names, (*by.fields, _TAGS)), query.where, since, until, UTC)


def as_csv(report: Report) -> str:
    extra = [f"x_{it.name.title()}" for it in report.query.by.fields[len(_ALWAYS) : -1]]
    columns = _row(("2000-01-01", *[None] * len(report.query.by.fields[1:])), Total(), extra)
    text = io.StringIO()
    writer = csv.DictWriter(text, list(columns), lineterminator="\n")
    writer.writeheader()
    writer.writerows(_row(key, total, extra) for key, total in report.groups)
    return text.getvalue()


def _row(key: Key, total: Total, extra: list[str]) -> dict[str, object]:
    # A semicolon could begin a cell, and so a formula, in a spreadsheet that splits there.
    day, provider, model, runtime, billing, *more = (cell(it).replace(";", ",") for it in key[:-1])
    start, seller = date.fromisoformat(day), provider or runtime
    month, cost = start.replace(day=1), f"{Decimal(total.known).scaleb(-9):f}"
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
        "BillingPeriodStart": _midnight(month),
        "BillingPeriodEnd": _midnight((month + timedelta(31)).replace(day=1)),
        "ChargePeriodStart": _midnight(start),
        "ChargePeriodEnd": _midnight(start + timedelta(1)),
        "ChargeCategory": "Usage",
        "ChargeClass": None,
        "ChargeDescription": f"Use of {model} by {runtime}",
        "ChargeFrequency": "Usage-Based",
        "CommitmentDiscountStatus": None,  # the rule for the next column refers to it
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


def _midnight(day: date) -> str:
    return f"{datetime.combine(day, time.min).isoformat()}Z"
