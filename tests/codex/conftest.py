import pytest

from harness.otlp import OtlpSink
from harness.sandbox import Sandbox

pytest.register_assert_rewrite("tests.codex.live")

from tests.codex.live import Audit  # noqa: E402


@pytest.fixture
def sink():
    with OtlpSink() as started:
        yield started


@pytest.fixture
def box(sink):
    with Sandbox("codex") as started:
        started.env |= sink.env()
        yield started


@pytest.fixture
def audit(box, sink):
    return Audit(box, sink)
