"""Budgets that stop sends, for the user's own adapters and plug-ins."""

import asyncio
import shlex
import subprocess
import time
from importlib import import_module

import pytest

import agent_spend
from agent_spend import BudgetExceeded, Usage
from harness.terminal import Terminal
from tests.core.support import meter, spend
from tests.exported import restart
from tests.ledger.support import recorded
from tests.run.runner import COST, NO_EXPORT, PLUGINS, agent, metered, state, until
from tests.runaway.support import status

STOPPED_BY = "agent_spend.stopped_by"
REFUSED = 77
# It waits for a reply that never comes, so the test does not depend on how soon it is stopped.
LOOP = """
for _ in range(4):
    print('{"session": "s1", "cost": 0.25}', flush=True)
time.sleep(600)
"""


def loop(session_id="s", **usage):
    with agent_spend.send("acme", session_id=session_id) as send:
        for _ in range(50):
            send.report(Usage(**usage or {"cost_usd": 0.25}))


@pytest.mark.parametrize(
    "setting",
    ["session=1 stop", "team=1/day stop", "team:search=1/day stop", "total=1/month stop", "send=1"],
)
def test_a_loop_is_stopped_at_its_limit(exported, any_ledger, monkeypatch, setting):
    monkeypatch.setenv("AGENT_SPEND_BUDGETS", setting)
    restart()
    with (
        pytest.raises(BudgetExceeded, match=r"\$1.00 spent"),
        agent_spend.labels(team="search"),
        agent_spend.phase("work") as phase,
    ):
        loop()
    assert (exported.costs, exported.outcomes) == ([1], ["cancelled"])
    assert exported.values(STOPPED_BY)[0].startswith(setting.partition("=")[0] + "=")
    assert (phase.summary.outcome, phase.summary.cost_usd) == ("ceiling", 1)
    assert exported.total("agent_spend.cost") == 1


@pytest.mark.parametrize("shared", [{}, {"key": "k"}])
def test_a_block_stops_with_its_earlier_sends_counted(exported, shared):
    with agent_spend.budget(max_cost_usd=1, stop=True, **shared):
        spend(cost_usd=0.5)
        with pytest.raises(BudgetExceeded):
            loop()
    assert exported.costs == [0.5, 0.5]
    assert [by is not None for by in exported.values(STOPPED_BY)] == [False, True]


@pytest.mark.slow
def test_a_block_stops_when_its_time_is_up(exported):
    def forever():
        with agent_spend.send("acme") as send:
            while True:
                send.report(Usage(cost_usd=0))
                time.sleep(0.05)

    with pytest.raises(BudgetExceeded) as stopped, agent_spend.budget(max_seconds=2, stop=True):
        forever()
    assert (stopped.value.limit, exported.values(STOPPED_BY)) == ("seconds", ["max_seconds=2"])


def test_without_stop_a_send_runs_to_its_end(exported, monkeypatch):
    monkeypatch.setenv("AGENT_SPEND_BUDGETS", "session=1")
    restart()
    loop()
    assert (exported.costs, exported.values(STOPPED_BY)) == ([12.5], [None])


def test_a_limit_on_each_send_does_not_refuse_the_next(exported, monkeypatch):
    monkeypatch.setenv("AGENT_SPEND_BUDGETS", "send=1")
    restart()
    with pytest.raises(BudgetExceeded):
        loop()
    spend("s", cost_usd=0.5)
    assert exported.outcomes == ["cancelled", "passed"]


class Adapter:
    def __init__(self):
        self.requests, self.closed = 0, False

    def call(self):
        return 5

    def stream(self):
        try:
            while True:
                self.requests += 1
                yield 0.25
        finally:
            self.closed = True

    async def stream_async(self):
        try:
            while True:
                self.requests += 1
                yield 0.25
        finally:
            self.closed = True


meter(Adapter, "call", "stream", "stream_async")


