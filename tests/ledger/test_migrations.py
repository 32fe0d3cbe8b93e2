"""Ledgers of formats 1 and 2, as the releases wrote them on SQLite and on Redis.

Each has four sends. The first two have the label team=búsqueda, and the budget key `release`:

    acme/resumable    a running total of $2, in the phase `plan`
    acme/resumable    $0.50, and then cancelled. It is also under the daily budget `daily`
    other/inherited   a running total of $9, with no baseline
    other/plan        $0.25, on a subscription in format 2

Format 2 also has $0.06 that `watch` read from `transcript.jsonl`, and two sends under `release` of
a process that was killed: one of $4 that had ended, and an open one with a running total of $8.
"""

import json
import os
import re
import signal
import sqlite3
from contextlib import closing
from itertools import count

import pytest

import agent_spend
from agent_spend._ledger import open_store, retention
from agent_spend._ledger.posting import Selection
from agent_spend._ledger.redis_server import RedisServer
from agent_spend._ledger.totals import account_scope
from tests.command import main
from tests.core.support import spend
from tests.ledger.support import OLD, USD, finish, held, make, recorded, start_owner, stored

SESSION = "5f0c9e6b-7f3a-4d10-8a55-3f0c9e6b2d41"
BILLS = {1: 2.75, 2: 14.81}


@pytest.fixture
def load(shared_ledger, request):
    def run(number):
        if not shared_ledger.startswith("redis"):
            make(shared_ledger, (OLD / f"format-{number}.sql").read_text("utf-8"))
            return
        client = request.getfixturevalue("server").client
        for line in (OLD / f"format-{number}.redis.jsonl").read_text().splitlines():
            if ":owner:" not in line:  # a lease, which has run out by now
                client.execute_command(*json.loads(line))

    return run


@pytest.fixture
def costs(capsys):
    """Each row's cost in a report."""

    def run(by):
        assert main(["report", "--json", "--by", by]) == 0
        rows = json.loads(capsys.readouterr().out)["rows"]
        return {next(iter(row.values())): row["cost_usd"] for row in rows}

    return run


def command(service, *argv):
    env = service.sink.env() | {"AGENT_SPEND_LEDGER": os.environ["AGENT_SPEND_LEDGER"]}
    done = service.box.run(["agent-spend", *argv], **env)
    assert (done.returncode, done.stderr) == (0, "") or argv[0] == "watch", done.stderr


