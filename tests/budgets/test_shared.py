"""Budgets with a key, which live in the ledger."""

import asyncio
from contextlib import contextmanager

import pytest

import agent_spend
from agent_spend import BudgetExceeded, Usage, budget
from tests.budgets.support import admitted, set_calendar
from tests.core.support import spend
from tests.exported import catch_up, restart
from tests.ledger.support import WORKERS, finish, locked, recorded, start_workers, tell
from tests.run.runner import until


@pytest.mark.usefixtures("any_ledger")
def test_blocks_of_one_key_share_it_and_no_other_send_counts():
    spend(cost_usd=100)
    with budget(max_cost_usd=3, key="team-a"):
        assert admitted(tries=2, cost_usd=1) == 2
    with budget(max_cost_usd=3, key="team-b"):
        assert admitted(cost_usd=1) == 3
    with budget(max_cost_usd=3, key="team-a"):
        assert admitted(cost_usd=1) == 1
        with pytest.raises(BudgetExceeded, match=r"\$3.00 for 'team-a' is used up") as refusal:
            spend()
    assert refusal.value.limit == "cost"
    with budget(max_cost_usd=5, key="team-a"):
        assert admitted(cost_usd=1) == 2


@pytest.mark.usefixtures("any_ledger")
def test_a_key_that_is_entered_twice_is_charged_once():
    with budget(max_cost_usd=4, key="k"), budget(max_cost_usd=9, key="k"):
        assert admitted(cost_usd=1) == 4


@pytest.mark.usefixtures("shared_ledger")
@pytest.mark.parametrize(
    ("per", "start", "end", "after"),
    [
        ("hour", "2027-03-01T10:00Z", "2027-03-01T10:58Z", "2027-03-01T11:00Z"),
        ("day", "2027-03-01T00:00Z", "2027-03-02T00:58+01:00", "2027-03-02T00:00Z"),
        ("month", "2028-02-01T00:00Z", "2028-02-29T23:58Z", "2028-03-01T00:00Z"),
    ],
)
def test_a_period_starts_again_by_the_calendar_in_utc(monkeypatch, per, start, end, after):
    counts = []
    for moment in (start, end, after):
        set_calendar(monkeypatch, moment)
        with budget(max_cost_usd=2, key="k", per=per):
            counts.append(admitted(cost_usd=1))
        restart()
    assert counts == [2, 0, 2]


def test_a_request_counts_in_the_period_in_which_it_was_paid(monkeypatch):
    with budget(max_cost_usd=2, key="k", per="day"):
        set_calendar(monkeypatch, "2027-03-01T23:50Z")
        with agent_spend.send("acme") as send:
            send.report(Usage(cost_usd=1))
            catch_up()
            set_calendar(monkeypatch, "2027-03-02T00:01Z")
            send.report(Usage(cost_usd=0.5))
        assert admitted(cost_usd=0.5) == 3


@pytest.mark.slow
def test_six_workers_overshoot_by_no_more_than_their_sends_in_flight(service, shared_ledger):
    source = """
        agent_spend.configure()
        print("ready", flush=True)
        input()
        try:
            with agent_spend.budget(max_cost_usd=1, key="fleet"):
                while True:
                    with agent_spend.send("acme") as send:
                        time.sleep(0.005)
                        send.report(Usage(cost_usd=0.01))
        except agent_spend.BudgetExceeded:
            pass
    """
    workers = start_workers(service, source, shared_ledger)
    for worker in workers:
        tell(worker, "go")
    finish(workers)
    assert 100 <= len(service.sink.sends) == len(recorded()) <= 99 + WORKERS
    used = [point.value for point in service.sink.points("agent_spend.budget.utilization")]
    assert max(used) == len(recorded()) / 100


@pytest.fixture(params=["redis", "sqlite"])
def outage(request, path):
    """Makes the ledger unusable for a while."""
    if request.param == "redis":
        return request.getfixturevalue("server").stopped

    @contextmanager
    def damaged():
        restart()
        whole = path.read_bytes()
        path.write_bytes(b"junk" * 100)
        yield
        path.with_name("mended").write_bytes(whole)
        path.with_name("mended").replace(path)

    return damaged


