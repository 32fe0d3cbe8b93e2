"""An adapter's send with other sends inside it: no dollar is counted twice."""

import asyncio
import types

import pytest

import agent_spend
from agent_spend import Usage
from tests.core.support import meter, pause, spend, tell
from tests.exported import restart


def sdk_send(dollars):
    """As the hook of an instrumented SDK makes it."""
    tell("claude", Usage(cost_usd=dollars), session_id="sdk")


def usages(total):
    return {
        "own cost": Usage(cost_usd=1, input_tokens=10),
        "running total": Usage(session_id="s", session_cost_usd=total, input_tokens=10),
        "both": Usage(session_id="s", cost_usd=1, session_cost_usd=total, input_tokens=10),
        "tokens": Usage(model="claude-haiku-4-5", input_tokens=10**6),
    }


@pytest.mark.parametrize("kind", usages(0))
@pytest.mark.parametrize("outer_runtime", ["acme", "facade"])
def test_a_result_that_is_passed_up_is_recorded_once(exported, warnings, kind, outer_runtime):
    api = types.SimpleNamespace(
        ask=lambda total: api.retry(total),
        retry=lambda total: api.post(total),
        post=lambda total: usages(total)[kind],
    )
    meter(api, "post", "retry")
    meter(api, "ask", runtime=outer_runtime)
    with agent_spend.phase("work") as work:
        api.ask(1)
        api.ask(2)
    assert exported.costs == [0, 0, 1] * 2
    assert exported.reasons == [None] * 6
    assert exported.total("agent_spend.cost") == work.summary.cost_usd == 2
    assert work.summary.input_tokens == 2 * usages(0)[kind].input_tokens
    assert warnings() == []


@pytest.mark.parametrize("field", ["cost_usd", "session_cost_usd"])
@pytest.mark.parametrize("leave_early", [False, True])
def test_a_stream_that_is_passed_up_is_recorded_once(exported, field, leave_early):
    class Adapter:
        async def inner(self):
            for amount in 1, 2, 3:
                yield Usage(session_id="s", **{field: amount})

        async def outer(self):
            async for usage in self.inner():
                yield usage

    async def main():
        async for _ in Adapter().outer():
            if leave_early:
                break
        while len(exported.sends) < 2:
            await pause()

    meter(Adapter, "inner", "outer")
    asyncio.run(main())
    assert sum(exported.costs) == (1 if leave_early else 6 if field == "cost_usd" else 3)


@pytest.mark.parametrize(
    ("includes_nested", "reported", "cost", "reason"),
    [
        (None, 3, 0, None),
        (None, 5, 2, "nested"),
        (None, 0.5, 0, "nested"),
        (True, 5, 2, None),
        (False, 5, 5, None),
        (False, 3, 3, None),
    ],
)
def test_an_adapter_over_an_sdk(exported, warnings, includes_nested, reported, cost, reason):
    with agent_spend.send("acme", includes_nested=includes_nested) as send:
        sdk_send(1)
        sdk_send(2)
        send.report(Usage(cost_usd=reported))
    assert exported.costs == [cost, 1, 2]
    assert exported.reasons == [reason, None, None]
    assert ["includes_nested" in warning for warning in warnings()] == [True] * bool(reason)


def test_the_baseline_stays_right_after_a_nested_send(exported):
    with agent_spend.send("acme", session_id="s", includes_nested=True) as send:
        sdk_send(1)
        send.report(Usage(session_cost_usd=1.5))
    spend("s", session_cost_usd=2)
    assert exported.costs == [0.5, 1, 0.5]


def test_nested_sends_that_are_open_at_exit_are_recorded_once(exported):
    with agent_spend.send("acme") as outer, agent_spend.send("acme") as inner:
        inner.report(Usage(cost_usd=1))
        outer.report(Usage(cost_usd=1))
        restart()
    assert exported.costs == [0, 1]
    assert exported.outcomes == ["died", "died"]


def test_sixty_sends_inside_one_another_each_keep_their_own_cost(exported):
    def delegate(depth):
        with agent_spend.send("acme", includes_nested=True) as send:
            if depth > 1:
                delegate(depth - 1)
            else:
                assert exported.total("agent_spend.cost") == 0  # this writes the open sends
            send.report(Usage(cost_usd=depth))

    delegate(60)
    assert [span.attributes["agent_spend.cost.usd"] for span in exported.sends] == [1] * 60
