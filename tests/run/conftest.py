import pytest

from harness.sandbox import Sandbox
from tests.run.runner import Runner


@pytest.fixture
def run():
    with Sandbox() as box:
        yield Runner(box)
