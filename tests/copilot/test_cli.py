"""Runs of the CLI: checkpoints, and finding a run in Copilot's files."""

import os
import shlex
import sqlite3
from contextlib import closing
from datetime import datetime

import pytest

import agent_spend
from agent_spend.plugin import Launch, find_runtime
from harness.recordings import case
from harness.sandbox import Sandbox
from tests.copilot import events as e
from tests.copilot.live import reported_requests
from tests.copilot.replay import JSON_RUN, jsonl
from tests.exported import restart
from tests.live import wait_until

REPORTED = "agent_spend.session.reported_cost.usd"
SOURCE = "agent_spend.cost.source"
RESUME = f"--resume={e.SESSION}"


def hosted_run(machine, total, *flags, records=None, opening=e.resume):
    """A run of one request. It has a journal if `records` are given."""
    asked = e.prompt()
    totals = [] if total is None else [e.checkpoint(total)]
    journal = None if records is None else [opening(), asked, *records, *totals]
    machine.run([asked, *e.printed_call(), *totals, e.result()], *flags, journal=journal)


def test_a_resumed_send_without_a_checkpoint_is_priced_alone_and_counted_once(exported, machine):
    gap = case("copilot", "checkpoint-gap")
    for run in gap.meta["invocations"]:
        machine.replay(gap, run)
        restart()
    assert exported.costs == pytest.approx([0.02288, 0.03837, 0.01545])
    assert exported.values(REPORTED) == pytest.approx([0.02288, None, 0.0767])
    assert exported.values(SOURCE) == ["reported", "estimated", "estimated"]
    assert exported.values("agent_spend.session.cost.usd")[-1] == pytest.approx(0.0767)


def test_only_the_checkpoint_after_a_gap_is_an_estimate(exported, machine):
    hosted_run(machine, 1)
    for total in (None, 3, 4):
        hosted_run(machine, total, RESUME)
    assert exported.costs == pytest.approx([1, None, 2, 1])
    assert exported.values(SOURCE) == ["reported", None, "estimated", "reported"]


def test_an_inherited_total_is_a_baseline_and_not_spend(exported, machine):
    hosted_run(machine, 5, "--continue")
    hosted_run(machine, 7, "--continue")
    assert exported.costs == pytest.approx([None, 2])
    assert exported.reasons == ["no_baseline", None]


def test_a_resume_that_a_wrapper_hides_is_seen_in_the_checkpoint(exported, machine):
    machine.run([e.prompt(), *e.printed_call(), e.checkpoint(5, totalUserRequests=4), e.result()])
    assert (exported.costs, exported.reasons) == ([None], ["no_baseline"])


@pytest.mark.parametrize(("age_ms", "cost"), [(1000, 5), (3_600_000, None)])
def test_a_hidden_resume_is_also_seen_in_the_sessions_age(age_ms, cost, exported, machine):
    result = e.result() | {"timestamp": e.NOW, "usage": {"sessionDurationMs": age_ms}}
    machine.run([e.prompt(), *e.printed_call(), e.checkpoint(5), result])
    assert exported.costs == [cost]


@pytest.mark.parametrize(
    ("command", "resumes"),
    [
        (f"copilot -r{e.SESSION} -p hi", True),
        (f"copilot -sr {e.SESSION} -phi", True),
        ("sh -c 'copilot --continue -p hi --output-format json'", True),
        ("copilot -p --continue", False),
        ("copilot -prefactor", False),
        ("xargs -r copilot -p hi", False),
    ],
)
def test_only_copilots_own_flags_say_that_it_resumes(command, resumes, exported, machine):
    args = [*shlex.split(command), "--output-format=json"]
    with agent_spend.LineReader(args, runtime="copilot", env=machine.env) as reader:
        reader.feed(jsonl([e.prompt(), *e.printed_call(), e.checkpoint(5), e.result()]))
        reader.close(0)
    assert exported.costs == [None if resumes else 5]


