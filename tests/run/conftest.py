import pytest

from harness.otlp import OtlpSink
from harness.sandbox import Sandbox
from tests.run.runner import Runner


@pytest.fixture
def run():
    with Sandbox() as box:
        yield Runner(box)


@pytest.fixture
def sink():
    with OtlpSink() as found:
        yield found
