"""A process gets SIGKILL, and another exports what it had not."""

import random
import signal
import time

import pytest

from tests.internals import SHORTEN_LEASE
from tests.ledger.support import open_costs, orphans, recorded
from tests.run.runner import SPEND, metered, state, until

COST = "agent_spend.cost.usd"
NEVER = {"OTEL_METRIC_EXPORT_INTERVAL": "600000", "OTEL_BSP_SCHEDULE_DELAY": "600000"}
"""So that only what a test flushes is exported."""
SERVICE = """
    from opentelemetry import metrics, trace

    {shorten_lease}
    agent_spend.configure()
    with agent_spend.labels(team="search"), agent_spend.phase("work"):
        spend(1, "s")
        above = trace.get_current_span().get_span_context()
        with agent_spend.send("acme", session_id="s") as send:
            own = trace.get_current_span().get_span_context()
            send.report(Usage(cost_usd=2))
            {early}
            send.report(Usage(cost_usd=4))
            print(f"{{own.trace_id:032x}} {{above.span_id:016x}} {{own.span_id:016x}}", flush=True)
            while not os.path.exists("go"):
                time.sleep(0.01)
            send.report(Usage(cost_usd=8))
"""


class Scene:
    def __init__(self, service, ledger):
        self.service, self.sink = service, service.sink
        self.env = service.sink.env() | {"AGENT_SPEND_LEDGER": ledger}

    def start(self, early="pass"):
        """A service with $1 in an ended send and $6 in an open one, and that one's ids."""
        source = SERVICE.format(shorten_lease=SHORTEN_LEASE, early=early)
        self.process = self.service.start(source, **self.env | NEVER)
        ids = self.process.stdout.readline().split()
        until(lambda: open_costs() == [6 * 10**9])
        return ids

    def kill(self, number=signal.SIGKILL):
        self.process.send_signal(number)
        until(lambda: state(self.process.pid) in "ZT")
        if number == signal.SIGKILL:
            self.process.wait()
            until(orphans)

    def flush(self, at_once=1):
        flushes = [
            self.service.box.popen(["agent-spend", "flush"], **self.env) for _ in range(at_once)
        ]
        results = [(*flush.communicate(timeout=120), flush.returncode) for flush in flushes]
        assert [result[1:] for result in results] == [("", 0)] * at_once
        return "".join(result[0] for result in results)

    def assert_exported_once(self):
        assert self.service.costs == recorded() == [1, 6]
        assert self.service.values("agent_spend.outcome") == ["passed", "died"]
        assert self.service.values("agent_spend.unmetered") == [False, True]
        assert self.sink.total("agent_spend.cost", team="search") == 7
        assert self.sink.total("agent_spend.sends") == 2


@pytest.fixture
def scene(service, shared_ledger):
    return Scene(service, shared_ledger)


@pytest.mark.slow
@pytest.mark.parametrize("early", ["pass", "metrics.get_meter_provider().force_flush()"])
def test_flush_exports_what_a_dead_process_had_not(scene, early):
    ids = scene.start(early)
    scene.kill()
    assert scene.sink.total("agent_spend.cost") == (0 if early == "pass" else 3)
    assert "2 sends of $7.00" in scene.flush()
    scene.assert_exported_once()
    died = scene.sink.sends[1]
    assert [died.trace_id, died.parent_id, died.span_id] == ids
    assert died.attributes["agent_spend.phase.name"] == "work"
    # The phase never ended, so it lacks a send that had been exported whole.
    assert scene.sink.total("agent_spend.phase.cost") == (7 if early == "pass" else 6)
    assert "No dead process" in scene.flush()
    scene.assert_exported_once()


@pytest.mark.slow
def test_three_flushes_at_once(scene):
    scene.start()
    scene.kill()
    scene.flush(at_once=3)
    scene.assert_exported_once()


@pytest.mark.slow
def test_flush_leaves_a_live_process_alone(service, path):
    scene = Scene(service, str(path))
    scene.start()
    scene.kill(signal.SIGSTOP)  # it holds its lock, however long it is silent
    assert "No dead process" in scene.flush()
    (service.box.cwd / "go").touch()
    scene.process.send_signal(signal.SIGCONT)
    assert scene.process.wait(120) == 0
    assert (service.costs, scene.sink.total("agent_spend.cost")) == ([1, 14], 15)


