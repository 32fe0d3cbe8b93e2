"""Services and commands on a ledger that is crowded, restarted, replaced or closed to writing."""

import json
from contextlib import ExitStack

import pytest

from tests.internals import GO_QUIET
from tests.ledger.support import (
    DISK_FULL,
    UNPRIVILEGED,
    USD,
    finish,
    hear,
    in_use,
    locked,
    recorded,
    rows,
    start_workers,
    stored,
    tell,
)
from tests.run.runner import PLUGINS, SPEND, metered, until

REFUSED = 77
SERVICE = """
    agent_spend.configure()
    print("ready", flush=True)
    for line in sys.stdin:
        exec(line)
        print("done", flush=True)
"""
BEGIN = "send = (sending := agent_spend.send('acme', session_id='s')).__enter__()"
END = "sending.__exit__(None, None, None)"


def do(worker, *lines):
    for line in lines:
        tell(worker, line)
        assert hear(worker) == "done"


def reports(total):
    return f"send.report(Usage(session_cost_usd={total}))"


def command(service, ledger, *argv, **env):
    env |= service.sink.env() | {"AGENT_SPEND_LEDGER": str(ledger), "PYTHONPATH": str(PLUGINS)}
    return service.box.run(argv, **env)


def report(service, ledger):
    return json.loads(command(service, ledger, "agent-spend", "report", "--json").stdout)


@pytest.mark.slow
def test_sixteen_processes_with_a_hundred_agents_each_lose_nothing(service, shared_ledger):
    source = """
        import asyncio

        async def agent(session):
            for _ in range(5):
                with agent_spend.send("acme", session_id=session) as send:
                    await asyncio.sleep(0)
                    send.report(Usage(cost_usd=0.01))

        async def main():
            await asyncio.gather(*(agent(f"{os.getpid()}-{number}") for number in range(100)))

        agent_spend.configure()
        print("ready", flush=True)
        input()
        asyncio.run(main())
    """
    workers = start_workers(service, source, shared_ledger, 16)
    for worker in workers:
        tell(worker, "go")
    for worker in workers:
        # On a busy machine one may be kept waiting long enough to say so.
        assert "missing" not in worker.communicate(timeout=240)[1]
        assert worker.returncode == 0
    total = report(service, shared_ledger)["total"]
    assert (total["cost_usd"], total["sends"], total["lower_bound"]) == (80, 8000, False)
    command(service, shared_ledger, "agent-spend", "flush")  # an exit may have run out of time
    assert service.sink.total("agent_spend.cost") == pytest.approx(80)


@pytest.mark.slow
@pytest.mark.parametrize("start", ["work()", "asyncio.run(on_a_loop())"])
def test_tight_loops_pass_a_fail_closed_budget_by_one_send_each(service, shared_ledger, start):
    source = f"""
        import asyncio

        def work():
            for _ in range(1100):
                try:
                    spend(0.01)
                except agent_spend.BudgetExceeded as refusal:
                    if "used up" in str(refusal):
                        return

        async def on_a_loop():
            work()

        agent_spend.configure()
        print("ready", flush=True)
        input()
        {start}
    """
    budgets = "total=10/month fail-closed"
    workers = start_workers(service, source, shared_ledger, 8, AGENT_SPEND_BUDGETS=budgets)
    for worker in workers:
        tell(worker, "go")
    for worker in workers:
        assert "missing" not in worker.communicate(timeout=240)[1]
    assert 1000 <= len(service.sink.sends) == len(rows()) <= 999 + len(workers)


@pytest.mark.slow
def test_an_exit_that_must_give_up_says_what_it_dropped(service, path):
    [worker] = start_workers(service, SERVICE, str(path), 1)
    do(worker, "spend(1)")
    with locked():
        do(worker, "spend(2)", "spend(0.5)")
        _, errors = worker.communicate(timeout=120)
    assert "2 sends costing $2.50 could not be written to the ledger" in errors
    assert (worker.returncode, service.costs, recorded()) == (0, [1, 2, 0.5], [1])


