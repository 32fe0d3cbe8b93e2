"""`report --focus`, against the rules of the FOCUS 1.2 specification."""

import csv
import io
import json
import re
from decimal import Decimal

import pytest

from agent_spend.plugin import Tokens
from tests.report.books import book, entry, request, run_send

COSTS = ["BilledCost", "ContractedCost", "EffectiveCost", "ListCost"]
TIMES = ["BillingPeriodStart", "ChargePeriodStart", "ChargePeriodEnd", "BillingPeriodEnd"]
NEVER_NULL = [
    *("BillingAccountId", "BillingAccountName", "ChargeDescription", "InvoiceIssuerName"),
    *("PricingUnit", "ProviderName", "PublisherName", "ServiceName"),
]
FIXED = {
    "BillingCurrency": "USD",
    "ChargeCategory": "Usage",
    "ChargeClass": "",
    "ChargeFrequency": "Usage-Based",
    "CommitmentDiscountStatus": "",
    "InvoiceId": "",
    "ServiceCategory": "AI and Machine Learning",
    "ServiceSubcategory": "Generative AI",
}
NUMBERS = [*COSTS, "PricingQuantity", "ConsumedQuantity"]


@pytest.fixture
def focus(report):
    def read(*args):
        rows = list(csv.DictReader(io.StringIO(report("--focus", *args))))
        for row in rows:
            assert FIXED.items() <= row.items()
            assert all(row[name] for name in NEVER_NULL)
            assert all(re.fullmatch(r"\d+\.\d+", row[name]) for name in NUMBERS)
            times = [row[name] for name in TIMES]
            assert all(re.fullmatch(r"\d{4}-\d\d-\d\dT\d\d:\d\d:\d\dZ", it) for it in times)
            assert times == sorted(times)
            own = row.keys() - {*NUMBERS, *TIMES, *NEVER_NULL, *FIXED, "Tags", "ConsumedUnit"}
            assert all(re.fullmatch("x_[A-Z][A-Za-z]+", name) for name in own)
        return rows

    return read


def test_rows_are_days_in_utc_and_a_subscription_is_not_billed(focus):
    book(
        entry(8, "2026-11-30T23:30Z"),
        entry(0.00000002, "2026-12-01T00:30Z", provider="anthropic", project="~/api"),
        entry(2, "2026-12-30T23:30Z", billing="subscription"),
        entry(None, "2026-12-15T12:00Z", reason="no_result"),
    )
    first, unknown, last = focus(
        "--since", "2026-12-01", "--until", "2026-12-30", "--by", "project"
    )
    assert (first["BilledCost"], first["ProviderName"]) == ("0.000000020", "anthropic")
    assert (first["x_Project"], unknown["x_LowerBound"]) == ("~/api", "true")
    assert [Decimal(last[name]) for name in COSTS] == [0, 2, 0, 2]
    days = ["2026-12-01", "2026-12-30", "2026-12-31", "2027-01-01"]
    assert [last[name][:10] for name in TIMES] == days


@pytest.mark.usefixtures("exported")
def test_the_quantity_is_tokens_where_they_are_known(focus):
    run_send(request(1, tokens=Tokens(100, 20, 50)))
    assert [(it["PricingQuantity"], it["PricingUnit"]) for it in focus()] == [("120.0", "Tokens")]


def test_labels_are_exact_tags_and_no_cell_is_a_formula(focus, report):
    labels = {"team": '=1;=2,"検索"\n'}
    book(entry(1, labels=labels, weights={"=1;=2": 1}))
    (row,) = focus()
    assert (json.loads(row["Tags"]), row["x_Model"]) == (labels, "'=1,=2")
    assert ";" not in report("--focus")


def test_an_empty_ledger_gives_the_heading(report):
    assert re.fullmatch(r"BilledCost,.*\n", report("--focus"))
