import time
from datetime import datetime

import agent_spend
from agent_spend import BudgetExceeded
from tests.core.support import spend

_time_ns = time.time_ns


def admitted(session_id=None, *, tries=20, **usage):
    """How many such sends go through before one is refused."""
    for count in range(tries):
        try:
            spend(session_id, **usage)
        except BudgetExceeded:
            return count
    return tries


def die(session_id=None):
    """A send of which nothing is known."""
    with agent_spend.send("acme", session_id=session_id):
        pass


def set_calendar(monkeypatch, moment):
    """Moves the clock, which then runs on."""
    offset_ns = int(datetime.fromisoformat(moment).timestamp()) * 10**9 - _time_ns()
    monkeypatch.setattr(time, "time_ns", lambda: _time_ns() + offset_ns)
    monkeypatch.setattr(time, "time", lambda: time.time_ns() / 10**9)
