from contextlib import contextmanager

from agent_spend.plugin import Decoder, Ended, Tokens, Usage, connect
from tests.core.support import post
from tests.internals import write_now

USD = 10**9


def request(key, usd=1, **more):
    usage = Usage.of(Tokens(100, 20, 60, 10), request_id=key, model="acme-1", cost_usd=usd)
    return usage.replace(**more)


@contextmanager
def sending(session_id="s", started_ns=None):
    """An open send, as a built-in runtime's decoder has it. Reports are recorded at once."""
    channel = connect(lambda _: Decoder())
    send = channel.begin("acme", session_id, started_ns=started_ns)

    def tell(*reports):
        post(channel, send, *reports)
        write_now()

    yield tell
    tell(Ended("passed"))


def named(spans, start):
    return [span for span in spans if span.name.startswith(start)]


def summed(spans, attribute):
    return sum(span.attributes.get(attribute, 0) for span in spans)


def request_costs(spans):
    return [span.attributes.get("agent_spend.request.cost.usd") for span in named(spans, "chat")]