@pytest.mark.parametrize(
    ("flags", "session"),
    [
        ("--continue", "b2222222"),
        ("--resume a111111", "a1111111"),
        ("'--resume=My Feature'", "a1111111"),
        ("--resume", None),
        ("--resume unknown", None),
        ("-p --continue", None),
    ],
)
def test_the_plan_names_the_session_that_is_resumed(flags, session, machine):
    for age, name in enumerate(("b2222222", "a1111111")):
        machine.append([e.start()], name)
        os.utime(machine.home / f"session-state/{name}/events.jsonl", (0, 1000 - age))
    (machine.home / "session-state/a1111111/workspace.yaml").write_text("name: my feature\n")
    launch = Launch(["copilot", *shlex.split(flags)], machine.env, "/", 0)
    assert find_runtime("copilot").plan(launch).session_id == session


def test_a_killed_run_is_found_in_another_session_than_its_command_names(exported, machine):
    asked = e.prompt()
    journal = [e.start(), asked, e.record(2)]
    machine.run([asked, *e.printed_call()], RESUME, journal=journal, session="other", exit_code=-9)
    assert (exported.costs, exported.values("gen_ai.conversation.id")) == ([2], ["other"])


@pytest.mark.parametrize(
    ("keys", "billing"),
    [([True], "api"), ([False], "unknown"), ([True, False], "api"), ([None], "unknown")],
)
def test_billing_is_what_the_requests_say(keys, billing, exported, machine):
    hosted_run(machine, None, records=[e.record(isByok=own) for own in keys], opening=e.start)
    assert exported.values("agent_spend.billing") == [billing]


def test_the_journal_beats_a_stale_ledger(exported, machine):
    hosted_run(machine, 1, records=[e.record()], opening=e.start)
    machine.append([e.resume(), e.prompt(), e.record(), e.checkpoint(10)])  # a run without us
    hosted_run(machine, 12, RESUME, records=[e.record()])
    assert exported.costs == pytest.approx([1, 2])
    assert exported.values(SOURCE) == ["reported", "reported"]


@pytest.mark.parametrize(("next_step", "reason"), [(False, None), (True, "cut_request")])
def test_an_abort_can_cut_a_request_that_was_never_announced(exported, machine, next_step, reason):
    asked, step = e.prompt(), e.event("assistant.turn_start")
    printed = [asked, step, *e.printed_call(), *[step] * next_step, e.event("abort"), e.result()]
    machine.run(printed, journal=[e.start(), asked, e.record(1)])
    assert (exported.costs, exported.reasons) == ([1], [reason])


def test_a_killed_run_is_not_charged_to_the_next_checkpoint(exported, machine):
    hosted_run(machine, 1, records=[e.record(1)], opening=e.start)
    asked = e.prompt()
    journal = [e.resume(), asked, e.record(2)]
    machine.run([asked, *e.printed_call()], RESUME, journal=journal, exit_code=-9)
    hosted_run(machine, 7, RESUME, records=[e.record(4)])
    hosted_run(machine, 15, RESUME)
    assert exported.costs == pytest.approx([1, 2, 4, 8])
    assert exported.reasons == [None, "no_result", None, None]


def test_a_checkpoint_is_shared_between_models_as_their_requests_were(exported, machine):
    hosted_run(machine, 8, records=[e.record(1), e.record(3, model="gpt-5.4")], opening=e.start)
    assert exported.total("agent_spend.cost", {"gen_ai.request.model": "gpt-5.4"}) == pytest.approx(
        6
    )
    assert exported.values("gen_ai.provider.name") == ["github.copilot"]


def test_the_ledger_has_each_request_that_a_checkpoint_replaced(exported, machine, tmp_path):
    helped = e.event("session.usage_record", "a", usage=e.usage(model="gpt-5.4", isByok=False))
    records = [e.record(1), e.subagent("started", "a"), helped]
    hosted_run(machine, 3, records=records, opening=e.start)
    assert exported.costs == [3]
    with Sandbox() as box:
        found = reported_requests(
            box, e.SESSION, AGENT_SPEND_LEDGER=str(tmp_path / "ledger.sqlite3")
        )
    assert [it[:2] for it in sorted(found)] == [("main", "gpt-4.1"), ("worker", "gpt-5.4")]
    assert {datetime.fromisoformat(it[2]) for it in found} == {datetime.fromisoformat(e.NOW)}


