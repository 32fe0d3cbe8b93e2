import json
import os
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest

from harness.sandbox import Sandbox
from tests.command import main
from tests.report.books import book, entry


@pytest.fixture
def ledger():
    return Path(os.environ["AGENT_SPEND_LEDGER"])


def test_a_missing_ledger_says_how_to_start_and_is_not_made():
    with Sandbox() as box:
        done = box.run(["agent-spend", "report"])
        assert (done.returncode, done.stderr) == (0, "")
        assert f"No sends yet in {box.home}/.local/state/agent-spend" in done.stdout
        assert "agent-spend run" in done.stdout
        assert not list(box.home.iterdir())


def test_an_empty_file_stays_empty(report, ledger):
    ledger.touch()
    assert "No sends yet" in report()
    assert ledger.read_bytes() == b""


def test_json_and_csv_of_an_empty_ledger_are_still_data(capsys):
    assert main(["report", "--json"]) == 0
    printed = capsys.readouterr()
    assert json.loads(printed.out)["rows"] == []
    assert "No sends yet" in printed.err
    assert main(["report", "--csv"]) == 0
    assert capsys.readouterr().out.count("\n") == 1


def test_an_empty_range_is_not_an_empty_ledger(report):
    book(entry(1))
    assert report("--until", "2020").startswith(
        "No sends through 2020-12-31. The ledger has others"
    )


def test_a_ledger_in_memory_is_explained(report, monkeypatch):
    monkeypatch.setenv("AGENT_SPEND_LEDGER", "memory")
    assert "so nothing is kept" in report()


def execute(path, statement):
    with closing(sqlite3.connect(path)) as db, db:
        db.execute(statement)


@pytest.mark.parametrize(
    ("damage", "args", "message"),
    [
        (lambda path: path.write_text("not a database\n" * 99), [], "file is not a database"),
        (lambda path: path.write_bytes(path.read_bytes()[:-9000]), [], "malformed"),
        (lambda path: execute(path, "UPDATE records SET value = x'00'"), ["--by=send"], "damaged"),
        (lambda path: execute(path, "PRAGMA user_version = 99"), [], "needs a newer agent-spend"),
    ],
)
def test_a_damaged_ledger_is_named_and_left_alone(ledger, capsys, damage, args, message):
    book(*(entry(1) for _ in range(300)))
    damage(ledger)
    before = ledger.read_bytes()
    assert main(["report", *args]) == 1
    printed = capsys.readouterr()
    assert printed.out == ""
    assert str(ledger) in printed.err
    assert message in printed.err.splitlines()[0]
    assert ledger.read_bytes() == before


def test_a_writer_does_not_hold_up_a_report(document, ledger):
    book(entry(1))
    with closing(sqlite3.connect(ledger, isolation_level=None)) as writer:
        writer.execute("BEGIN IMMEDIATE")
        assert document()["total"]["cost_usd"] == 1


@pytest.mark.parametrize(
    ("args", "message"),
    [
        ("--by team", "label:team"),
        ("--since 01/02/2026", "ambiguous"),
        ("--until soon", "'soon' is not a date"),
        ("--since today --until yesterday", "--since must come before --until"),
        ("--json --csv", "not allowed with"),
        ("--by day,model", "give --by once for each"),
        ("--where team=search", "label:team"),
        ("--where label:team", "write --where like"),
        ("--where label:team!=a", "write --where like"),
        ("--where billing=free", "api, subscription or unknown"),
        ("--where day=2026-11", "more than one day"),
        ("--top 0", "1 or more"),
        ("--session=", "needs an id"),
        ("--focus --by month", "rows for each day"),
        ("--focus --top 3", "every row"),
        ("--html=", "needs the name of a file"),
        ("--session a --by day", "--where session=ID"),
    ],
)
def test_a_bad_argument_gets_a_clear_error(capsys, args, message):
    with pytest.raises(SystemExit, match="2"):
        main(["report", *args.split()])
    assert message in capsys.readouterr().err


@pytest.mark.parametrize(
    "args",
    [
        "--top 1 --top=2",
        "--since 7d --since 1d",
        "--until 7d --until now",
    ],
)
def test_a_repeated_option_is_refused(args):
    with Sandbox() as box:
        done = box.run(["agent-spend", "report", *args.split()])
    assert (done.returncode, done.stdout) == (2, "")
    assert f"{args.split()[0]} is given twice" in done.stderr


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs /dev/full")
def test_a_full_disk_is_named():
    with Sandbox() as box:
        done = box.run(["sh", "-c", "agent-spend report >/dev/full"])
    message = "agent-spend: cannot write the output: No space left on device\n"
    assert (done.returncode, done.stderr) == (1, message)


@pytest.mark.parametrize("flags", [[], ["--json"], ["--csv"]])
def test_a_closed_pipe_is_quiet(ledger, flags):
    book(entry(1))
    reading, writing = os.pipe()
    os.close(reading)
    with Sandbox() as box:
        command = ["agent-spend", "report", *flags]
        process = box.popen(command, stdout=writing, AGENT_SPEND_LEDGER=str(ledger))
        os.close(writing)
        assert (process.stderr.read(), process.wait()) == ("", 0)


def test_an_ascii_terminal_gets_ascii_and_csv_stays_utf8(ledger):
    book(entry(1, labels={"team": "検索"}))
    with Sandbox() as box:
        command = ["agent-spend", "report", "--by", "label:team"]
        env = {"AGENT_SPEND_LEDGER": str(ledger), "PYTHONIOENCODING": "ascii"}
        assert "\\u691c\\u7d22  $1.00       1          0  ####" in box.run(command, **env).stdout
        assert '"検索",1.0' in box.run([*command, "--csv"], **env).stdout


@pytest.mark.parametrize(
    ("command", "option"), [("report", "--where"), ("reconcile", "--tolerance")]
)
def test_the_help(capsys, command, option):
    with pytest.raises(SystemExit, match="0"):
        main([command, "--help"])
    assert option in capsys.readouterr().out
