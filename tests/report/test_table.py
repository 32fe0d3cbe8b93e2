import sys

import pytest

from tests.report.books import book, entry


@pytest.fixture
def on_screen(report, monkeypatch):
    def run(width, *args):
        monkeypatch.setenv("COLUMNS", str(width))
        monkeypatch.setenv("TERM", "dumb")
        monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
        return report(*args).splitlines()

    return run


def test_the_table(report, zone):
    zone("IST-5:30")
    book(
        entry(1200, "2026-12-01"),
        entry(None, "2026-12-02", reason="no_result"),
        entry(300, "2026-12-03", estimated=True),
        entry(0.5, "2026-12-03", reason="cut_request"),
    )
    assert report("--since", "2026-11-30 18:00", "--until", "2026-12-03").splitlines() == [
        "Spend by day, from 2026-11-30 18:00 through 2026-12-03",
        "",
        "day              cost   sends  unmetered",
        "2026-12-01  $1,200.00       1          0  " + "█" * 30,
        "2026-12-02    unknown       1          1",
        "2026-12-03    $300.50+      2          1  ███████▋",
        "----------------------------------------",
        "total       $1,500.50+      4          2",
        "",
        "+ means at least: some of that spend is unmetered.",
        "$300.00 of the total is priced from tokens at list price.",
        "Days and times are local (IST, UTC+05:30).",
    ]


def test_a_ledger_with_no_known_cost_shows_no_dollars(report):
    book(entry(None, reason="no_usage"))
    assert "$" not in report()


def test_small_amounts_do_not_round_to_nothing(report):
    book(entry(0.0046134, phase="a"), entry(0.00000002, phase="b"))
    table = report("--by", "phase")
    assert "$0.0046 " in table
    assert "$0.00000002 " in table


def test_labels_stay_text_and_stay_in_line(report):
    labels = ["検索チーム", "e\u0301", "\x1b[2J\a", "a\nb", "\u202eevil", "{0}", ""]
    book(*(entry(9 - index, labels={"team": label}) for index, label in enumerate(labels)))
    lines = report("--by", "label:team").splitlines()[3:10]
    assert [line.partition(" $")[0] for line in lines] == [
        "検索チーム   ",
        "e\u0301            ",
        "\\x1b[2J\\x07  ",
        "a\\nb         ",
        "\\u202eevil   ",
        "{0}          ",
        '""           ',
    ]


def test_a_label_that_no_send_has_is_pointed_out(report):
    book(entry(1, labels={"team": "a"}))
    assert "No send has this label" in report("--by", "label:taem")
    assert "No send has this label" not in report("--by", "label:team")


@pytest.mark.parametrize("width", [60, 80, 200])
def test_a_table_fits_the_terminal(on_screen, width):
    book(entry(1, session_id="a" + "x" * 500 + "z", runtime="r" * 100), entry(None))
    lines = on_screen(width, "--by", "session")
    assert max(map(len, lines)) <= width
    assert any(line.startswith("axxx") and "$1.00" in line for line in lines)


def test_a_session_shows_its_day_project_and_model_in_80_columns(on_screen, document):
    one, other = (f"0199b1c2-7{it}3a-7d10-8a55-3f0c9e6b2d41" for it in "ef")
    book(
        entry(9, "2026-12-01", session_id=one, project="~/work/api", weights={"gpt-5.5": 1}),
        entry(1, "2026-12-02", session_id=one, project="~/other"),
        entry(2, session_id=other),
    )
    row = ["0199b1c2-7e", "claude", "2026-12-02", "~/work/api", "gpt-5.5", "$10.00"]
    assert on_screen(80, "--by", "session")[4].split()[:6] == row
    assert list(document("--by", "session")["rows"][0].values())[:6] == [one, *row[1:5], 10]


def test_days_without_spend_have_rows_and_a_long_run_has_one(report):
    book(entry(1, "2026-11-01"), entry(2, "2026-11-03"), entry(4, "2026-11-20"))
    lines = report("--since", "2020", "--until", "2026-11-21").splitlines()[3:9]
    assert [line[:17] for line in lines] == [
        "2026-11-01  $1.00",
        "2026-11-02  $0.00",
        "2026-11-03  $2.00",
        "(16 days)   $0.00",
        "2026-11-20  $4.00",
        "2026-11-21  $0.00",
    ]


def test_a_terminal_shows_the_most_expensive_and_a_pipe_gets_all(report, on_screen):
    book(*(entry(cost, session_id=f"s{cost}") for cost in range(1, 101)))
    assert report("--by", "session").count(" claude ") == 100
    lines = [line.split() for line in on_screen(80, "--by", "session")]
    assert [line[0] for line in lines[4:44]] == [f"s{cost}" for cost in range(100, 60, -1)]
    assert lines[44] == ["(60", "more)", "$1,830.00"]
    assert lines[46] == ["total", "$5,050.00"]