@pytest.mark.parametrize("number", [1, 2])
def test_reports_baselines_and_budgets_carry_on(exported, load, costs, warnings, number):
    load(number)
    assert costs("label:team") == {"búsqueda": 2.5, None: pytest.approx(BILLS[number] - 2.5)}
    assert costs("phase")["plan"] == costs("model")["acme-large"] == 2
    assert (costs("session")["resumable"], costs("session")["inherited"]) == (2.5, None)
    assert stored("inherited", "other")[:2] == (0, 9 * USD)
    assert stored("plan", "other").subscription == (USD // 4 if number == 2 else 0)
    with closing(open_store()) as store:
        [day] = account_scope("key:day:daily").cells("day", 1_798_675_200, None)
        assert store.read(Selection(totals=(day,))).totals[day].extra == USD // 2
        assert retention.days(store) == (400 if number == 2 else 90)
    with agent_spend.budget(max_cost_usd=4 if number == 1 else 16, key="release"):
        spend("resumable", session_cost_usd=4)
        with pytest.raises(agent_spend.BudgetExceeded, match=r"\$(4|16).00 spent"):
            spend("resumable", session_cost_usd=5)
    assert (exported.costs[-1], warnings()) == (1.5, [])


@pytest.mark.slow
def test_what_a_killed_process_left_is_delivered(service, load, costs):
    load(2)
    command(service, "flush")
    assert (sorted(service.costs), service.sink.total("agent_spend.cost")) == ([4, 8], 12)
    assert (costs("runtime")["acme"], held("key:None:release")) == (14.5, [14.5 * USD])


def watch(service, *sessions):
    """Reads the old ledger's transcript again. A session is a name and a function on its lines."""
    folder = service.box.home / ".claude/projects/-app"
    folder.mkdir(parents=True)
    for name, changed in sessions:
        transcript = (OLD / "transcript.jsonl").read_text().replace(SESSION, name)
        (folder / f"{name}.jsonl").write_text(changed(transcript))
    command(service, "watch", "--once")


@pytest.mark.slow
def test_what_was_watched_is_not_counted_again_even_in_a_copy(service, load, costs):
    load(2)
    watch(service, (SESSION, str), (SESSION.replace("5f", "6a"), str))
    assert costs("runtime")["claude"] == 0.06


@pytest.mark.slow
def test_only_the_turns_that_an_old_watcher_lacked_are_added(service, load, costs):
    """A request's key may not be convertible, as for Copilot's credits. Here none of them is."""

    def with_two_more_turns(turn):
        days = "2026-11-30", "2026-12-01", "2026-12-02"
        turns = (turn.replace("2026-12-01", day).replace("AAAA", day[-2:] * 2) for day in days)
        return "".join(
            re.sub(r'"(p1|u1|a1|a2|s1|req_.|gateway-7)"', rf'"\1-{number}"', text)
            for number, text in enumerate(turns)
        )

    load(2)
    watch(service, (SESSION, with_two_more_turns))
    assert costs("runtime")["claude"] == 0.18


KILLED = """
    from agent_spend._ledger import migrations
    steps, writes = int(os.environ["STEPS"]), migrations._Batch.writes

    def count(batch):
        global steps
        if (steps := steps - 1) < 0:
            os.kill(os.getpid(), signal.SIGKILL)
        return writes(batch)

    migrations._Batch.writes, migrations._AT_ONCE = count, 2
    open_store().touch()
"""


@pytest.mark.slow
def test_a_migration_that_is_killed_again_and_again_loses_nothing(service, load, costs):
    load(2)
    ends = []
    while 0 not in ends:
        process = start_owner(service, KILLED, STEPS=str(2 + 2 * len(ends)))
        ends.append(process.wait(timeout=120))
    assert set(ends) == {-signal.SIGKILL, 0}
    assert sum(filter(None, costs("month").values())) == pytest.approx(BILLS[2])
    assert (len(recorded()), held("key:None:release")) == (6, [14.5 * USD])
    assert stored("plan", "other").subscription == USD // 4


@pytest.mark.slow
def test_processes_may_start_at_once(service, load, costs):
    load(2)
    source = "input(); ledger.post([closed(str(os.getpid()))]); ledger.close()"
    workers = [start_owner(service, source) for _ in range(4)]
    for worker in workers:
        print(file=worker.stdin, flush=True)
    finish(workers)
    assert costs("runtime")["acme"] == pytest.approx(14.5 + 4e-9, abs=1e-12)


@pytest.mark.parametrize("shared_ledger", ["redis"], indirect=True)
def test_another_process_may_finish_the_upgrade_at_any_moment(server, load, costs, monkeypatch):
    def upgrade_with_another_before(step):
        calls, usual = count(), RedisServer._call

        def call(*args, **options):
            if next(calls) == step:
                recorded()
            return usual(*args, **options)

        with monkeypatch.context() as patch:
            patch.setattr(RedisServer, "_call", call)
            assert len(recorded()) == 6
        return next(calls) > step

    for step in count():
        server.client.flushall()
        load(2)
        was_overtaken = upgrade_with_another_before(step)
        assert sum(filter(None, costs("month").values())) == pytest.approx(BILLS[2])
        if not was_overtaken:
            break


def test_nothing_of_the_old_format_is_left(load, shared_ledger, request):
    load(2)
    recorded()
    if shared_ledger.startswith("redis"):
        assert request.getfixturevalue("server").client.keys("*:[12]:*") == []
    else:
        with closing(sqlite3.connect(shared_ledger)) as db:
            tables = db.execute("SELECT name FROM sqlite_master WHERE type = 'table'").fetchall()
        assert tables == [("records",), ("totals",)]


def test_a_report_says_that_an_old_release_has_pruned_sends(path, capsys):
    make(path, (OLD / "format-1.sql").read_text("utf-8") + "DELETE FROM sends WHERE id = 1;")
    main(["report", "--json"])
    found = json.loads(capsys.readouterr().out)
    assert (found["total"]["cost_usd"], found["pruned_until"] is None) == (0.75, False)
