import pytest

from harness.sandbox import Sandbox
from harness.toolchain import cache_dir
from tests.opencode.live import Bill


@pytest.fixture(autouse=True)
def empty_home(monkeypatch, tmp_path):
    """The developer's own OpenCode database stays out of reach."""
    monkeypatch.setenv("AGENT_SPEND_CACHE", str(cache_dir()))
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.delenv("XDG_DATA_HOME", raising=False)
    monkeypatch.delenv("OPENCODE_DB", raising=False)


@pytest.fixture
def box(sink):
    with Sandbox("opencode") as started:
        # The general endpoint variable would turn on OpenCode's own telemetry.
        started.env |= sink.env()
        endpoint = started.env.pop("OTEL_EXPORTER_OTLP_ENDPOINT")
        for signal in ("traces", "metrics"):
            started.env[f"OTEL_EXPORTER_OTLP_{signal.upper()}_ENDPOINT"] = f"{endpoint}/v1/{signal}"
        yield started


@pytest.fixture
def bill(box, sink):
    return Bill(box.provider, sink)
