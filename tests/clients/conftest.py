import httpx
import pytest

from harness.providers.models import FakeModels
from tests.core.conftest import run as run_loop  # noqa: F401
from tests.core.conftest import warnings  # noqa: F401


@pytest.fixture
def provider():
    with FakeModels() as started:
        yield started


@pytest.fixture
def client(provider):
    with httpx.Client(base_url=provider.url, trust_env=False, timeout=60) as opened:
        yield opened
