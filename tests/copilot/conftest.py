import pytest

from tests.copilot.replay import Machine


@pytest.fixture
def machine(tmp_path):
    return Machine(tmp_path)