@pytest.mark.parametrize("kind", ["sync", "async"])
def test_a_wrapped_generator_is_closed_before_its_next_request(exported, kind):
    async def read():
        return [item async for item in adapter.stream_async()]

    adapter = Adapter()
    with pytest.raises(BudgetExceeded), agent_spend.budget(max_cost_usd=1, stop=True):
        list(adapter.stream()) if kind == "sync" else asyncio.run(read())
    assert (adapter.requests, adapter.closed) == (4, True)
    assert (exported.costs, exported.outcomes) == ([1], ["cancelled"])


def test_a_result_that_was_paid_for_is_not_thrown_away(exported):
    with agent_spend.budget(max_cost_usd=1, stop=True):
        assert Adapter().call() == 5
    assert (exported.outcomes, exported.values(STOPPED_BY)) == (["passed"], [None])


def test_a_limit_that_cannot_be_enforced_says_so_at_the_first_request(exported, warnings):
    with agent_spend.budget(max_cost_usd=1, stop=True), agent_spend.send("acme") as send:
        send.report(Usage(model="our-own", input_tokens=10**6))
        [warning] = [text for text in warnings() if "cannot stop" in text]
    assert "'our-own' has no price" in warning


@pytest.mark.slow
def test_eight_workers_on_one_budget_all_stop(service, shared_ledger):
    source = """
        print("ready", flush=True)
        try:
            with agent_spend.send("acme") as send:
                while not os.path.exists("go"):
                    time.sleep(0.01)
                while True:
                    time.sleep(0.05)
                    send.report(Usage(cost_usd=0.25))
        except agent_spend.BudgetExceeded:
            print("stopped")
    """
    env = {"AGENT_SPEND_LEDGER": shared_ledger, "AGENT_SPEND_BUDGETS": "total=20/month stop"}
    workers = [service.start(source, **env)]
    workers += [service.box.popen(["python", "app.py"], **env) for _ in range(7)]
    until(lambda: len(status(service.box, **env)["open_sends"]) == 8, 200)
    (service.box.cwd / "go").touch()
    assert [worker.communicate(timeout=120)[0] for worker in workers] == ["ready\nstopped\n"] * 8
    assert 20 <= sum(recorded()) <= 20 + 7 * 0.25


@pytest.mark.slow
@pytest.mark.parametrize(
    ("options", "env", "named"),
    [(["--max-cost", "1"], {}, "send"), ([], {"AGENT_SPEND_BUDGETS": "session=1 stop"}, "session")],
)
def test_run_interrupts_its_command(run, sink, options, env, named):
    command = metered(LOOP, "--phase", "work", *options)
    code, stdout, stderr = run.finish(command, **sink.env() | env)
    assert (code, stdout.count(b"cost"), "KeyboardInterrupt" in stderr) == (REFUSED, 4, True)
    assert all(word in stderr.splitlines()[-1] for word in (named, "$1.00", "stopped"))
    [send] = (span.attributes for span in sink.sends)
    assert (send[COST], send["agent_spend.outcome"]) == (1, "cancelled")
    assert send[STOPPED_BY].startswith(named)
    assert sink.total("agent_spend.phases", **{"agent_spend.phase.outcome": "ceiling"}) == 1


@pytest.mark.slow
def test_run_uses_force_on_a_command_that_will_not_stop(run, sink):
    deaf = """
for number in signal.SIGINT, signal.SIGTERM:
    signal.signal(number, lambda number, _: print(signal.Signals(number).name, flush=True))
"""
    code, stdout, _ = run.finish(metered(deaf + LOOP, "--max-cost", "1"), **sink.env())
    assert (code, stdout.split()[-2:]) == (REFUSED, [b"SIGINT", b"SIGTERM"])
    assert sink.total("agent_spend.cost") == 1


@pytest.mark.slow
def test_run_stops_the_agent_behind_a_wrapper_script(run):
    inner = agent("open('pid', 'w').write(str(os.getpid()))" + LOOP)
    script = ["sh", "-c", '"$@"; sleep 600', "--json", *inner]
    command = ["agent-spend", "run", "--runtime", "acme", "--max-cost", "1", "--", *script]
    assert run.finish(command)[0] == REFUSED
    until(lambda: state(int((run.box.cwd / "pid").read_text())) == "Z")


