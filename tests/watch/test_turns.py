"""Each turn becomes one send, whenever the watcher runs and whatever happens to the files."""

import signal
import sqlite3
import time
from contextlib import closing

import pytest

from harness.otlp import OtlpSink
from tests.ledger.support import UNPRIVILEGED
from tests.runaway.support import status
from tests.watch.support import assert_recorded, once, report, start, values, watching

on_both_stores = pytest.mark.usefixtures("_shared_ledger")


def counted(sink, usd):
    sink.wait_for(lambda: sink.total("agent_spend.cost") == pytest.approx(usd))


@pytest.mark.slow
@on_both_stores
def test_a_turn_is_counted_while_it_runs_and_has_one_span_with_its_own_times(box, sink, session):
    box.env["AGENT_SPEND_BUDGETS"] = "total=1/month stop, send=0.1"
    one = session()
    with watching(box, sink):  # its folder does not exist yet
        one.begin()
        began = one.pay(0.5)["at"]
        counted(sink, 0.5)
        one.pay(0.75)
        counted(sink, 1.25)
        shown = status(box)
        assert [send["cost_usd"] for send in shown["open_sends"]] == [1.25]
        assert shown["budgets"][0]["used_usd"] == 1.25
        assert not sink.sends
        one.end()
        ended = time.time_ns()
        session("other").turn(2)
        sink.wait_for(lambda: len(sink.sends) == 2)
    assert_recorded(box, sink, 1.25, 2)
    assert sink.sends[0].start < began < sink.sends[0].end < ended
    assert values(sink, "origin") == ["watch", "watch"]
    assert values(sink, "outcome") == ["passed", "passed"]
    assert sink.total("agent_spend.session.cost") == 3.25
    assert sink.total("agent_spend.sends") == 2


@pytest.mark.slow
@on_both_stores
def test_a_turn_that_outlasts_a_run_from_cron_is_still_one_send(box, sink, session):
    once(box, sink)
    one = session()
    one.begin()
    one.pay(1)
    once(box, sink)
    assert (sink.total("agent_spend.cost"), sink.sends) == (1, [])
    assert box.run(["agent-spend", "flush"], **sink.env()).returncode == 0
    one.pay(2)
    one.end()
    once(box, sink)
    once(box, sink)
    assert_recorded(box, sink, 3)
    assert values(sink, "unmetered") == [False]


@pytest.mark.slow
def test_after_sigkill_the_next_watcher_exports_what_was_missed(box, sink, session):
    once(box, sink)
    one, watcher = session(), start(box, sink, OTEL_METRIC_EXPORT_INTERVAL="600000")
    one.turn(1)
    one.begin()
    one.pay(2)
    sink.wait_for(lambda: report(box)["open_usd"] == 2)
    watcher.kill()
    watcher.wait()
    one.pay(4)
    one.end()
    one.turn(8)
    once(box, sink)
    by_id = {span.span_id: span.attributes["agent_spend.cost.usd"] for span in sink.sends}
    assert list(by_id.values()) == [1, 6, 8]
    assert sink.total("agent_spend.cost") == report(box)["total"]["cost_usd"] == 15


@pytest.mark.slow
def test_what_a_collector_missed_arrives_when_it_is_back(box, session):
    with OtlpSink() as sink:
        once(box, sink)
        sink.stop()
        session().turn(1)
        assert "kept" in box.run(["agent-spend", "watch", "--once"], **sink.env()).stderr
        sink.start()
        assert box.run(["agent-spend", "flush"], **sink.env()).returncode == 0
        once(box, sink)
        assert_recorded(box, sink, 1)


@pytest.mark.slow
@on_both_stores
def test_two_watchers_book_each_turn_once(box, sink, session):
    sessions = [session(f"s{number}") for number in range(5)]
    with watching(box, sink):
        second = start(box, sink)
        for turn in range(1, 4):
            for one in sessions:
                one.begin()
                one.pay(1)
            counted(sink, 15 * turn - 10)
            for one in sessions:
                one.pay(2)
                one.end()
            counted(sink, 15 * turn)
        second.send_signal(signal.SIGINT)
        assert (second.communicate(), second.returncode) == (("", ""), 0)
    assert_recorded(box, sink, *[3] * 15)


@pytest.mark.slow
def test_a_turn_that_never_ends_is_closed_and_what_follows_is_recorded_apart(box, sink, session):
    once(box, sink)
    one = session()
    one.begin()
    one.pay(1)
    one.gone.touch()
    once(box, sink)
    assert (values(sink, "outcome"), values(sink, "unmetered")) == (["died"], [True])
    one.pay(2)
    one.end()
    once(box, sink)
    assert_recorded(box, sink, 1, 2)
    assert values(sink, "unprompted") == [None, True]


