"""How the watcher finds session files, and what it does when it cannot read one."""

import time

import psutil
import pytest

from agent_spend.plugin.tools import is_alive
from tests.watch.conftest import DAY
from tests.watch.support import assert_recorded, once, report, start


@pytest.mark.slow
def test_a_linked_folder_is_read_once_and_a_loop_ends(box, sink, session):
    once(box, sink)
    elsewhere, root = box.home.parent / "disk", box.home / "toy"
    elsewhere.mkdir()
    root.mkdir()
    for name, target in {
        "project": elsewhere,
        "twin": elsewhere,
        "up": "..",
        "knot": "knot",
    }.items():
        (root / name).symlink_to(target)
    (elsewhere / "back").symlink_to(root)
    (elsewhere / "self").symlink_to(".")
    (box.home / "outside.jsonl").write_text("[]\n")
    session().turn(0.144)
    once(box, sink)
    assert_recorded(box, sink, 0.144)


@pytest.mark.slow
def test_a_parser_that_crashes_fails_the_command_and_spares_the_other_sessions(box, sink, session):
    once(box, sink)
    broken = session("broken")
    broken.turn(1)
    whole = broken.path.read_text()
    broken.path.write_text('{"surprise": true}\n' + whole)
    session("sound").turn(2)
    for _ in range(2):
        done = box.run(["agent-spend", "watch", "--once"], **sink.env())
        assert done.returncode == 1
        assert "the toy session broken could not be read" in done.stderr
    assert_recorded(box, sink, 2)
    broken.path.write_text(whole)
    once(box, sink)
    assert_recorded(box, sink, 1, 2)


@pytest.mark.slow
def test_a_file_that_grows_with_no_change_event_is_followed(box, sink, session):
    """A write through a hard link in another folder makes no event, as on macOS."""
    once(box, sink)
    quiet = session()
    quiet.turn(1)
    start(box, sink)
    wait_for_sends(sink, 1)
    hidden = box.home / "held-open"
    hidden.hardlink_to(quiet.path)
    quiet.path = hidden
    quiet.turn(2)
    wait_for_sends(sink, 2)
    assert [span.attributes["agent_spend.cost.usd"] for span in sink.sends] == [1, 2]


def wait_for_sends(sink, count):
    deadline = time.monotonic() + 45  # the next full scan is a minute away
    while len(sink.sends) < count and time.monotonic() < deadline:
        time.sleep(0.05)


@pytest.mark.slow
def test_a_killed_watcher_leaves_no_process_even_while_a_parser_hangs(box, sink, session):
    once(box, sink)
    session("hangs").turn(1)
    watcher = start(box, sink)
    sink.wait_for((box.home / "parser-hangs").exists)
    (child,) = psutil.Process(watcher.pid).children(recursive=True)
    watcher.kill()
    sink.wait_for(lambda: not is_alive(child.pid))
    assert watcher.communicate() == ("", "")


@pytest.mark.slow
def test_the_watcher_fails_if_its_parsing_process_is_killed(box, sink, session):
    once(box, sink)
    session().turn(1)
    watcher = start(box, sink)
    wait_for_sends(sink, 1)
    session("hangs").turn(4)
    sink.wait_for((box.home / "parser-hangs").exists)
    psutil.Process(watcher.pid).children()[0].kill()
    assert "the process that reads the session files has died" in watcher.communicate()[1]
    assert watcher.returncode == 1
    assert_recorded(box, sink, 1)


@pytest.mark.slow
def test_a_history_of_several_batches_is_recorded_whole(box, sink, session):
    (box.cwd / "pickle.py").write_text("raise SystemExit('a module of the working folder ran')")
    long = session("long")
    for number in range(250):
        long.turn(1, ago=3 * DAY, session_id=f"inner-{number // 2}")
    for number in range(250):
        killed = session(f"killed-{number}")
        killed.begin(ago=2 * DAY)
        killed.pay(2, ago=2 * DAY)
    once(box, sink)
    assert_recorded(box, sink, history=750)
    total = report(box)["total"]
    assert (total["sends"], total["unmetered_sends"]) == (500, 250)
