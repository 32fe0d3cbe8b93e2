"""A long send stays cheap to write, and a faulty one does not affect the others in its batch."""

import random
from contextlib import ExitStack, closing

import pytest

import agent_spend
from agent_spend import Usage
from agent_spend._engine import writer
from agent_spend._ledger import open_store
from tests.exported import restart
from tests.ledger.support import recorded

MODELS = "claude-haiku-4-5", "gpt-5.5"


def reports(chance, count, *, totals):
    """Requests, fuller copies of earlier ones, and running totals that sometimes start again."""
    total = 0
    for number in range(count):
        if totals and chance.random() < 0.4:
            total = chance.randrange(100) + (total if chance.random() < 0.95 else 0)
            yield Usage(session_cost_usd=total / 100)
            continue
        request = chance.randrange(number + 1) if chance.random() < 0.2 else number
        yield Usage(
            request_id=f"request-{request}",
            model=MODELS[request % 2],
            subagent=chance.choice([None, "explore"]),
            input_tokens=1000 + number,
            output_tokens=number,
            cost_usd=chance.choice([None, 0, 0.01]),
            is_final=chance.random() < 0.8,
        )


@pytest.mark.parametrize("seed", range(6))
def test_an_open_send_costs_what_it_will_cost_once_it_ends(exported, seed):
    with closing(open_store()) as store:
        with (
            agent_spend.budget(max_cost_usd=10**6, stop=True),
            agent_spend.send("acme", session_id="s") as send,
        ):
            for usage in reports(random.Random(seed), 60, totals=seed % 2):
                send.report(usage)
            [so_far] = (it.row for it in store.open_sends())
        [closed] = store.history()
    assert so_far.cost == closed.cost > 0
    assert so_far.weights == closed.weights


@pytest.mark.parametrize("with_totals", [False, True])
def test_the_work_for_a_report_does_not_grow_with_its_send(exported, monkeypatch, with_totals):
    sizes, tally = [], writer.tally
    monkeypatch.setattr(writer, "tally", lambda events: sizes.append(len(events)) or tally(events))

    def run_away(send):
        for number in range(1, 1000):
            send.report(Usage(cost_usd=0.01, model="m"))
            if with_totals:
                send.report(Usage(session_cost_usd=number / 100))

    with (
        agent_spend.budget(max_cost_usd=1.5, stop=True),
        pytest.raises(agent_spend.BudgetExceeded, match=r"\$1.50 spent"),
        agent_spend.send("acme", session_id="s") as send,
    ):
        run_away(send)
    assert exported.costs == [1.5]
    assert max(sizes[:-1]) < 12


def test_a_send_that_cannot_be_written_spoils_no_other(exported, monkeypatch, caplog):
    row_of = writer._row_of
    monkeypatch.setattr(
        writer, "_row_of", lambda id_, it, *rest: row_of(id_, it.runtime != "bad" and it, *rest)
    )
    with ExitStack() as sends:
        for runtime in "acme", "bad", "other":
            send = sends.enter_context(agent_spend.send(runtime, includes_nested=False))
            send.report(Usage(cost_usd=1))
        restart()  # which ends them in one batch
    assert (exported.values("agent_spend.runtime"), recorded()) == (["acme", "other"], [1, 1])
    assert "internal error" in caplog.text
    caplog.clear()