@pytest.mark.slow
@on_both_stores
def test_a_turn_with_no_request_has_one_span(box, sink, session):
    once(box, sink)
    one = session()
    one.turn()
    once(box, sink)
    one.turn(1)
    once(box, sink)
    assert_recorded(box, sink, None, 1)


@pytest.mark.slow
def test_files_that_are_half_written_replaced_moved_or_deleted_lose_nothing(box, sink, session):
    one, two = session(), session("two")
    with watching(box, sink):
        one.turn(1)
        kept = one.path.read_text()
        one.begin()
        one.pay(2)
        counted(sink, 3)
        one.path.with_name("draft").write_text(kept)  # a rewind erases the turn under way
        one.path.with_name("draft").replace(one.path)
        sink.wait_for(lambda: len(sink.sends) == 2)

        one.begin()
        one.pay(4)
        counted(sink, 7)
        (box.home / "archive").mkdir()
        one.path = one.path.rename(box.home / "archive/s.jsonl")
        one.pay(8)
        counted(sink, 15)
        one.end()

        two.path = two.path.with_name("draft")
        two.turn(16, 32)
        whole, two.path = two.path.read_bytes(), two.path.with_name("two.jsonl")
        cut = whole.index(b'"usd": 32')
        two.path.write_bytes(b"{damaged\n" + whole[:cut])
        counted(sink, 31)
        with two.path.open("ab") as file:
            file.write(whole[cut:])
        counted(sink, 63)
        sink.wait_for(lambda: values(sink, "cost.usd")[-1] == 48)
        two.path.unlink()
    assert sum(values(sink, "cost.usd")) == report(box)["total"]["cost_usd"] == 63
    assert values(sink, "cost.usd")[:2] == [1, 2]
    assert values(sink, "unmetered")[:2] == [False, True]


@pytest.mark.slow
def test_an_unreadable_file_gets_one_warning_and_is_recorded_once_it_can_be_read(
    box, sink, session
):
    once(box, sink)
    sessions = [session(name) for name in "abc"]
    for usd, one in enumerate(sessions, 1):
        one.turn(usd)
    for one in sessions[:2]:
        one.path.chmod(0)
    done = box.run([*UNPRIVILEGED, "agent-spend", "watch", "--once"], **sink.env())
    assert (done.returncode, done.stderr.count("cannot read")) == (0, 1)
    assert_recorded(box, sink, 3)
    for one in sessions:
        one.path.chmod(0o600)
    once(box, sink)
    assert_recorded(box, sink, 1, 2, 3)


@pytest.mark.slow
def test_nothing_is_exported_that_the_ledger_cannot_note(box, sink, session):
    box.env["AGENT_SPEND_LEDGER"] = ledger = str(box.home / "ledger.sqlite3")
    once(box, sink)
    session().turn(1)
    with closing(sqlite3.connect(ledger)) as db:
        db.execute("BEGIN IMMEDIATE")
        done = box.run(["agent-spend", "watch", "--once"], **sink.env())
        assert (done.returncode, sink.sends) == (1, [])
        assert "the ledger cannot be used" in done.stderr
    once(box, sink)
    assert_recorded(box, sink, 1)


@pytest.mark.slow
def test_labels_are_filled_in_only_if_asked_for(box, sink, session):
    once(box, sink)
    one = session()
    one.turn(1, cwd="/srv/code/{user} shop", branch="fix/tax")
    once(box, sink, "--label", "team=search")
    one.turn(1, cwd="/srv/code/{user} shop/", branch="fix/tax")
    one.turn(1)
    once(box, sink, "--label", "where={project}@{branch}", "--label=who={user}", LOGNAME="dev")
    plain, *asked = (span.attributes for span in sink.sends)
    assert plain["team"] == "search"
    assert not any("shop" in str(value) or "tax" in str(value) for value in plain.values())
    assert [it["where"] for it in asked] == ["{user} shop@fix/tax", "unknown@unknown"]
    assert asked[0]["who"] == "dev"


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (["--label", "a={projekt}"], "'{projekt}'; use {project}"),
        (["--label", "team"], "name=value"),
        (["--since", "soon"], "is not a date"),
    ],
)
def test_a_mistake_is_named(box, options, cause):
    done = box.run(["agent-spend", "watch", "--once", *options])
    assert done.returncode == 2
    assert cause in done.stderr