def test_a_paused_process_that_lost_its_lease_counts_nothing_twice(service, server):
    scene = Scene(service, server.url)
    scene.start("metrics.get_meter_provider().force_flush()")
    scene.kill(signal.SIGSTOP)
    until(orphans)
    scene.flush()
    (service.box.cwd / "go").touch()
    scene.process.send_signal(signal.SIGCONT)
    assert scene.process.wait(120) == 0
    assert scene.sink.total("agent_spend.cost") == sum(recorded()) == 15
    assert sum({span.span_id: span.attributes[COST] for span in scene.sink.sends}.values()) == 15
    assert scene.sink.total("agent_spend.sends") == 2


@pytest.mark.slow
def test_the_next_instrumented_process_recovers_them(scene):
    scene.start()
    scene.kill()
    heir = scene.service.start("agent_spend.configure(); wait_for_signal()", **scene.env)
    scene.sink.wait_for(lambda: scene.sink.total("agent_spend.cost"))
    heir.terminate()
    heir.wait(60)
    scene.assert_exported_once()


@pytest.mark.slow
def test_the_next_run_recovers_them_too(scene, run):
    scene.start()
    scene.kill()
    assert run.finish(metered(SPEND), **scene.env)[0] == 0
    assert (scene.service.costs, scene.sink.total("agent_spend.cost")) == ([1, 6, 0.25], 7.25)


@pytest.mark.slow
@pytest.mark.parametrize(
    "setting", [{"OTEL_SDK_DISABLED": "true"}, {"OTEL_METRICS_EXPORTER": "none"}]
)
def test_a_process_that_exports_nothing_leaves_the_dead_to_one_that_does(
    service, path, run, setting
):
    scene = Scene(service, str(path))
    scene.start()
    scene.kill()
    assert run.finish(metered("pass"), **scene.env | setting)[0] == 0
    assert service.box.run(["agent-spend", "flush"], **scene.env | setting).returncode == 1
    assert len(orphans()) == 2


@pytest.mark.slow
def test_what_flush_cannot_deliver_waits_in_the_ledger(service, path):
    scene = Scene(service, str(path))
    scene.start()
    scene.kill()
    scene.sink.stop()
    failed = service.box.run(["agent-spend", "flush"], **scene.env)
    assert (failed.returncode, "run this again" in failed.stderr) == (1, True)
    scene.sink.start()
    scene.flush()
    scene.assert_exported_once()


BUSY = """
    import random
    from opentelemetry import metrics

    def note(line):
        os.write(1, f"{{line}}\\n".encode())

    def export():
        while True:
            time.sleep(0.1)
            note("exporting")
            metrics.get_meter_provider().force_flush()
            note("delivered")

    agent_spend.configure()
    threading.Thread(target=export, daemon=True).start()
    rng = random.Random({seed})
    note("ready")
    while True:
        with agent_spend.send("acme", session_id=str(rng.randrange(3))) as send:
            for _ in range(rng.randint(1, 9)):
                note("paid")
                send.report(Usage(cost_usd=1))
                time.sleep(rng.random() / 30)
        note("returned")
"""


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(5))
def test_kills_at_random_moments(service, path, seed):
    """The counter is never low, and is too high only by the export that was on its way."""
    scene = Scene(service, str(path))
    env = scene.env | {"OTEL_METRIC_EXPORT_INTERVAL": "600000", "OTEL_BSP_SCHEDULE_DELAY": "200"}
    process = service.start(BUSY.format(seed=seed), **env)
    notes = list(iter(process.stdout.readline, "returned\n"))
    time.sleep(random.Random(seed).random())
    process.kill()
    notes = [*map(str.strip, notes), "returned", *process.stdout.read().split()]
    process.wait()
    scene.flush()

    def paid_before_last(note):
        return notes[: max(i for i, n in enumerate(notes) if n in (note, "ready"))].count("paid")

    in_ledger = sum(filter(None, recorded()))
    assert paid_before_last("returned") <= in_ledger <= notes.count("paid")
    spans = {span.span_id: span.attributes.get(COST, 0) for span in scene.sink.sends}
    assert sum(spans.values()) == in_ledger
    on_its_way = 0
    if notes.count("exporting") > notes.count("delivered"):
        notes = notes[: max(i for i, note in enumerate(notes) if note == "exporting")]
        on_its_way = in_ledger - paid_before_last("exporting")
    assert in_ledger <= scene.sink.total("agent_spend.cost") <= in_ledger + on_its_way