@pytest.mark.slow
def test_run_goes_on_until_a_descendant_in_a_new_session_has_gone(run):
    deaf = "os.setsid(); signal.signal(signal.SIGINT, signal.SIG_IGN)"
    inner = agent(f"{deaf}; open('pid', 'w').write(str(os.getpid())){LOOP}")
    wrapper = f"import subprocess; subprocess.Popen({inner!r}); time.sleep(600)"
    process = run.start(metered(wrapper, "--max-cost", "1"))
    assert process.wait(60) == REFUSED
    assert state(int((run.box.cwd / "pid").read_text())) == "Z"


@pytest.mark.slow
def test_a_ui_is_stopped_and_the_terminal_is_usable_again(run, notes):
    ui = """
import tty
tty.setraw(0)
print("\\x1b[?1049h\\x1b[?25lready", flush=True)
signal.signal(signal.SIGINT, lambda *_: os._exit(0))
time.sleep(600)
"""
    line = shlex.join(metered(ui, "--max-cost", "3", runtime="notes", flags=["--ui"]))
    script = f"before=$(stty -g); {line}; echo $?; [ $(stty -g) = $before ] && echo same"
    shell = ["sh", "-c", f"exec 2>&1; {script}; echo done"]
    with Terminal(run.box, shell, **NO_EXPORT) as screen:
        screen.wait_for("ready")
        notes().turn(1, 2, typed=True)
        screen.wait_for("done")
        assert screen.text.endswith("isusedup:$3.00spent77samedone")


@pytest.mark.parametrize(
    ("options", "budgets", "starts", "said"),
    [
        (["--max-cost", "1"], "", False, "not started, because --max-cost could not stop it"),
        ([], "total=9/day stop fail-closed", False, "not started, because the budget total="),
        (["--label", "team=a"], "team=9/day stop", True, "starts, but the budget team="),
        (["--label", "team=a"], "team:b=9/day stop fail-closed, total=9/day", True, None),
    ],
)
def test_run_says_beforehand_that_it_could_not_stop(run, notes, options, budgets, starts, said):
    command = metered("print('started')", *options, runtime="notes", flags=["--no-files"])
    code, stdout, stderr = run.finish(command, AGENT_SPEND_BUDGETS=budgets)
    assert (code, stdout) == ((0, b"started\n") if starts else (REFUSED, b""))
    assert ("--no-files hides its cost" in stderr) == bool(said)
    assert (said or "") in stderr


@pytest.mark.parametrize("amount", ["ten", "-1", "0,50", "1/day", ""])
def test_run_names_a_limit_that_it_cannot_read(run, amount):
    code, stdout, stderr = run.finish(metered("print(1)", f"--max-cost={amount}"))
    assert (code != 0, stdout, "--max-cost" in stderr) == (True, b"", True)


@pytest.fixture
def acme(monkeypatch):
    monkeypatch.syspath_prepend(PLUGINS)
    import_module("acme_spend")


def read_lines(code, *, attach):
    command = agent(code, "--json")
    with (
        agent_spend.budget(max_cost_usd=1, stop=True),
        agent_spend.LineReader(command, runtime="acme") as reader,
        subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as process,
    ):
        if attach:
            reader.attach(process)
        for line in process.stdout:
            reader.feed(line)
        reader.close(process.wait())


def test_a_line_reader_stops_the_process_that_it_was_given(exported, acme):
    with pytest.raises(BudgetExceeded):
        read_lines(LOOP, attach=True)
    assert (exported.costs, exported.outcomes) == ([1], ["cancelled"])


def test_a_line_reader_without_its_process_says_that_it_cannot(exported, acme, warnings):
    read_lines(LOOP.replace("600", "0.3"), attach=False)
    assert (exported.costs, exported.outcomes) == ([1], ["passed"])
    assert ["attach(process)" in warning for warning in warnings()] == [True]