@pytest.mark.slow
def test_totals_that_end_out_of_order_are_counted_once(service, shared_ledger):
    slow, quick = workers = start_workers(service, SERVICE, shared_ledger, 2)
    do(slow, BEGIN, reports(5.0), END, BEGIN, reports(5.1))
    do(quick, BEGIN, reports(5.2), END)
    do(slow, END, BEGIN, reports(5.3), END)
    finish(workers)
    assert sum(found.cost for found in rows()) == stored("s").spent == 53 * USD // 10
    assert sum(service.costs) == pytest.approx(5.3)


def test_a_server_that_restarts_empty_does_not_count_a_total_again(service, server):
    [worker] = start_workers(service, SERVICE, server.url, 1)
    do(worker, BEGIN, reports(50), END, GO_QUIET)
    server.restart_empty()
    do(worker, BEGIN, reports(51), END)
    assert "Redis has less than this process has seen" in worker.communicate(timeout=120)[1]
    assert (service.costs, service.sink.total("agent_spend.cost")) == ([50, 1], 51)
    assert service.values("agent_spend.cost.source") == ["reported", "estimated"]


@pytest.mark.slow
@pytest.mark.parametrize("when", ["before it starts", "while it runs"])
def test_a_service_opens_a_new_ledger_once_a_damaged_one_is_moved_aside(service, path, when):
    [worker] = start_workers(service, SERVICE, str(path), 1)
    if when == "while it runs":
        do(worker, "spend(100)")
    for file in {path, *path.parent.glob(f"{path.name}-[ws]*")}:
        file.touch()
        with file.open("r+b") as damaged:
            damaged.write(b"junk" * 8192)
    do(worker, "spend(1)")
    path.rename(path.with_name("aside"))
    do(worker, "spend(2)")
    until(lambda: recorded() == [1, 2])
    _, errors = worker.communicate(timeout=120)
    assert (worker.returncode, errors.count("agent-spend:")) == (0, 1)


@pytest.mark.slow
def test_a_process_whose_clock_is_a_year_ahead_prunes_nothing(service, shared_ledger):
    budgets = {"AGENT_SPEND_BUDGETS": "total=990/month"}
    right, wrong = workers = start_workers(service, SERVICE, shared_ledger, 2, **budgets)
    do(right, "for number in range(990): spend(1, f's{number}')")
    do(wrong, "time.time_ns = lambda now=time.time_ns: now() + 365 * 86_400 * 10**9")
    do(wrong, "time.time = lambda: time.time_ns() / 10**9", "for _ in range(200): spend(1)")
    finish(workers)
    assert (len(rows()), stored("s0").spent) == (1190, USD)
    assert command(service, shared_ledger, *metered(SPEND), **budgets).returncode == REFUSED


@pytest.mark.parametrize(
    "fault", ["full disk", "full disk, in use", "read-only", "redis full", "redis replica"]
)
@pytest.mark.slow
def test_fail_closed_refuses_a_run_that_the_ledger_could_not_record(service, path, request, fault):
    def run(*launcher):
        budgets = "total=1/day fail-closed"
        return command(service, ledger, *launcher, *metered(SPEND), AGENT_SPEND_BUDGETS=budgets)

    server = request.getfixturevalue("server") if "redis" in fault else None
    ledger, launcher = server.url if server else path, ()
    assert run().returncode == 0
    with ExitStack() as stack:
        if server:
            stack.enter_context(server.replica() if fault == "redis replica" else server.full())
        elif fault == "read-only":
            for place, mode in (path, 0o400), (path.parent, 0o500):
                place.chmod(mode)
                stack.callback(place.chmod, mode | 0o200)
            launcher = UNPRIVILEGED
        else:
            launcher = DISK_FULL
            if fault.endswith("in use"):
                stack.enter_context(in_use())
        refused = run(*launcher)
        assert (refused.returncode, refused.stdout) == (REFUSED, "")
        assert "the ledger is unavailable" in refused.stderr
        doctor = command(service, ledger, *launcher, "agent-spend", "doctor")
        assert ["problem", "ledger"] in [line.split()[:2] for line in doctor.stdout.splitlines()]
    assert (run().returncode, recorded()) == (0, [0.25, 0.25])


@pytest.mark.slow
def test_a_budget_that_is_first_set_at_noon_starts_from_the_morning(service, shared_ledger):
    def run(team, budgets=""):
        argv = metered(SPEND, "--label", f"team={team}")
        return command(service, shared_ledger, *argv, AGENT_SPEND_BUDGETS=budgets).returncode

    assert [run(team) for team in ("search", "search", "ads")] == [0, 0, 0]
    assert run("new", "total=0.75/month") == run("search", "team=0.50/month") == REFUSED
    assert [run("ads", "team=0.50/month") for _ in range(2)] == [0, REFUSED]


