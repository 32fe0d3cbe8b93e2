import random
from datetime import datetime, timedelta

import pytest

from tests.command import set_now

NOW = "2026-10-28T15:30:00+01:00"  # a Wednesday, just after summer time


@pytest.fixture
def parse(document, monkeypatch, capsys):
    """Gives the period that `--since` and `--until` take a text for, or raises their message."""

    def read(option, typed):
        # argparse drops a bare "--", even after "=", and the spaces around a date mean nothing.
        argument = f"--{option}={typed}" + " " * (typed == "--")
        try:
            return datetime.fromisoformat(document(argument)[option])
        except SystemExit as refusal:
            status = refusal.code
        assert status == 2
        raise ValueError(capsys.readouterr().err)

    document()
    set_now(monkeypatch, NOW)
    return lambda typed: (read("since", typed), read("until", typed))


def local(text):
    return datetime.fromisoformat(text).astimezone()


@pytest.mark.parametrize(
    ("day", "spellings"),
    [
        ("2026-10-28", "today|TODAY | 0d|wed|Wednesday|2026-10-28|20261028|2026/10/28|2026.10.28"),
        ("2026-10-27", "yesterday|1d|a day ago|tuesday|last tue|27/10/2026|10/27/2026|27.10.2026"),
        ("2026-10-25", "3 days ago|3d|3 d|3days|-3d|3d ago|last 3 days|sunday"),
        ("2026-10-21", "7d|1w|a week ago|last wednesday"),
        ("2026-08-28", "2mo|2M|2 months ago"),
        ("2025-10-28", "1y|a year ago|28 October 2025"),
        ("2026-09-05", "Sep 5|Sept 5|5 Sep|September 5th|5th of September|Sep. 5, 2026|2026-9-5"),
        ("2026-08-01", "August 1st|1-Aug-2026|1aug2026|2026-Aug-01"),
        ("2026-10-31", "Oct 31"),
        ("2025-12-24", "Dec 24"),
        ("2026-02-02", "02/02/2026"),
    ],
)
def test_a_day_runs_from_local_midnight_to_midnight(parse, day, spellings):
    start = datetime.fromisoformat(day)
    expected = (start.astimezone(), (start + timedelta(1)).astimezone())
    found = {typed: parse(typed) for typed in spellings.split("|")}
    assert found == dict.fromkeys(found, expected)


@pytest.mark.parametrize(
    ("start", "end", "spellings"),
    [
        ("2026-10-01", "2026-11-01", "october|Oct|Oct 2026|2026-10|10/2026|this month"),
        ("2026-09-01", "2026-10-01", "last month|sept|September"),
        ("2026-05-01", "2026-06-01", "May"),
        ("2025-12-01", "2026-01-01", "december"),
        ("2026-10-26", "2026-11-02", "this week"),
        ("2026-10-19", "2026-10-26", "last week"),
        ("2025-01-01", "2026-01-01", "2025|last year"),
    ],
)
def test_a_week_month_or_year_is_taken_whole(parse, start, end, spellings):
    found = {typed: parse(typed) for typed in spellings.split("|")}
    assert found == dict.fromkeys(found, (local(start), local(end)))


@pytest.mark.parametrize(
    ("moment", "spellings"),
    [
        ("2026-10-28 15:30", "now|15:30|3:30pm|today 15:30|2026-10-28T15:30|2026-10-28 15:30:00"),
        ("2026-10-28 15:30", "2026-10-28T14:30:00Z|2026-10-28 14:30 UTC|2026-10-28T09:30-05:00"),
        ("2026-10-28 15:30", "2026-10-28T15:30:00.000+0100|Oct 28, 2026 3:30 PM"),
        ("2026-10-28 14:30", "1h|60m|60 min|an hour ago|60 minutes ago"),
        ("2026-10-27 09:00", "yesterday 9am|yesterday at 9:00|Oct 27 9 am|tue 09:00"),
        ("2026-10-28 00:00", "12am"),
        ("2026-10-28 12:00", "12pm"),
        ("2026-10-24 16:30", "96h"),  # the clocks went back in between
    ],
)
def test_a_time_is_a_moment(parse, moment, spellings):
    found = {typed: parse(typed) for typed in spellings.split("|")}
    assert found == dict.fromkeys(found, (local(moment), local(moment)))


def test_the_day_on_which_the_clocks_go_back_has_25_hours(parse):
    start, end = parse("2026-10-25")
    assert end - start == timedelta(hours=25)


def test_a_month_before_the_31st_ends_in_the_shorter_month(parse, monkeypatch):
    set_now(monkeypatch, "2026-03-31 12:00")
    assert parse("1mo")[0] == local("2026-02-28")


@pytest.mark.parametrize("typed", ["01/02/2026", "1.2.2026", "01-02-2026 14:00"])
def test_an_ambiguous_date_is_refused_with_both_readings(parse, typed):
    with pytest.raises(ValueError, match=r"ambiguous.*2026-01-02 \(2 January\) or 2026-02-01"):
        parse(typed)


@pytest.mark.parametrize(
    "typed",
    [
        "",
        "soon",
        "7",
        "2026-02-30",
        "2026-13-01",
        "13/13/2026",
        "01/02/26",
        "5/6",
        "25:00",
        "13pm",
        "october 9am",
        "3 parsecs ago",
        "999999y",
        "0001-01-01",
        "9999-12-31",
        "Feb 29",
        "1.5d",
        "2026-10-28T15:30+99",
    ],
)
def test_anything_else_is_refused_with_examples(parse, typed):
    with pytest.raises(ValueError, match=r"is not a date; write it like 2026-12-01"):
        parse(typed)


def test_any_text_gives_a_period_or_a_clear_error(parse):
    chance = random.Random(1)
    words = [
        "2026",
        "10",
        "31",
        "0",
        "99",
        "-",
        "/",
        ".",
        ":",
        "T",
        "z",
        "pm",
        "may",
        "last",
        "ago",
        "d",
        "M",
        "week",
        "at",
        "+",
        "٣",
        "\x00",
        "İ",
    ]
    periods, errors = [], []
    for _ in range(1000):
        typed = chance.choice(["", " "]).join(chance.choices(words, k=chance.randrange(1, 6)))
        try:
            periods.append(parse(typed))
        except ValueError as error:
            errors.append(str(error))
    assert periods
    assert all(start <= end for start, end in periods)
    assert all("is not a date" in error or "is ambiguous" in error for error in errors)
