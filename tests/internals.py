"""What tests need from private modules, in one place, so that a refactor changes only this file.

Tests go through public names. A few cannot: they shorten a limit, inject a fault, or must know that
the worker has got somewhere. Each entry says why. Access to the stores is in `ledger/support.py`.
"""

from types import SimpleNamespace

from agent_spend._base import guard
from agent_spend._engine import lifecycle
from agent_spend._engine.scope import root_scope
from agent_spend._pricing import price_file

# The state of the process. Without these, each test would need a process of its own, or a sleep.


def restart():
    """Act as a new process would: nothing open, and every setting read again."""
    lifecycle.end_open()
    guard.forget_warnings()
    price_file.configured.cache_clear()
    root_scope.cache_clear()


def catch_up():
    """Blocking code on an event loop, and a finaliser, go on before the worker has done."""
    if engine := lifecycle.running():
        engine.catch_up()


def run_out_of_time():
    """End what is open as SIGTERM does, once there is no time left to gather evidence."""
    lifecycle.running().worker.hurry()
    lifecycle.end_open()
    lifecycle.running().worker.hurry(False)


def write_now():
    """Put the open sends in the ledger. The worker would do so in its own time."""
    engine = lifecycle.running()
    engine.call(engine.recorder.write_all, 600)


def count_now():
    """Put what is written on the counters. A collection would, but waits only briefly for it."""
    engine = lifecycle.running()
    engine.call(engine.outbox.count, 600)


def worker_paused():
    """Hold the worker between two jobs."""
    return lifecycle.paused()


def hide_session_files(monkeypatch):
    """Keep a command in this process from the user's own files, wherever a runtime looks."""
    monkeypatch.setattr("agent_spend._sources.registry.session_files", lambda _: ())


# Limits and clocks that no setting changes, and that would take too long to reach.


def shorten_queue(monkeypatch, messages):
    monkeypatch.setattr("agent_spend._engine.worker.MAX_WAITING", messages)


def make_sessions_idle_at_once(monkeypatch):
    monkeypatch.setattr("agent_spend._export.metrics.IDLE_SECONDS", 0)


def read_files_in_chunks_of(monkeypatch, size):
    monkeypatch.setattr("agent_spend._base.file_readers._CHUNK", size)


def stop_budget_clock(monkeypatch):
    return _stop_clock(monkeypatch, "agent_spend._engine.scope")


def stop_request_span_clock(monkeypatch):
    return _stop_clock(monkeypatch, "agent_spend._export.child_spans")


def _stop_clock(monkeypatch, module):
    """Return a clock whose `now` the test sets. The worker's waits still need the real one."""
    clock = SimpleNamespace(now=0, monotonic=lambda: clock.now)
    monkeypatch.setattr(f"{module}.time", clock)
    return clock


# The same for a program in another process. Each is one line of its source.

_ENGINE = "from agent_spend._engine import lifecycle; it = lifecycle.running()"
_STORE = "from agent_spend._ledger import store"

WRITE_NOW = f"{_ENGINE}; it.call(it.recorder.write_all)"
COUNT_NOW = f"{_ENGINE}; it.call(it.outbox.count)"
SHORTEN_LEASE = f"{_STORE}; store.LEASE_SECONDS = 3.0"
GO_QUIET = f"{_ENGINE}; {_STORE}; store.LEASE_SECONDS = 3600; it.call(it.writer.ledger.upkeep, 60)"
"""Prunes now, and renews no lease, so that the worker does not call a server while it restarts."""
SHORTEN_WAIT_FOR_METER = (
    "from agent_spend._cli.run import streams, supervisor;"
    " streams._STALL_SECONDS = supervisor._METER_SECONDS = 0.2"
)


# Faults and conditions that no input can bring about.


def break_codex_hook(monkeypatch):
    """Make our own code raise for each message that the SDK reads."""
    monkeypatch.setattr("agent_spend._runtimes.codex.hooks.matters", None)


def show_doctor_only(monkeypatch, runtime):
    """Hide the built-in runtimes, whose SDKs are all installed for the tests."""
    monkeypatch.setattr("agent_spend._cli.doctor.sdks.runtimes", lambda: [runtime])


def remedy_for_refused_traces(monkeypatch, settings):
    """Return what `doctor` suggests, and send nothing: the command would try the port."""
    from agent_spend._base.otlp_settings import Endpoint
    from agent_spend._cli.doctor import endpoints

    refused = endpoints.ProbeFailure("refused")
    monkeypatch.setattr(endpoints, "probe", lambda asked: [refused] * len(asked))
    (finding,) = endpoints.check([Endpoint.of("traces", settings)])
    return finding.remedy


def lines_of_chunks(chunks):
    """Split a stream as `run` does. Through a pipe, the system would choose the chunks."""
    from agent_spend._sources.lines import Splitter

    splitter = Splitter()
    return [*(line for chunk in chunks for line in splitter.feed(chunk)), splitter.rest()]


def listed_pricer(seller, model):
    """Return a function that prices by one entry of the list. Its id may lead to another entry."""
    from agent_spend._pricing.listing import Listing

    listed = Listing(seller, model, guessed=False)

    def price(tokens, second, tier=None):
        found = listed.tier(tier, second) if tier else None
        return (found[0] if found else listed.standard(second)).price(tokens, tokens.input)

    return price
