import json
import re

import pytest

from harness.providers import openai
from harness.sandbox import Sandbox
from tests.codex.live import Audit
from tests.live import wait_until


def _subagent_call(move, request):
    """The older tools of models up to gpt-5.5, and the move `follow`: a subagent's second task."""
    history, task = json.dumps(request["input"]), {"message": openai.SUBAGENT_SCRIPT}
    if openai.offered_tools(request).get("spawn_agent") != "multi_agent_v1":
        child = ["", *re.findall(r"child\d+", history)][-1]
        return {"follow": ("followup_task", task | {"target": child})}.get(move)
    child = ["", *re.findall(r"agent_id\W+([0-9a-f-]{36})", history)][-1]
    return {
        "delegate": ("spawn_agent", task | {"model": "gpt-6.1-terra"}),
        "wait": ("wait_agent", {"targets": [child], "timeout_ms": 60_000}),
        "follow": ("send_input", task | {"target": child}),
    }.get(move)


@pytest.fixture
def subagent_moves(monkeypatch):
    usual = openai.output_item

    def output_item(charge, request):
        if (call := _subagent_call(charge.move, request)) is None:
            return usual(charge, request)
        name, arguments = call
        return {
            "type": "function_call",
            "call_id": f"call_{charge.n}",
            "namespace": openai.offered_tools(request)[name],
            "name": name,
            "arguments": json.dumps(arguments),
        }

    monkeypatch.setattr(openai, "output_item", output_item)


@pytest.fixture
def box(sink, subagent_moves):
    with Sandbox("codex") as started:
        started.env |= sink.env()
        yield started


@pytest.fixture
def hold(box, monkeypatch):
    """`hold(n)` keeps back the reply to request `n`, and gives the function that releases it."""
    handler, released = box.provider.RequestHandlerClass, []
    usual = handler.stream

    def hold(n):
        def stream(self, charge, item):
            wait_until(lambda: charge.n != n or released)
            usual(self, charge, item)

        monkeypatch.setattr(handler, "stream", stream)
        return lambda: released.append(True)

    yield hold
    released.append(True)


@pytest.fixture
def audit(box, sink):
    return Audit(box, sink)
