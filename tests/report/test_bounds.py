"""A total that may be incomplete says so: open sends, and a history that was pruned."""

import pytest

from tests.command import main
from tests.ledger.support import USD, another_process_has, keep_at_most, opened, prune
from tests.report.books import book, entry


@pytest.mark.usefixtures("shared_ledger")
def test_open_sends_count_with_their_cost_so_far(report, document, capsys):
    book(entry(1, runtime="acme"), entry(4, runtime="done"))
    with another_process_has(opened("a", 2 * USD), opened("b"), opened("c", runtime="silent")):
        found = document("--by", "runtime")
        assert [(it["cost_usd"], it["sends"], it["lower_bound"]) for it in found["rows"]] == [
            (4, 1, False),
            (3, 3, True),
            (None, 1, True),
        ]
        assert (found["open_sends"], found["open_usd"]) == (3, 2)
        assert (found["total"]["cost_usd"], found["total"]["unmetered_sends"]) == (7, 0)
        assert document("--by", "model")["total"] == found["total"]
        assert document("--until", "yesterday")["open_sends"] == 0
        note = "The total includes 3 sends still open, with $2.00 so far.\n"
        assert f"+ means at least.\n{note}" in report()
        main(["report", "--csv"])
        assert capsys.readouterr().err == note


@pytest.mark.usefixtures("shared_ledger")
def test_pruning_takes_only_what_tells_sessions_and_sends_apart(report, document, monkeypatch):
    keep_at_most(monkeypatch, 300)
    old = [entry(2, "2020-01-15 12:00", {"team": "a"}, phase="p", billing="api") for _ in range(50)]
    book(*old, *(entry(1, session_id="s") for _ in range(450)))
    prune()
    for by in "month", "hour", "runtime", "model", "billing", "phase", "label", "label:team":
        found = document("--by", by)
        figures = [found["total"][name] for name in ("cost_usd", "sends", "lower_bound")]
        assert (figures, found["pruned_until"]) == ([550, 500, False], None)
    assert document("--until", "2020-01-15 12:01")["total"]["cost_usd"] == 100
    found = document("--since", "yesterday", "--by", "session")
    assert (found["total"]["cost_usd"], found["total"]["lower_bound"]) == (300, True)
    assert "The total is a lower bound." in report("--by", "session")
    assert "are left. The ledger has pruned" in report("--by", "send", "--until", "2020")


def test_a_sum_with_a_guessed_price_is_no_lower_bound(report, document):
    book(entry(1, reason="guessed_price"), entry(2, reason="cut_request", runtime="other"))
    found = document("--by", "runtime")
    assert [
        (it["lower_bound"], it["guessed_sends"]) for it in (*found["rows"], found["total"])
    ] == [
        (True, 0),
        (False, 1),
        (False, 1),
    ]
    text = report("--by", "runtime")
    assert all(it in text for it in ("$2.00+", "$1.00~", "$3.00~", "~ includes guessed prices"))
