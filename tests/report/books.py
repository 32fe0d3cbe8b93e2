"""Puts sends into the test's ledger, at any time."""

from datetime import datetime

from agent_spend.plugin import Decoder, Ended, Tokens, Usage, connect
from tests.core.support import post
from tests.ledger import support


def entry(usd, at=None, labels=None, **fields):
    moment = datetime.fromisoformat(at) if at else datetime.now()
    row = support.row(
        ended_ns=round(moment.timestamp() * 10**6) * 1000,
        labels=tuple(sorted((labels or {}).items())),
        **{"runtime": "claude", "session_id": None, "weights": {"opus": 1}} | fields,
    )
    return support.closed(row, None if usd is None else round(usd * 10**9))


def nanos(at):
    return int(datetime.fromisoformat(at).timestamp()) * 10**9


def request(usd, at=None, model="opus", agent=None, tokens=None):
    return Usage.of(
        tokens and Tokens(*tokens),
        None if usd is None else round(usd * 10**9),
        request_id=support.new_id(),
        at_ns=nanos(at) if at else 0,
        model=model,
        cost_source="in_total" if usd is None else "billed",
        subagent=agent,
    )


def run_send(*reports, session_id="s", runtime="acme", began=None, ended=None):
    """One whole send through the engine, as a runtime's decoder tells it."""
    channel = connect(lambda _: Decoder())
    send = channel.begin(runtime, session_id, started_ns=nanos(began) if began else 0)
    post(channel, send, *reports, Ended("passed", None, nanos(ended) if ended else 0))


def book(*entries):
    support.fill(entries)
