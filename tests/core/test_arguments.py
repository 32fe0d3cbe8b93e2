import pytest

import agent_spend
from agent_spend import Usage, instrument, labels, phase, send, wrap


class Adapter:
    version = 1

    def send(self):
        pass

    @property
    def state(self):
        return None


async def async_usage(result):
    pass


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: send(None), TypeError, "runtime must be a string"),
        (lambda: send(""), ValueError, "runtime must be 1 to 512"),
        (lambda: send("acme", session_id=5), TypeError, "session_id must be a string"),
        (lambda: send("acme", agent_name="a\nb"), ValueError, "agent_name"),
        (lambda: send("acme", resumed="yes"), TypeError, "resumed must be True or False"),
        (lambda: send("acme", includes_nested=1), TypeError, "includes_nested"),
        (lambda: Usage(1.25), TypeError, "positional"),
        (lambda: Usage(cost=1.25), TypeError, "cost"),
        (lambda: wrap(Adapter, "sned", runtime="acme", usage=id), AttributeError, "sned"),
        (lambda: wrap(Adapter, Adapter.send, runtime="acme", usage=id), TypeError, "name must"),
        (lambda: wrap(Adapter, "version", runtime="acme", usage=id), TypeError, "not a function"),
        (lambda: wrap(Adapter, "state", runtime="acme", usage=id), TypeError, "not a function"),
        (lambda: wrap(Adapter, "send", runtime="", usage=id), ValueError, "runtime"),
        (lambda: wrap(Adapter, "send", runtime="acme", usage=None), TypeError, "usage must"),
        (lambda: wrap(Adapter, "send", runtime="acme", usage=async_usage), TypeError, "plain"),
        (lambda: phase(""), ValueError, "name must be 1 to 512"),
        (lambda: phase(Adapter.send), TypeError, "name must be a string"),
        (lambda: phase("work")(Adapter), TypeError, "only a function"),
        (lambda: phase("work")("text"), TypeError, "only a function"),
        (lambda: labels(team=None), TypeError, "'team' must be text or a number"),
        (lambda: labels(**{"agent_spend.cost.usd": 1}), ValueError, "reserved"),
        (lambda: instrument(tracer_provider="otlp"), TypeError, "tracer_provider"),
        (lambda: instrument(meter_provider="otlp"), TypeError, "meter_provider"),
    ],
)
def test_a_bad_argument_raises_at_once(exported, call, error, message):
    with pytest.raises(error, match=message):
        call()
    Adapter().send()
    assert exported.spans == []


def test_report_takes_only_a_usage(exported):
    with send("acme") as open_send, pytest.raises(TypeError, match="takes a Usage, not float"):
        open_send.report(1.25)


def test_an_outcome_must_be_known_and_in_time(exported):
    with phase("work") as work, pytest.raises(ValueError, match="choose from passed, failed"):
        work.set_outcome("ok")
    with pytest.raises(RuntimeError, match="has ended"):
        work.set_outcome("failed")
    assert work.summary.outcome == "passed"


def test_every_public_name_exists():
    assert all(getattr(agent_spend, name) for name in agent_spend.__all__)
    assert not hasattr(agent_spend, "sned")