@pytest.mark.parametrize(
    ("command", "sends"), [("plugins list", 0), ("memories", 0), ("init", 1), ("workflow run", 1)]
)
def test_only_a_subcommand_that_asks_a_model_is_a_send(command, sends, exported, machine):
    machine.run(b"", args=command.split())
    assert len(exported.sends) == sends


def test_requests_to_an_own_key_are_added_to_the_checkpoint(exported, machine):
    hosted_run(machine, 1, records=[e.record(1), e.record(isByok=True)], opening=e.start)
    hosted_run(machine, None, RESUME, records=[e.record(isByok=True)])
    hosted_run(machine, 3, RESUME)
    assert exported.costs == pytest.approx([1 + e.LIST_PRICE, e.LIST_PRICE, 2])


@pytest.mark.parametrize(("model", "is_guess"), [("gpt-4.1", False), ("deepseek-r1", True)])
def test_an_open_model_on_an_own_key_may_have_any_seller(model, is_guess, machine, exported):
    step = e.step(isByok=True, model=model)
    machine.run(b"", args=["-p", "hello"], journal=e.timed([e.start(), e.prompt(), *step], ago=-1))
    assert exported.costs[0] > 0
    assert exported.values("agent_spend.unmetered") == [is_guess]


@pytest.mark.parametrize("snapshot", [{}, {"aiCreditsStatus": "unavailable"}])
def test_a_zero_checkpoint_means_unknown(snapshot, exported, machine):
    machine.run([e.prompt(), *e.printed_call(), e.checkpoint(0, **snapshot), e.result()])
    assert (exported.costs, exported.reasons) == ([None], ["no_usage"])


def test_a_subtotal_is_a_lower_bound(exported, machine):
    subtotal = e.checkpoint(1, aiCreditsStatus="partial")
    machine.run([e.prompt(), *e.printed_call(), subtotal, e.result()])
    assert (exported.costs, exported.reasons) == ([1], ["no_usage"])


@pytest.mark.parametrize(("files", "cost", "reason"), [(True, 3, None), (False, 1, "no_usage")])
def test_requests_after_the_last_checkpoint_are_not_lost(files, cost, reason, exported, machine):
    asked = e.prompt()
    printed = [asked, *e.printed_call(), e.checkpoint(1), *e.printed_call(), e.result()]
    machine.run(printed, journal=[e.start(), asked, e.record(1), e.record(2)] if files else None)
    assert (exported.costs, exported.reasons) == ([cost], [reason])


def test_the_price_file_beats_list_prices_but_not_credits(exported, machine, monkeypatch, tmp_path):
    (tmp_path / "prices.toml").write_text('["gpt-4.1"]\ninput = 1000\noutput = 0\n')
    monkeypatch.setenv("AGENT_SPEND_PRICES", str(tmp_path / "prices.toml"))
    restart()
    hosted_run(machine, None, records=[e.record(isByok=True)], opening=e.start)
    hosted_run(machine, None, RESUME, records=[e.record(0.25)])
    assert exported.costs == pytest.approx([1, 0.25])


def test_a_killed_run_is_found_among_others_by_the_ids_that_it_printed(exported, machine):
    for other in ("a-neighbour", "z-neighbour"):
        machine.append([e.start(), e.prompt(), e.record(9)], other)
    asked = e.prompt()
    machine.run([asked, *e.printed_call()], journal=[e.start(), asked, e.record(2)], exit_code=-9)
    assert exported.costs == [2]
    assert exported.values("gen_ai.conversation.id") == [e.SESSION]


