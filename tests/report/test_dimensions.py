"""Several dimensions, filters, tokens, and sends that are divided between rows."""

import csv
import io
import random
import sys

import pytest

import agent_spend
from agent_spend.plugin import SendInfo, SessionTotal, Tokens, Usage
from tests.core.support import Total
from tests.ledger.support import USD
from tests.report.books import book, entry, request, run_send

NIGHT = {"began": "2026-11-30 23:00", "ended": "2026-12-01 01:00"}


@pytest.fixture
def rows(document):
    """Each row's key and cost."""

    def read(args):
        found = document(*args.split())["rows"]
        return [tuple(row.values())[: list(row).index("cost_usd") + 1] for row in found]

    return read


@pytest.fixture
def teams():
    book(
        entry(1, "2026-11-29", {"team": "search"}, weights={"haiku": 1}),
        entry(2, "2026-11-30", {"team": "ads"}),
        entry(8, "2026-12-01", {"team": "search"}, weights={"opus": 3, "haiku": 1}),
        entry(4, "2026-12-02", billing="subscription"),
    )


@pytest.mark.usefixtures("shared_ledger", "teams")
def test_by_repeats_and_where_and_top_narrow_it(document, rows):
    assert rows("--by month --by label:team --by model") == [
        ("2026-11", "ads", "opus", 2),
        ("2026-11", "search", "haiku", 1),
        ("2026-12", "search", "opus", 6),
        ("2026-12", None, "opus", 4),
        ("2026-12", "search", "haiku", 2),
    ]
    found = document("--by", "month", "--by", "label:team", "--by", "Months")
    assert (found["by"], [*found["rows"][0]][:2]) == ("month,label:team", ["month", "label:team"])
    assert rows("--by week") == [("2026-11-23", 1), ("2026-11-30", 14)]
    assert rows("--by billing") == [("unknown", 11), ("subscription", 4)]
    assert rows("--by month --where label:team=search --where model=haiku") == [
        ("2026-11", 1),
        ("2026-12", 2),
    ]
    assert rows("--by runtime --where label:team=ads --where label:team=(none)") == [("claude", 6)]
    assert rows("--by model --where week=2026-12-03 --where billing=Unknown") == [
        ("opus", 8),
        ("haiku", 2),
    ]
    assert rows("--top 2") == [("2026-12-01", 8), ("2026-12-02", 4)]
    cut = document("--top", "2")
    assert (cut["total"]["cost_usd"], cut["left_out"]["rows"], cut["left_out"]["cost_usd"]) == (
        15,
        2,
        3,
    )


@pytest.mark.usefixtures("teams")
def test_a_filter_that_matches_nothing_says_where_to_look(report):
    assert "team is serach. --by label:team shows" in report("--where", "label:team=serach")


@pytest.mark.usefixtures("shared_ledger", "exported")
def test_a_send_is_split_by_when_its_requests_were_paid(document, rows, zone):
    early, late = request(1, "2026-11-30 23:59:59"), request(2, "2026-12-01 00:00", agent="scout")
    run_send(early, late, **NIGHT)
    assert rows("--by day") == [("2026-11-30", 1), ("2026-12-01", 2)]
    assert document()["total"]["sends"] == 1
    assert rows("--by agent --until 2026-11-30") == [("main", 1)]
    assert rows("--by agent --since 2026-12-01") == [("scout", 2)]
    zone("UTC")
    assert rows("--by day") == [("2026-11-30", 3)]


@pytest.mark.usefixtures("shared_ledger", "exported")
@pytest.mark.parametrize(
    ("total", "expected"),
    [
        (
            10 * USD,
            [("2026-11-30", "main", 1), ("2026-12-01", None, 6), ("2026-12-01", "scout", 3)],
        ),
        (2 * USD, [("2026-11-30", "main", 0.5), ("2026-12-01", "scout", 1.5)]),
    ],
)
def test_a_total_that_replaces_the_requests_is_divided_as_they_are(rows, total, expected):
    requests = request(1, "2026-11-30 23:30"), request(3, "2026-12-01 00:30", agent="scout")
    run_send(*requests, Total(Usage.of(cost=total, model="opus[1m]")), **NIGHT)
    assert rows("--by day --by agent") == expected
    assert rows("--by model") == [("opus[1m]", total / USD)]


@pytest.mark.usefixtures("exported")
def test_neither_rounding_nor_a_wrong_clock_makes_a_row(rows):
    run_send(request(1, "1999-01-01"), Total(Usage.of(cost=USD + 2)), **NIGHT)
    assert rows("--by day --by agent") == [("2026-11-30", "main", 1.000000002)]


