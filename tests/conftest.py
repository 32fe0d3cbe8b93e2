import logging
import os
import signal

import pytest

import agent_spend
from harness.otlp import OtlpSink
from harness.toolchain import Missing
from tests.exported import Exported, restart

pytest.register_assert_rewrite("tests")  # so that a failure in a helper module shows its values

# A shell's background job ignores SIGINT and SIGQUIT, and `nohup` ignores SIGHUP. Every program
# that a test starts would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)
for number in signal.Signals:
    if number.name in ("SIGQUIT", "SIGHUP"):  # Windows has neither
        signal.signal(number, signal.SIG_DFL)


@pytest.fixture(autouse=True)
def _clean_process(monkeypatch, tmp_path, caplog):
    """A ledger of the test's own, none of the caller's settings, and no swallowed bug of ours."""
    for name in list(os.environ):
        if name.startswith(("AGENT_SPEND_", "OTEL_")) and name != "AGENT_SPEND_CACHE":
            monkeypatch.delenv(name)
    monkeypatch.setenv("AGENT_SPEND_LEDGER", str(tmp_path / "ledger.sqlite3"))
    monkeypatch.setenv("AGENT_SPEND_SETTINGS", os.devnull)
    restart()
    yield
    restart()
    agent_spend.uninstrument()
    errors = [
        logging.Formatter().format(record)
        for record in caplog.get_records("call") + caplog.get_records("teardown")
        if record.levelno >= logging.ERROR
        and record.name.startswith(("agent_spend", "opentelemetry.context"))
    ]
    assert not errors


@pytest.fixture
def exported():
    """Instruments the process, with providers that keep what is exported."""
    found = Exported()
    agent_spend.instrument(
        tracer_provider=found.tracer_provider, meter_provider=found.meter_provider
    )
    return found


@pytest.fixture
def sink():
    with OtlpSink() as started:
        yield started


@pytest.fixture
def redis_folder(tmp_path):
    """A test is marked `stack` if its name, or the name of one of its fixtures, has "redis"."""
    return tmp_path / "redis"


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if "redis" in f"{item.nodeid} {item.fixturenames}":
            item.add_marker("stack")
        if not any(map(item.get_closest_marker, ("live", "stack", "slow"))):
            item.add_marker("quick")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item, call):
    """A program that cannot be installed skips its tests, except in CI."""
    report = yield
    if call.excinfo and call.excinfo.errisinstance(Missing) and not os.environ.get("CI"):
        report.outcome = "skipped"
        report.longrepr = (str(item.path), item.location[1], str(call.excinfo.value))
    return report