def test_a_run_that_never_reached_the_journal_is_not_given_the_last_one(exported, machine):
    machine.append([e.start(), e.prompt(), e.record(9)])
    machine.run([e.prompt(), *e.printed_call()], RESUME, exit_code=-9)
    assert (exported.costs, exported.outcomes) == ([None], ["died"])


def test_a_failed_run_is_not_charged_the_sums_of_a_killed_one(exported, machine):
    def shutdown(requests):
        sums = {"requests": {"count": requests}, "usage": e.usage(inputTokens=1000 * requests)}
        return e.event("session.shutdown", modelMetrics={"gpt-4.1": sums})

    machine.append([e.start(), e.record(), shutdown(1), e.resume(), e.record()])
    asked = e.prompt()
    journal = [e.resume(), asked, shutdown(2)]
    machine.run([asked, e.error(), e.result(1)], RESUME, journal=journal, exit_code=1)
    assert (exported.costs, exported.values("error.type")) == ([0], ["query"])


@pytest.mark.parametrize(("tokens", "reason"), [(200_001, None), (1_200_001, "no_usage")])
def test_sums_are_not_priced_as_one_long_request(tokens, reason, exported, machine):
    """If one of their requests may have been long, the price is a lower bound."""
    used = {"inputTokens": tokens, "outputTokens": 0}
    metrics = {"gpt-5.4": {"requests": {"count": 4}, "usage": used}}
    hosted_run(
        machine, None, records=[e.event("session.shutdown", modelMetrics=metrics)], opening=e.start
    )
    assert (exported.costs, exported.reasons) == (pytest.approx([tokens * 2.5e-6]), [reason])


def test_sums_that_show_more_requests_than_the_records_are_flagged(exported, machine):
    used = e.usage(inputTokens=2000, outputTokens=200)
    shutdown = e.event(
        "session.shutdown", modelMetrics={"gpt-4.1": {"requests": {"count": 2}, "usage": used}}
    )
    hosted_run(machine, None, records=[e.record(isByok=True), shutdown], opening=e.start)
    assert (exported.costs, exported.reasons) == (pytest.approx([e.LIST_PRICE]), ["no_usage"])


def fill_store(machine, rows):
    """Each row is a request's session, time and credits. Its tokens are those of `e.usage`."""
    machine.home.mkdir(exist_ok=True)
    columns = "input_tokens, output_tokens, cache_read_tokens, cache_write_tokens, total_nano_aiu"
    with closing(sqlite3.connect(machine.home / "session-store.db")) as store, store:
        store.execute(
            "CREATE TABLE assistant_usage_events "
            f"(id INTEGER PRIMARY KEY, session_id, created_at, model, initiator, {columns})"
        )
        values = "NULL, ?, ?, 'gpt-4.1', 0, 1000, 100, 0, 0, ?"
        store.executemany(f"INSERT INTO assistant_usage_events VALUES ({values})", rows)


def test_the_store_has_what_the_journal_was_still_buffering(exported, machine):
    rows = [
        (e.SESSION, "2025-12-31T23:59:59.990Z", e.aiu(100)),
        ("another", "2026-01-01T00:00:00.010Z", e.aiu(10)),
        (e.SESSION, "2026-01-01T00:00:00.010Z", e.aiu(1)),
        (e.SESSION, "2026-01-01 00:00:01", e.aiu(2)),
    ]
    fill_store(machine, rows)
    asked = e.prompt()
    machine.run([asked], RESUME, journal=[e.resume(), asked, e.record(1)], exit_code=-9)
    assert exported.costs == [3]


@pytest.mark.parametrize(
    ("usd", "fields", "cost", "reason"),
    [
        (1, {"aiCreditsStatus": "partial"}, 1, "no_usage"),
        (None, {"isByok": True}, e.LIST_PRICE, None),
    ],
)
def test_the_journal_says_more_of_a_request_that_the_store_showed_first(
    usd, fields, cost, reason, exported, machine
):
    asked = e.prompt()
    machine.append([e.start(), asked])
    fill_store(machine, [(e.SESSION, e.NOW, usd and e.aiu(usd))])
    with agent_spend.LineReader(["copilot", *JSON_RUN], env=machine.env) as reader:
        reader.feed(jsonl([asked, *e.printed_call()]))
        wait_until(lambda: exported.total("agent_spend.cost"))
        machine.append([e.record(usd, **fields)])
        reader.feed(jsonl([e.result()]))
        reader.close(0)
    assert (exported.costs, exported.reasons) == (pytest.approx([cost]), [reason])
    assert exported.total("agent_spend.cost") == pytest.approx(cost)


