"""Puts sends into the test's ledger, at any time."""

from datetime import datetime

from agent_spend._contract.decoder import Decoder
from agent_spend._export.telemetry import connect
from agent_spend._ledger.entries import Closing, Row
from agent_spend._model.events import Charge, Ended
from agent_spend._model.record import Tokens
from agent_spend._model.totals import UnsettledCost
from tests.ledger.support import fill, new_id

_PLAIN = Row(0, "claude", None, None, (), {"opus": 1}, "passed", False, None, False)


def entry(usd, at=None, labels=None, **fields):
    moment = datetime.fromisoformat(at) if at else datetime.now()
    row = _PLAIN._replace(
        ended_ns=round(moment.timestamp() * 10**6) * 1000,
        labels=tuple(sorted((labels or {}).items())),
        **fields,
    )
    return Closing(new_id(), row, UnsettledCost(own=None if usd is None else round(usd * 10**9)))


def nanos(at):
    return int(datetime.fromisoformat(at).timestamp()) * 10**9


def request(usd, at=None, model="opus", agent=None, tokens=None):
    cost = None if usd is None else round(usd * 10**9)
    basis = "in_total" if usd is None else "billed"
    when = nanos(at) if at else 0
    return Charge(new_id(), when, model, tokens and Tokens(*tokens), cost, basis, agent=agent)


def run_send(*facts, session_id="s", runtime="acme", began=None, ended=None):
    """One whole send through the engine, as a runtime's decoder tells it."""
    channel = connect(lambda _: Decoder())
    send = channel.begin(runtime, session_id, started_ns=nanos(began) if began else 0)
    channel.post(send.report, *facts, Ended("passed", None, nanos(ended) if ended else 0))
    channel.wait()


def book(*entries):
    fill(entries)
