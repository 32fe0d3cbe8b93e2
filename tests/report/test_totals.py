import csv
import io
import random
from collections import Counter
from datetime import UTC, datetime, timedelta

import pytest

import agent_spend
from agent_spend import Usage
from tests.exported import restart
from tests.report.books import book, entry

GROUPINGS = ["day", "session", "runtime", "model", "phase", "label", "label:team"]
GROUPINGS += ["hour", "week", "month", "send", "agent", "billing", "provider"]


def costs(document, field):
    return [(row[field], row["cost_usd"]) for row in document["rows"]]


def test_every_grouping_adds_up_to_what_was_exported(exported, document):
    chance = random.Random(1)
    for _ in range(200):
        with (
            agent_spend.labels(team=chance.choice("abc")),
            agent_spend.phase(chance.choice(["plan", "fix"])),
            agent_spend.send(chance.choice("xy"), session_id=chance.choice("pqrs")) as send,
        ):
            for model in chance.sample(["m1", "m2", "m3"], chance.randrange(3)):
                send.report(Usage(cost_usd=chance.random(), model=model))
    restart()

    for by in GROUPINGS:
        found = document("--by", by)
        assert found["total"]["sends"] == 200
        assert found["total"]["unmetered_sends"] == sum(exported.values("agent_spend.unmetered"))
        assert found["total"]["cost_usd"] == pytest.approx(exported.total("agent_spend.cost"))
        assert sum(row["cost_usd"] or 0 for row in found["rows"]) == pytest.approx(
            found["total"]["cost_usd"]
        )
    for by, field, attribute in [
        ("model", "model", "gen_ai.request.model"),
        ("runtime", "runtime", "agent_spend.runtime"),
        ("phase", "phase", "agent_spend.phase.name"),
        ("label:team", "label", "team"),
    ]:
        for value, cost in costs(document("--by", by), field):
            assert (cost or 0) == pytest.approx(
                exported.total("agent_spend.cost", {attribute: value})
            )


def test_days_are_in_order_and_in_local_time(document, zone):
    book(entry(1, "2026-12-02T18:15Z"), entry(2, "2026-12-02T18:14:59Z"), entry(4, "2026-11-30"))
    assert costs(document(), "day") == [("2026-11-30", 4), ("2026-12-02", 3)]
    zone("NPT-5:45")
    assert costs(document(), "day") == [("2026-11-30", 4), ("2026-12-02", 2), ("2026-12-03", 1)]


def test_until_includes_its_day_but_not_its_time(document):
    times = ["11-30 23:59:59.999", "12-01 00:00", "12-02 23:59:59.999", "12-03 00:00"]
    book(*(entry(2**power, f"2026-{time}") for power, time in enumerate(times)))
    found = document("--since", "2026-12-01", "--until", "2026-12-02")
    assert found["total"]["cost_usd"] == 2 + 4
    assert found["since"] == "2026-12-01T00:00:00+01:00"
    assert found["until"] == "2026-12-03T00:00:00+01:00"
    assert document("--since", "Dec 1 2026", "--until", "Dec 1 2026")["total"]["cost_usd"] == 2
    assert document("--until", "2026-12-01 00:00")["total"]["cost_usd"] == 1
    assert document("--since", "1900", "--until", "9000")["total"]["cost_usd"] == 15


def test_a_date_of_several_words_needs_no_quotes(document):
    book(entry(1), entry(2, "2020-01-01"))
    assert document("--since", "3", "days", "ago")["total"]["cost_usd"] == 1


def test_two_runtimes_may_use_one_session_id(document):
    book(entry(1, session_id="s"), entry(2, session_id="s", runtime="codex"), entry(0.5))
    rows = document("--by", "session")["rows"]
    assert [(row["session"], row["runtime"], row["cost_usd"]) for row in rows] == [
        ("s", "codex", 2),
        ("s", "claude", 1),
        (None, "claude", 0.5),
    ]


def test_label_is_all_labels_together_or_the_one_named(document):
    book(entry(1, labels={"team": "a", "env": "prod"}), entry(2, labels={"team": "a"}), entry(0.5))
    assert costs(document("--by", "label:team"), "label") == [("a", 3), (None, 0.5)]
    assert costs(document("--by", "label"), "label") == [
        ("team=a", 2),
        ("env=prod,team=a", 1),
        (None, 0.5),
    ]