def test_sums_add_only_the_requests_that_the_store_lacks(exported, machine):
    fill_store(machine, [(e.SESSION, e.NOW, None)])
    metrics = {
        "gpt-4.1": {"requests": {"count": 3}, "usage": e.usage(inputTokens=3000, outputTokens=300)}
    }
    shutdown = e.event("session.shutdown", modelMetrics=metrics)
    hosted_run(machine, None, records=[shutdown], opening=e.start)
    assert (exported.costs, exported.reasons) == (pytest.approx([3 * e.LIST_PRICE]), [None])


def test_two_runs_of_one_session_at_once_book_each_request_once(exported, machine):
    first, second = e.prompt(), e.prompt()
    machine.append([e.start(), first, e.record(1), e.resume(), second, e.record(2), e.record(4)])
    for asked in (second, first):
        machine.run([asked, *e.printed_call(), e.result()], RESUME)
    assert sum(exported.costs) == 7


def test_a_run_that_is_read_late_is_not_given_the_next_ones_requests(exported, machine):
    asked = e.prompt()
    machine.append([e.start(), asked, e.record(1), e.event("session.shutdown")])
    machine.append([e.resume(), e.prompt(), e.record(2)])
    machine.run([asked, *e.printed_call(), e.result()])
    assert (exported.costs, exported.reasons) == ([1], [None])


def test_a_damaged_store_is_passed_over(exported, machine):
    machine.home.mkdir()
    (machine.home / "session-store.db").write_bytes(b"not a database" * 100)
    hosted_run(machine, None, records=[e.record(1)], opening=e.start)
    assert (exported.costs, exported.reasons) == ([1], [None])


def test_a_journal_that_lacks_a_request_gives_a_lower_bound(exported, machine):
    asked = e.prompt()
    printed = [asked, *e.printed_call(), *e.printed_call(), e.result()]
    machine.run(printed, journal=jsonl([e.start(), asked, e.record(1), e.record(2)])[:-20])
    assert (exported.costs, exported.reasons) == ([1], ["no_usage"])


def test_copilot_home_is_followed(exported, machine, tmp_path):
    machine.home = tmp_path / "elsewhere"
    machine.env["COPILOT_HOME"] = str(machine.home)
    hosted_run(machine, None, records=[e.record(1)], opening=e.start)
    assert exported.costs == [1]


def test_a_config_folder_is_relative_to_where_the_cli_goes(exported, machine, tmp_path):
    machine.home = tmp_path / "project/config"
    flags = f"-C{tmp_path}/project", "--config-dir", "config"
    hosted_run(machine, None, *flags, records=[e.record(1)], opening=e.start)
    assert exported.costs == [1]


def test_a_session_id_is_not_followed_out_of_the_folder(exported, machine):
    asked = e.prompt()
    printed = [asked, *e.printed_call(), e.result() | {"sessionId": "../outside"}]
    machine.run(printed, journal=[e.start(), asked, e.record(1)], session="../outside")
    assert exported.costs == [None]


@pytest.mark.parametrize(("exit_code", "outcome"), [(0, "passed"), (1, "failed"), (-9, "died")])
def test_text_without_files_has_a_hint(exit_code, outcome, exported, machine, caplog):
    machine.run(b"an answer\n", args=["-p", "hello"], exit_code=exit_code)
    assert (exported.costs, exported.reasons) == ([None], ["no_usage"])
    assert exported.outcomes == [outcome]
    assert "--output-format json" in caplog.text
