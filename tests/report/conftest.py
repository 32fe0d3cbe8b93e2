import json
import time

import pytest

from tests.command import main
from tests.core.conftest import warnings  # noqa: F401
from tests.internals import hide_session_files
from tests.ledger.conftest import path, server, shared_ledger  # noqa: F401


@pytest.fixture(autouse=True)
def zone():
    """Sets the local time zone: Berlin's, unless a test calls this with another."""
    with pytest.MonkeyPatch.context() as patch:

        def use(rule):
            patch.setenv("TZ", rule)
            time.tzset()

        use("CET-1CEST,M3.5.0,M10.5.0/3")
        yield use
    time.tzset()


@pytest.fixture(autouse=True)
def _no_session_files(monkeypatch):
    hide_session_files(monkeypatch)


@pytest.fixture
def report(capsys):
    """Runs the command, and returns what it printed."""

    def run(*args):
        assert main(["report", *args]) == 0
        return capsys.readouterr().out

    return run


@pytest.fixture
def document(report):
    return lambda *args: json.loads(report("--json", *args))
