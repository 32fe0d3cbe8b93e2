"""`agent-spend` with no arguments, the live view of `watch`, and the note on unread files."""

import os
import re
from datetime import UTC, datetime, timedelta

import pytest

from harness.terminal import CTRL_C, Terminal
from tests.report.books import book, entry
from tests.watch.conftest import DAY, box, session  # noqa: F401


def lines_of(box, *args, **env):  # noqa: F811
    done = box.run(["agent-spend", *args], **env)
    assert (done.returncode, done.stderr) == (0, "")
    return [re.split(r"  +", line) for line in done.stdout.splitlines()]


@pytest.mark.slow
def test_one_command_reads_the_files_and_shows_recent_spend(box, session):  # noqa: F811
    assert lines_of(box)[0][0].startswith("No sends yet")
    session("old").turn(64, ago=40 * DAY, cwd="/srv/old")
    assert ["projects of all time", "cost"] in lines_of(box)
    session("0199b1c2-7f3a").turn(1, 2, cwd="/srv/api")
    session("other").turn(0.5, cwd="/srv/web")
    found = lines_of(box, AGENT_SPEND_BUDGETS="total=10/month")
    rows = {line[0]: line[1:] for line in found}
    assert [rows[it][:2] for it in ("today", "this week", "this month")] == [["$3.50", "2"]] * 3
    assert (rows["/srv/api"][0], rows["toy-model"][0]) == ("$3.00", "$3.50")
    assert rows["0199b1c2"][1:4] == ["/srv/api", "toy-model", "$3.00"]
    assert rows["total=$10.00/month"][1:3] == ["$3.50", "$6.50"]
    assert "/srv/old" not in rows


@pytest.mark.slow
def test_report_says_when_session_files_are_newer_than_the_ledger(box, session):  # noqa: F811
    def is_behind():
        return "newer than the ledger" in box.run(["agent-spend", "report"]).stderr

    (one := session()).turn(1)
    assert is_behind()
    assert not (box.home / ".local").exists()
    lines_of(box)
    assert not is_behind()
    one.begin()
    one.pay(2)
    lines_of(box)
    assert not is_behind()
    one.pay(4)
    assert is_behind()


@pytest.mark.slow
def test_watch_at_a_terminal_is_a_live_view(box, session):  # noqa: F811
    with Terminal(box, ["agent-spend", "watch"], AGENT_SPEND_BUDGETS="total=10/day") as screen:
        screen.wait_for("Today: $0.00 in 0 sends", "No send is under way.")
        (one := session("[bold]s")).begin()
        one.pay(2)
        screen.wait_for("Today: $2.00+ in 1 send", "[bold]s", "$8.00")
        one.pay(1)
        one.end()
        screen.wait_for("Today: $3.00 in 1 send", "$7.00")
        screen.press(CTRL_C)
        assert screen.process.wait() == 0


@pytest.mark.slow
def test_a_window_begins_with_the_first_request_after_the_last_one(box, path):  # noqa: F811
    def shown():
        lines = lines_of(box, AGENT_SPEND_LEDGER=str(path), TZ=os.environ["TZ"])
        return "\n".join(map("  ".join, lines))

    now = datetime.now(UTC)
    ago = [(now - timedelta(hours=hours)).isoformat() for hours in range(9)]
    book(entry(1, ago[8]), entry(2, ago[4]), entry(32, ago[1], billing="api"))
    assert "5 hours" not in shown()
    book(entry(4, ago[2]), entry(8, ago[0], billing="subscription"))
    end = (now + timedelta(hours=3)).astimezone()
    assert re.search(rf"claude's 5 hours to {end:%H}:00 +\$12.00 +2 ", shown())