def test_unknown_is_not_zero_but_free_is(document, report):
    book(
        entry(0, phase="free"),
        entry(0, phase="nothing known", reason="cut_request"),
        entry(None, phase="unknown", reason="no_result"),
        entry(1, phase="part", reason="cut_request", estimated=True),
    )
    rows = [row[:-1] for row in csv.reader(io.StringIO(report("--by", "phase", "--csv")))]
    assert rows == [
        ["phase", "cost_usd", "sends", "unmetered_sends", "estimated_usd", "lower_bound"],
        ["part", "1.0", "1", "1", "1.0", "True"],
        ["free", "0.0", "1", "0", "0.0", "False"],
        ["nothing known", "", "1", "1", "0.0", "True"],
        ["unknown", "", "1", "1", "0.0", "True"],
    ]
    assert [cost for _, cost in costs(document("--by", "phase"), "phase")] == [1, 0, None, None]


def test_an_unpriced_model_beside_a_priced_one_is_unknown(document):
    book(entry(3, weights={"priced": 3, "house": 0}, reason="unpriced"))
    found = document("--by", "model")
    assert costs(found, "model") == [("priced", 3), ("house", None)]
    assert (found["total"]["sends"], found["total"]["unmetered_sends"]) == (1, 1)


@pytest.mark.parametrize("by", GROUPINGS)
def test_unprompted_spend_is_cost_but_no_send(document, by):
    book(entry(1), entry(2, unprompted=True), entry(None, unprompted=True, reason="no_result"))
    assert document("--by", by)["total"] == {
        "cost_usd": 3,
        "sends": 1,
        "unmetered_sends": 0,
        "estimated_usd": 0,
        "lower_bound": True,
        "guessed_sends": 0,
    }


@pytest.mark.parametrize(
    "label",
    ["=1+1", "+1", "-1+1", "@SUM(A1)", " =1", "\uff1d1+1", "\u3000=1", '=HYPERLINK("a","b")'],
)
def test_a_label_is_no_formula_in_csv_and_is_exact_in_json(report, document, label):
    book(entry(1, labels={"team": label}))
    _, row = csv.reader(io.StringIO(report("--by", "label:team", "--csv")))
    assert row[0] == "'" + label
    assert costs(document("--by", "label:team"), "label") == [(label, 1)]


def test_a_label_is_one_cell_whatever_splits_the_csv(report):
    book(entry(1, labels={"team": '\t=1\r\n=2;=3,"検索"'}))
    _, line = report("--by", "label:team", "--csv").splitlines()
    for delimiter in ",;":
        cell = next(csv.reader([line], delimiter=delimiter))[0]
        assert cell.startswith('\\t=1\\r\\n=2;=3,"検索"')


@pytest.mark.usefixtures("shared_ledger")
def test_the_totals_give_the_periods_of_any_time_zone(document, zone):
    chance, start = random.Random(3), datetime(2026, 2, 20, tzinfo=UTC)
    days = [chance.choice([chance.randrange(70), 8, 9, 39, 40]) for _ in range(400)]
    sends = [
        (start + timedelta(day, chance.randrange(86_400)), chance.choice(["a", "b", None]), usd)
        for usd, day in enumerate(days, 1)
    ]
    book(*(entry(usd, at.isoformat(), team and {"team": team}) for at, team, usd in sends))
    forms = {"hour": "%Y-%m-%d %H:00", "day": "%Y-%m-%d", "month": "%Y-%m"}
    for rule in "UTC", "NPT-5:45", "PST8PDT,M3.2.0,M11.1.0", "LINT-14":
        zone(rule)
        for period, form in forms.items():
            wanted = Counter()
            for at, team, usd in sends:
                if at.astimezone().date().isoformat() >= "2026-02-25":
                    wanted[f"{at.astimezone():{form}}", team] += usd
            for more in (), ("--where", "runtime=claude"):  # from a label's view, and the full one
                by = "--by", period, "--by", "label:team", "--since", "2026-02-25"
                rows = document(*by, *more)["rows"]
                assert {(it[period], it["label:team"]): it["cost_usd"] for it in rows} == wanted


def test_a_time_within_a_quarter_of_an_hour_is_exact_while_the_sends_are_kept(document):
    book(entry(1, "2026-12-01 14:31"), entry(2, "2026-12-01 14:33"))
    assert document("--since", "2026-12-01 14:32")["total"]["cost_usd"] == 2