@pytest.mark.usefixtures("shared_ledger")
def test_every_grouping_has_the_exported_dollars_and_tokens(exported, document):
    chance, totals = random.Random(2), dict.fromkeys("pq", 0)

    def some_request():
        counts = [chance.randrange(1000) for _ in range(4)]
        return request(
            chance.choice([None, chance.random()]),
            chance.choice(["2026-11-30 23:10", "2026-11-30 23:50", "2026-12-01 00:40"]),
            chance.choice(["opus", "haiku", None]),
            chance.choice([None, "scout", "critic"]),
            (counts[0] + counts[2] + counts[3], *counts[1:]),
        )

    for _ in range(60):
        session, facts = chance.choice("pq"), [some_request() for _ in range(chance.randrange(5))]
        if (kind := chance.random()) < 0.3:
            facts.append(Total(some_request().replace(request_id=None), Usage.of(cost=USD // 7)))
        elif kind < 0.6:
            totals[session] += chance.randrange(5 * USD)
            facts.insert(chance.randint(0, len(facts)), SessionTotal(totals[session]))
        with agent_spend.labels(team=chance.choice("ab")):
            billing = SendInfo(billing=chance.choice([None, "api", "subscription"]))
            run_send(billing, *facts, session_id=session, **NIGHT)
    spans = {
        "cost_usd": "agent_spend.cost.usd",
        "input_tokens": "gen_ai.usage.input_tokens",
        "output_tokens": "gen_ai.usage.output_tokens",
        "cache_read_tokens": "gen_ai.usage.cache_read.input_tokens",
        "cache_write_tokens": "gen_ai.usage.cache_write.input_tokens",
    }
    for by in "day", "agent model", "month label:team billing", "send", "week session runtime":
        found = document("--tokens", *(f"--by={name}" for name in by.split()))
        assert found["total"]["sends"] == 60
        for field, attribute in spans.items():
            wanted = pytest.approx(sum(filter(None, exported.values(attribute))), abs=1e-9)
            assert sum(row[field] or 0 for row in found["rows"]) == wanted == found["total"][field]
    for by, attribute in ("model", "gen_ai.request.model"), ("billing", "agent_spend.billing"):
        for row in document("--by", by)["rows"]:
            counted = exported.total("agent_spend.cost", {attribute: row[by]})
            assert (row["cost_usd"] or 0) == pytest.approx(counted, abs=1e-9)


@pytest.mark.usefixtures("exported")
def test_tokens_and_the_share_from_the_cache(report, monkeypatch):
    run_send(request(1, tokens=Tokens(2_000_000, 1500, 1_500_000, 100)), session_id="x" * 36)
    head, line = (it.split() for it in report("--by", "model").splitlines()[2:4])
    assert (head[4:], line[4:7]) == (["input", "cached", "output"], ["2.0M", "75%", "1.5k"])
    (row,) = csv.DictReader(io.StringIO(report("--csv", "--tokens")))
    assert list(row.items())[7:] == [
        ("input_tokens", "2000000"),
        ("output_tokens", "1500"),
        ("cache_read_tokens", "1500000"),
        ("cache_write_tokens", "100"),
        ("cache_read_share", "0.75"),
    ]
    monkeypatch.setenv("COLUMNS", "80")
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    assert "cached" not in report("--by", "session")
    assert "cached" in report("--by", "session", "--tokens")


def test_markdown_keeps_a_label_as_text(report):
    book(entry(2, labels={"team": "a|b <img> [x](y)\n*"}), entry(1, reason="cut_request"))
    assert report("--by", "label:team", "--markdown", "--top", "1").splitlines()[2:9] == [
        "| team | cost | sends | unmetered |",
        "|---|---:|---:|---:|",
        r"| a\|b \<img\> \[x\](y)\\n\* | $2.00 | 1 | 0 |",
        "| (1 more) | $1.00+ | 1 | 1 |",
        "| total | $3.00+ | 2 | 1 |",
        "",
        r"- \+ means at least: some of that spend is unmetered.",
    ]


@pytest.mark.slow
@pytest.mark.usefixtures("shared_ledger")
def test_chargeback_works_for_customers_who_are_kept_off_the_metrics(
    exported, rows, monkeypatch, warnings
):
    def serve(customers):
        for number in customers:
            with agent_spend.labels(customer=f"c{number}", team="a"), agent_spend.phase("p"):
                run_send(request(number), session_id=f"s{number}")

    monkeypatch.setenv("AGENT_SPEND_LABELS_OFF_METRICS", '"ticket, customer"')
    serve(range(1, 251))
    for metric in "cost", "sends", "phase.cost", "session.cost":
        points = exported.points(f"agent_spend.{metric}")
        assert {(p.attributes["team"], "customer" in p.attributes) for p in points} == {
            ("a", False)
        }
    assert exported.values("customer")[-1] == "c250"
    assert rows("--by label:customer") == [(f"c{number}", number) for number in range(250, 0, -1)]
    assert warnings() == []
    monkeypatch.delenv("AGENT_SPEND_LABELS_OFF_METRICS")
    serve(range(201))
    exported.points("agent_spend.cost")
    (warning,) = warnings()
    assert "'_other'. To keep a label off the metrics, name it in AGENT_SPEND_LABELS_OFF" in warning