@pytest.mark.slow
def test_an_address_without_its_scheme_makes_no_file_and_is_never_printed(service):
    for argv in metered(SPEND), *(["agent-spend", it] for it in ("report", "status", "flush")):
        done = command(service, ":hunter2@127.0.0.1:1", *argv)
        assert "without its scheme" in done.stderr
        assert "hunter2" not in done.stdout + done.stderr
    assert (service.costs, list(service.box.cwd.iterdir())) == ([0.25], [])


@pytest.mark.slow
def test_the_default_ledger_is_private(service):
    launcher = ["sh", "-c", 'umask 022; exec "$@"', "sh"]
    assert command(service, "", *launcher, *metered(SPEND)).returncode == 0
    folder = service.box.home / ".local/state/agent-spend"
    assert [it.stat().st_mode & 0o077 for it in (folder, folder / "ledger.sqlite3")] == [0, 0]


@pytest.mark.slow
def test_a_report_includes_what_an_open_send_has_spent(service, shared_ledger):
    [worker] = start_workers(service, SERVICE, shared_ledger, 1)
    do(worker, "spend(1)", BEGIN, reports(2))
    until(lambda: report(service, shared_ledger)["open_usd"] == 2)
    assert report(service, shared_ledger)["total"]["cost_usd"] == 3
    do(worker, END)
    found = report(service, shared_ledger)
    assert (found["total"]["cost_usd"], found["total"]["lower_bound"]) == (3, False)
    assert found["open_sends"] == 0


def test_a_dead_machines_send_is_found_when_its_lease_runs_out(service, server):
    def flush():
        return command(service, server.url, "agent-spend", "flush").stdout

    never = {"OTEL_METRIC_EXPORT_INTERVAL": "600000"}
    [worker] = start_workers(service, SERVICE, server.url, 1, **never)
    do(worker, BEGIN, reports(2))
    until(lambda: report(service, server.url)["open_usd"] == 2)
    assert "No dead process" in flush()
    worker.kill()
    worker.wait()
    [lease] = server.client.keys("*:owner:*")
    server.client.pexpire(lease, 1)
    assert "1 send of $2.00" in flush()
    assert "No dead process" in flush()
    assert (service.costs, service.values("agent_spend.outcome")) == ([2], ["died"])
    assert (service.sink.total("agent_spend.cost"), recorded()) == (2, [2])


@pytest.mark.slow
def test_a_budget_counts_a_process_that_lacks_the_setting(service, shared_ledger):
    def run(budgets):
        argv = metered(SPEND, "--label", "team=a")
        return command(service, shared_ledger, *argv, AGENT_SPEND_BUDGETS=budgets).returncode

    assert run("total=1/month, team=1/month") == 0
    [worker] = start_workers(service, SERVICE, shared_ledger, 1, AGENT_SPEND_LABELS="team=a")
    do(worker, BEGIN, reports(5))
    until(lambda: report(service, shared_ledger)["open_usd"] == 5)
    assert run("total=1/month") == REFUSED
    do(worker, END)
    finish([worker])
    assert run("team=1/month") == REFUSED


@pytest.mark.parametrize(
    ("budget", "copy"),
    [("total=1/month", False), ("team=1/month fail-closed", True), ("session=1", False)],
)
def test_a_worker_restores_the_budget_that_a_server_has_lost(service, server, budget, copy):
    env = {"AGENT_SPEND_BUDGETS": budget, "AGENT_SPEND_LABELS": "team=a"}
    attempt = "exec(\"try: spend(1, 's')\\nexcept agent_spend.BudgetExceeded: pass\")"
    old, new = start_workers(service, SERVICE, server.url, 2, **env)
    do(old, "spend(0.25, 's')")
    if copy:
        server.client.save()
    do(old, "spend(0.75, 's')", GO_QUIET)
    server.restart_empty()
    do(old, attempt)
    do(new, attempt)
    assert "Redis has less than this process has seen" in old.communicate(timeout=120)[1]
    finish([new])
    assert service.costs == [0.25, 0.75]
