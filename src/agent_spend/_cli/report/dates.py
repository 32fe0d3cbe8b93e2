"""Reads dates and times as people type them. Without a zone they are local time."""

import re
from calendar import monthrange
from contextlib import suppress
from datetime import date, datetime, time, timedelta
from typing import NamedTuple

EXAMPLES = "2026-12-01, '2026-12-01 14:30', today, yesterday, 7d, '3 days ago' or 'Dec 1'"

_WEEKDAYS = ("monday", "tuesday", "wednesday", "thursday", "friday", "saturday", "sunday")
_AGO = re.compile(r"(?:last |past |-)?(\d{1,6}|an?(?= )) ?([a-z]+?)s?(?: ago)?")
_MINUTES = {"m": 1, "min": 1, "minute": 1, "h": 60, "hr": 60, "hour": 60}
_DAYS = {"d": 1, "day": 1, "w": 7, "wk": 7, "week": 7}
_MONTHS = {"mo": 1, "month": 1, "y": 12, "yr": 12, "year": 12}
_CLOCK = re.compile(
    r"(?:(?P<day>.+?)(?: at | |(?<=\d)t))?"
    r"(?P<hour>\d\d?)(?=:| ?[ap]m)(?P<rest>(?::\d\d){0,2}(?:\.\d+)?)"
    r" ?(?P<half>[ap]m)? ?(?P<zone>z|utc|[+-]\d\d(?::?\d\d)?)?"
)


class TimeRange(NamedTuple):
    """From `start` up to, but not at, `end`. For a time of day the two are the same."""

    start: datetime
    end: datetime


class _AmbiguousDateError(Exception):
    """The text names two different days."""


def parse(typed: str, now: datetime) -> TimeRange:
    """Read a typed date or time, or raise a `ValueError` with a message for the user."""
    text = re.sub(r"(?<=\d)M$", "mo", typed.strip())  # 3M is months, 3m is minutes
    text = " ".join(text.lower().replace(",", " ").split())
    try:
        return _time_range(text, now.astimezone())
    except _AmbiguousDateError as days:
        raise ValueError(f"{typed!r} is ambiguous; write {days}") from None
    except (ValueError, OverflowError, OSError):
        raise ValueError(f"{typed!r:.60} is not a date; write it like {EXAMPLES}") from None


def day_of(typed: str) -> date:
    """Read one day that is written with its year, or raise `ValueError`."""
    if re.search(r"\b\d{4}\b", typed):
        start, end = parse(typed, datetime.now())
        if (end.date() - start.date()).days <= 1:
            return start.date()
    raise ValueError(f"{typed!r:.60} is not a day with its year; write it like 2026-12-01")


def _time_range(text: str, now: datetime) -> TimeRange:
    if text == "now":
        return TimeRange(now, now)
    if (ago := _AGO.fullmatch(text)) and (period := _ago(ago[1], ago[2], now)):
        return period
    if clock := _CLOCK.fullmatch(text):
        moment = _time_of_day(clock, now.date())
        return TimeRange(moment, moment)
    return _whole_days(*_days(text, now.date()))


def _whole_days(first: date, last: date) -> TimeRange:
    midnights = (datetime.combine(day, time.min) for day in (first, last + timedelta(1)))
    return TimeRange(*(midnight.astimezone() for midnight in midnights))


def _ago(number: str, unit: str, now: datetime) -> TimeRange | None:
    """Read `3 days ago`. A unit of a day or more gives a whole day, so its total is complete."""
    count = int(number) if number.isdigit() else 1
    if unit in _MINUTES:
        moment = (now - timedelta(minutes=count * _MINUTES[unit])).astimezone()
        return TimeRange(moment, moment)
    if unit in _DAYS:
        day = now.date() - timedelta(count * _DAYS[unit])
    elif unit in _MONTHS:
        day = _months_before(now.date(), count * _MONTHS[unit])
    else:
        return None
    return _whole_days(day, day)


def _months_before(day: date, count: int) -> date:
    year, month = divmod(day.year * 12 + day.month - 1 - count, 12)
    return date(year, month + 1, min(day.day, monthrange(year, month + 1)[1]))


def _time_of_day(clock: re.Match[str], today: date) -> datetime:
    day, last = _days(clock["day"] or "today", today)
    hour = int(clock["hour"])
    if day != last or (clock["half"] and not 1 <= hour <= 12):
        raise ValueError
    if clock["half"]:
        hour = hour % 12 + (12 if clock["half"] == "pm" else 0)
    zone = "Z" if clock["zone"] in ("z", "utc") else clock["zone"] or ""
    return datetime.fromisoformat(f"{day}T{hour:02}{clock['rest']}{zone}").astimezone()


def _days(text: str, today: date) -> tuple[date, date]:
    """Return the first and the last day of what the text names."""
    monday = today - timedelta(today.weekday())
    match text.split():
        case ["today" | "yesterday" as word]:
            day = today - timedelta(word == "yesterday")
            return day, day
        case ["this" | "last" as which, "week"]:
            first = monday - timedelta(weeks=which == "last")
            return first, first + timedelta(6)
        case ["this" | "last" as which, "month"]:
            return _month_of(_months_before(today, which == "last"))
        case ["this" | "last" as which, "year"]:
            return _calendar_days(str(today.year - (which == "last")), today)
    for weekday, name in enumerate(_WEEKDAYS):
        if text.removeprefix("last ") in (name, name[:3]):
            back = (today.weekday() - weekday) % 7 or 7 * text.startswith("last ")
            return today - timedelta(back), today - timedelta(back)
    return _calendar_days(text, today)


def _month_of(day: date) -> tuple[date, date]:
    return day.replace(day=1), day.replace(day=monthrange(day.year, day.month)[1])


def _calendar_days(text: str, today: date) -> tuple[date, date]:
    """Read a day, a month or a year, in figures or with a month's name."""
    text = re.sub(r"(?<=\d)(st|nd|rd|th)\b|\bof\b|(?<=\bsep)t\b", "", text)
    text = re.sub(r"^(\d{4})(\d\d)(\d\d)$", r"\1 \2 \3", text)
    text = " ".join(re.findall(r"\d+|[^\d\s./-]+", text))
    day_formats = "%Y %m %d", "%d %m %Y", "%m %d %Y", "%d %b %Y", "%b %d %Y", "%Y %b %d"
    if days := _possible_dates(text, *day_formats):
        if len(days) > 1:
            raise _AmbiguousDateError(" or ".join(f"{day} ({day.day} {day:%B})" for day in days))
        return days[0], days[0]
    if months := _possible_dates(text, "%Y %m", "%m %Y", "%b %Y", "%Y %b"):
        return _month_of(months[0])
    if years := _possible_dates(text, "%Y"):
        return years[0], years[0].replace(month=12, day=31)
    # With no year, a month is the last one of that name to have begun.
    if dated := _possible_dates(f"{text} 2000", "%b %Y", "%b %d %Y", "%d %b %Y"):
        return _calendar_days(f"{text} {today.year - (dated[0].month > today.month)}", today)
    raise ValueError


def _possible_dates(text: str, *formats: str) -> list[date]:
    """Find each date that the text can be, with the month's name short or in full."""
    found = set()
    for spelling in {*formats, *(short.replace("%b", "%B") for short in formats)}:
        with suppress(ValueError):
            found.add(datetime.strptime(text, spelling).date())
    return sorted(found)
