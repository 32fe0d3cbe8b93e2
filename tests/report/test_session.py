"""`report --session`."""

import csv
import io

import pytest

from agent_spend.plugin import SendInfo, Tokens, Unmetered, Usage
from tests.command import main
from tests.core.support import Total
from tests.exported import restart
from tests.ledger.support import FORMAT_1, USD, another_process_has, make, opened
from tests.report.books import book, entry, request, run_send


@pytest.fixture
def session(shared_ledger, exported):
    def at(clock):
        return f"2026-12-01 {clock}"

    run_send(
        request(1, at("10:00:01")),
        request(2, at("10:00:02"), "haiku", "scout"),
        request(3, at("10:20:03"), "haiku", "scout"),
        Total(Usage(model="opus", cost_usd=1.5), Usage(model="haiku", cost_usd=5)),
        session_id="abc-1",
        began=at("10:00"),
        ended=at("10:30"),
    )
    run_send(
        request(4, at("11:00:01")),
        Total(Usage(model="opus", cost_usd=3)),
        Unmetered("cut_request"),
        session_id="abc-1",
        began=at("11:00"),
        ended=at("11:30"),
    )
    run_send(request(9), session_id="abd")
    restart()


@pytest.mark.usefixtures("session")
def test_a_session_is_a_tree_that_adds_up(report, document):
    title, *lines, _ = report("--session", "abc").splitlines()
    assert (title[:20], title[-10:]) == ("Session abc-1 (acme,", "), 2 sends")
    assert lines == [
        "",
        "send, agent, request                                  cost",
        "2026-12-01 10:30:00 passed                           $6.50",
        "├─ scout                                             $5.00",
        "│  ├─ 10:00:02 haiku                                 $2.00",
        "│  └─ 10:20:03 haiku                                 $3.00",
        "├─ main                                              $1.00",
        "│  └─ 10:00:01 opus                                  $1.00",
        "└─ (not explained by requests)                       $0.50",
        "2026-12-01 11:30:00 passed, unmetered: cut_request   $3.00+",
        "└─ main                                              $3.00",
        "   ├─ 11:00:01 opus                                  $4.00",
        "   └─ (not explained by requests)                   -$1.00",
        "-----------------------------------------------------------",
        "total                                                $9.50+",
        "",
        "+ means at least.",
    ]
    tree = document("--session", "abc")
    assert tree["cost_usd"] == document("--where", "session=abc-1")["total"]["cost_usd"]
    paid = tree["children"][0]["children"][0]["children"][1]
    assert (paid["kind"], paid["time"], paid["cost_usd"]) == (
        "request",
        "2026-12-01T10:20:03+01:00",
        3,
    )
    leaves = csv.DictReader(io.StringIO(report("--session", "abc", "--csv")))
    assert [float(leaf["cost_usd"]) for leaf in leaves] == [2, 3, 1, 0.5, 4, -1]
    assert "| ├─\u00a0scout | $5.00 |" in report("--session", "abc", "--markdown")


def test_a_prefix_must_name_one_session(report, capsys):
    book(entry(1, session_id="s1"), entry(2, session_id="s10"))
    assert report("--session", "s1").startswith("Session s1 (claude), 1 send\n")
    for prefix, message in ("s", "give more of one:\n  s1\n  s10\n"), ("x", "no session begins"):
        with pytest.raises(SystemExit, match="2"):
            main(["report", "--session", prefix])
        assert message in capsys.readouterr().err


def test_sends_of_format_1_and_open_ones_are_in_the_tree(document, path):
    make(path, FORMAT_1)
    assert document("--session", "res")["cost_usd"] == 2.5
    with another_process_has(opened("a", USD, session_id="resumable")):
        *_, last = document("--session", "res")["children"]
    assert (last["remark"], last["cost_usd"], last["lower_bound"]) == ("open", 1, True)


@pytest.mark.usefixtures("exported")
def test_the_tree_has_the_dollars_of_each_kind_of_token(report, document):
    # For a million tokens: $5 of input, $0.50 of reads, $6.25 or $10 of writes, and $25 of output.
    tokens = 100_000, 4_000, 60_000, 30_000, 10_000, 2
    paid = request(0.425, model="claude-opus-4-5", tokens=tokens)
    run_send(SendInfo(provider="anthropic"), paid, request(1, model="house", tokens=(10, 10)))
    tree = document("--session", "s")
    uses = "input", "cache_read", "cache_write", "output", "other"
    assert [tree[f"{use}_usd"] for use in uses] == pytest.approx([0.05, 0.03, 0.225, 0.1, 1.02])
    *_, total, _, note, _ = report("--session", "s").splitlines()
    assert total.split()[2:] == ["$0.05", "$0.03", "$0.23", "$0.10", "$1.02"]
    assert note.startswith("The total is made of: input $0.05, cache read $0.03,")


@pytest.mark.usefixtures("exported")
def test_a_cost_is_split_by_kind_of_use(document):
    def parts(usage, session_id):
        run_send(usage, session_id=session_id)
        tree = document("--session", session_id)
        return [
            tree[f"{it}_usd"] for it in ("input", "cache_read", "cache_write", "output", "other")
        ]

    tokens = Tokens(300_000, 1000, 200_000, 50_000, 10_000, web_searches=2)
    long = Usage.of(tokens, model="claude-sonnet-4-5")
    assert parts(long, "listed") == [0.3, 0.12, 0.42, 0.0225, 0.02]
    odd = long.replace(cost=1001, web_searches=0)
    assert sum(round(part * USD) for part in parts(odd, "reported")[:4]) == 1001
    assert parts(long.replace(model="acme", cost_usd=1), "unlisted") == [0, 0, 0, 0, 1]