def test_without_its_ledger_a_budget_still_holds_this_process_and_catches_up(outage, warnings):
    spend(cost_usd=9)
    with budget(max_cost_usd=3, key="k"), outage():
        assert admitted(cost_usd=1) == 3
    assert len([said for said in warnings() if "shared budgets go by" in said]) == 1
    until(lambda: recorded() == [9, 1, 1, 1])
    restart()
    with budget(max_cost_usd=4, key="k"):
        assert admitted(cost_usd=1) == 1


def test_what_redis_last_said_still_counts_when_it_is_down(server):
    with budget(max_cost_usd=3, key="k"):
        spend(cost_usd=2)
        restart()
        spend(cost_usd=0)
        with server.stopped():
            assert admitted(cost_usd=1) == 1


def test_fail_closed_refuses_until_the_ledger_is_back(outage):
    with budget(max_cost_usd=3, key="k", fail_closed=True):
        spend(cost_usd=1)
        with outage(), pytest.raises(BudgetExceeded, match="the ledger is unavailable"):
            spend(cost_usd=1)
        assert until(lambda: admitted(cost_usd=1)) == 2


def test_sends_that_wait_for_a_locked_file_count_already():
    async def main():
        return admitted(cost_usd=1)

    with budget(max_cost_usd=4, key="k"):
        spend(cost_usd=1)
        with locked():
            assert asyncio.run(main()) == 3


@pytest.mark.slow
def test_fail_closed_refuses_while_a_lock_stays():
    """Other processes could not see what this one spent meanwhile."""
    with budget(max_cost_usd=4, key="k", fail_closed=True):
        spend(cost_usd=1)
        with locked(), pytest.raises(BudgetExceeded, match="the ledger is unavailable"):
            spend(cost_usd=1)
        assert admitted(cost_usd=1) == 3


@pytest.mark.slow
def test_sigterm_at_any_line_of_an_admission_loses_no_open_send(service):
    """Each forked child gets the signal at another line, whatever lock is held there."""
    output = service.run_quietly(
        """
        def child(line):
            def trace(frame, event, _):
                nonlocal line
                if frame.f_globals["__name__"].startswith("agent_spend."):
                    line -= 1
                    if line == 0:
                        sys.settrace(None)
                        signal.raise_signal(signal.SIGTERM)
                    return trace

            with agent_spend.budget(max_cost_usd=1000, key="k"), agent_spend.budget(max_sends=2):
                spend(1)
                leave_open(2)
                sys.settrace(trace)
                try:
                    spend(4)
                except agent_spend.BudgetExceeded:
                    print("refused", flush=True)
            sys.settrace(None)
            signal.raise_signal(signal.SIGTERM)

        agent_spend.configure()
        for line in range(1, 500, 20):
            if (pid := os.fork()) == 0:
                child(line)
            assert os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]) == -signal.SIGTERM
    """,
        PYTHONWARNINGS="ignore::DeprecationWarning",
    )
    assert 0 < output.count("refused") < 25
    assert service.costs == [1, 2] * 25


def test_a_refusal_has_the_figures_and_the_time_of_the_reset(monkeypatch):
    set_calendar(monkeypatch, "2027-03-01T12:00Z")
    with budget(max_cost_usd=2, key="k", per="day"):
        spend(cost_usd=2.5)
        with pytest.raises(BudgetExceeded) as refusal:
            spend()
    it = refusal.value
    assert (it.budget, it.spent_usd, it.limit_usd) == ("k=$2.00/day", 2.5, 2)
    assert it.resets_at.isoformat() == "2027-03-02T00:00:00+00:00"


@pytest.mark.usefixtures("shared_ledger")
def test_fail_closed_refuses_after_a_request_with_no_price_until_it_has_one(monkeypatch, tmp_path):
    def use(team):
        with agent_spend.labels(team=team):
            return admitted(tries=2, model="acme-coder", input_tokens=1000, output_tokens=10)

    assert use("a") == 2  # by a process with no budget
    monkeypatch.setenv("AGENT_SPEND_BUDGETS", "team=1/month fail-closed")
    restart()
    with agent_spend.labels(team="a"), pytest.raises(BudgetExceeded, match="'acme-coder' has no"):
        spend()
    assert use("b") == 1
    (tmp_path / "prices.toml").write_text("[acme-coder]\ninput = 1\noutput = 2\n")
    monkeypatch.setenv("AGENT_SPEND_PRICES", str(tmp_path / "prices.toml"))
    restart()
    assert use("a") == 2
