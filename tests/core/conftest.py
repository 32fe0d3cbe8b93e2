import asyncio

import pytest
import trio


@pytest.fixture(params=["asyncio", "trio"])
def run(request):
    """Runs a coroutine function on each kind of event loop."""
    return trio.run if request.param == "trio" else lambda main: asyncio.run(main())


@pytest.fixture
def warnings(caplog):
    """A function that gives what we have logged so far."""
    return lambda: [r.getMessage() for r in caplog.records if r.name == "agent_spend"]
