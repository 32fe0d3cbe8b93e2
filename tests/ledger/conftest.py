import os
from contextlib import closing
from pathlib import Path

import pytest

from agent_spend._ledger import open_store
from agent_spend._ledger.ledger import Ledger
from tests.core.conftest import run, warnings  # noqa: F401
from tests.exported import restart
from tests.ledger.servers import Redis
from tests.production.conftest import service  # noqa: F401


@pytest.fixture
def path():
    """The SQLite ledger that a test has unless it chooses another."""
    return Path(os.environ["AGENT_SPEND_LEDGER"])


@pytest.fixture
def server(redis_folder, monkeypatch):
    """Makes the ledger a Redis server."""
    with Redis(redis_folder) as started:
        monkeypatch.setenv("AGENT_SPEND_LEDGER", started.url)
        yield started
        restart()


def _choose(request, monkeypatch):
    if request.param == "redis":
        request.getfixturevalue("server")
    elif request.param == "memory":
        monkeypatch.setenv("AGENT_SPEND_LEDGER", "memory")
    return os.environ["AGENT_SPEND_LEDGER"]


@pytest.fixture(params=["memory", "sqlite", "redis"])
def any_ledger(request, monkeypatch):
    return _choose(request, monkeypatch)


@pytest.fixture(params=["sqlite", "redis"])
def shared_ledger(request, monkeypatch):
    return _choose(request, monkeypatch)


@pytest.fixture
def store(any_ledger):
    with closing(open_store()) as opened:
        yield opened


@pytest.fixture
def ledger(store):
    with closing(Ledger(store)) as opened:
        yield opened
