"""`report --html`, as Chromium shows it."""

import random
import re
from collections import Counter
from datetime import datetime, timedelta
from html.parser import HTMLParser

import pytest

from harness.browser import open_page
from tests.command import main
from tests.report.books import book, entry

HOSTILE = '</svg></style><script>alert(1)</script><img src=x> &amp; "$title" \x1b'


class Page(HTMLParser):
    """Collects the page's elements, and the texts inside each kind."""

    def __init__(self, html):
        super().__init__()
        self.tags, self.texts, self.links, self._tag = Counter(), {}, [], None
        self.feed(html)

    def handle_starttag(self, tag, attrs):
        self.tags[tag] += 1
        self._tag = "li" if tag == "i" else tag
        self.links += [value for name, value in attrs if name.endswith(("src", "href"))]

    def handle_data(self, data):
        if data.strip():
            self.texts.setdefault(self._tag, []).append(data.strip())

    @property
    def bars(self):
        found = (re.fullmatch(r"(.*?), (.*): \$([\d,.]+)", it) for it in self.texts["title"][1:])
        return [(it[1], it[2], float(it[3].replace(",", ""))) for it in found if it]


@pytest.fixture(params=["file", pytest.param("chromium", marks=pytest.mark.stack)])
def page(request, report, tmp_path):
    def make(*args):
        path = tmp_path / "spend.html"
        assert report("--html", str(path), *args) == f"Wrote {path.as_uri()}\n"
        html = path.read_text("utf-8")
        if request.param == "chromium":
            shown = open_page(path, tmp_path / "spend.png")
            assert "CONSOLE" not in shown.stderr  # where a blocked request or script is reported
            assert (tmp_path / "spend.png").stat().st_size > 5000
            html = shown.stdout
        found = Page(html)
        assert (found.links, found.tags["script"], found.tags["img"]) == ([], 0, 0)
        return found

    return make


def days_ago(days, hours=0):
    return (datetime(2026, 6, 30, 12) - timedelta(days, hours=hours)).isoformat()


def test_an_empty_ledger_says_how_to_start(page):
    found = page()
    assert (found.texts["pre"][0][:12], found.tags["svg"]) == ("No sends yet", 0)


def test_one_day_is_drawn_by_the_hour_and_labels_stay_text(page, monkeypatch):
    book(
        entry(1, days_ago(0, 3), {"team": HOSTILE}),
        entry(2, days_ago(0, 3), {"team": "検索"}),
        entry(4, days_ago(0), {"team": "検索"}, reason="cut_request"),
        entry(0.5, days_ago(0)),
    )
    monkeypatch.setenv("AGENT_SPEND_BUDGETS", "total=10/day")
    found = page("--by", "label:team", "--where", "runtime=claude", "--until", "2026-06-30")
    label = HOSTILE.replace("\x1b", "\\x1b")
    assert found.bars == [
        ("2026-06-30 09:00", "検索", 2),
        ("2026-06-30 12:00", "検索", 4),
        ("2026-06-30 09:00", label, 1),
        ("2026-06-30 12:00", "(none)", 0.5),
    ]
    assert found.texts["li"] == ["検索", label, "(none)"]
    assert found.texts["dd"] == ["$7.50+", "4", "1 (25.0%)"]
    assert {label, "total=$10.00/day", "$10.00"} <= set(found.texts["td"])


@pytest.mark.slow
def test_a_year_adds_up_by_week_or_by_the_period_asked_for(page):
    chance, models = random.Random(1), ["opus", "haiku", "gpt"]
    sends = [(chance.randint(1, 40), day) for day in range(365) for _ in range(day % 7 // 2)]
    book(*(entry(usd, days_ago(day), weights={chance.choice(models): 1}) for usd, day in sends))
    for by, heading in ([], "Each week"), (["--by", "day"], "Each day"):
        found = page("--until", "2026-06-30", *by)
        assert found.texts["h2"][0] == heading
        assert sum(usd for *_, usd in found.bars) == sum(usd for usd, _ in sends)


@pytest.mark.slow
def test_five_thousand_customers_fit_on_one_page(page, monkeypatch):
    monkeypatch.setenv("AGENT_SPEND_BUDGETS", "customer=1000/month")
    costs = [max(1, 5000 // number) for number in range(1, 5001)]
    now = datetime.now()
    book(
        *(
            entry(usd, (now - timedelta(at % 30)).isoformat(), {"customer": f"customer-{at}"})
            for at, usd in enumerate(costs)
        )
    )
    found = page("--by", "label:customer")
    assert sum(usd for *_, usd in found.bars) == sum(costs)
    assert (len(found.texts["li"]), found.texts["li"][-1]) == (9, "(4,992 more)")
    assert found.tags["tr"] < 40


def test_a_file_that_cannot_be_written_is_named(tmp_path):
    with pytest.raises(SystemExit, match=r"cannot write .*x\.html: No such file"):
        main(["report", "--html", str(tmp_path / "missing/x.html")])
