from contextlib import contextmanager

from agent_spend._contract.decoder import Decoder
from agent_spend._export.telemetry import connect
from agent_spend._model.events import Charge, Ended
from agent_spend._model.record import Tokens

USD = 10**9


def request(key, usd=1, **more):
    return Charge(key, model="acme-1", tokens=Tokens(100, 20, 60, 10), cost=usd * USD)._replace(
        **more
    )


@contextmanager
def sending(session_id="s", started_ns=None):
    """An open send, as a built-in runtime's decoder has it. Reports are recorded at once."""
    channel = connect(lambda _: Decoder())
    send = channel.begin("acme", session_id, started_ns=started_ns)

    def tell(*facts):
        channel.post(send.report, *facts)
        channel.post(channel.engine.recorder.write_all)
        channel.wait()

    yield tell
    tell(Ended("passed"))


def named(spans, start):
    return [span for span in spans if span.name.startswith(start)]


def summed(spans, attribute):
    return sum(span.attributes.get(attribute, 0) for span in spans)


def request_costs(spans):
    return [span.attributes.get("agent_spend.request.cost.usd") for span in named(spans, "chat")]
