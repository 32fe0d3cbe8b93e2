import copy
import functools
import inspect
import pickle
import sys
import types

import pytest
from opentelemetry import trace

import agent_spend
from agent_spend import Usage
from tests.core.support import cancel_when_idle, meter, no_context, pause


def adapter_class():
    class Adapter:
        def method(self, cost):
            """Sends a prompt."""
            return cost

        @classmethod
        def class_method(cls, cost):
            assert inspect.isclass(cls)
            return cost

        @staticmethod
        def static_method(cost):
            return cost

        async def coroutine(self, cost, seconds=0):
            await pause(seconds)
            return cost

        def generator(self):
            yield 1

        async def async_generator(self):
            yield 1

    return Adapter


@pytest.mark.parametrize("name", ["method", "class_method", "static_method"])
@pytest.mark.parametrize("times", [1, 2])
def test_every_kind_of_method_is_one_send(exported, name, times):
    adapter = adapter_class()
    meter(adapter, *[name] * times)

    class Subclass(adapter):
        pass

    assert getattr(adapter(), name)(1) == 1
    assert getattr(Subclass(), name)(cost=2) == 2
    meter(Subclass, name)
    assert getattr(Subclass(), name)(3) == 3
    assert getattr(adapter, name)(*([adapter()] if name == "method" else []), 4) == 4
    assert exported.costs == [1, 2, 3, 4]
    assert no_context()


@pytest.mark.parametrize("name", ["method", "class_method", "static_method"])
def test_one_object_can_be_wrapped(exported, name):
    adapter = adapter_class()
    chosen, other = adapter(), adapter()
    meter(chosen, name, name)
    getattr(chosen, name)(1)
    getattr(other, name)(2)
    meter(adapter, name)
    meter(other, name, runtime="other")
    getattr(other, name)(3)
    assert exported.costs == [1, 3]
    assert exported.values("agent_spend.runtime") == ["acme", "other"]


@pytest.mark.parametrize("function", [lambda x: x, abs, functools.partial(max, 0)])
def test_a_function_of_a_module(exported, function):
    module = types.ModuleType("acme")
    module.ask = function
    agent_spend.wrap(
        module, "ask", runtime="acme", agent_name="coder", usage=lambda r: Usage(cost_usd=r)
    )
    assert module.ask(2) == 2
    assert [(span.name, exported.costs) for span in exported.spans] == [("invoke_agent coder", [2])]


def test_a_wrapped_function_looks_as_it_did():
    adapter = adapter_class()
    signature = inspect.signature(adapter().method)
    meter(adapter, "method", "coroutine", "generator", "async_generator")
    assert inspect.signature(adapter().method) == signature
    assert (adapter.method.__name__, adapter.method.__doc__) == ("method", "Sends a prompt.")
    assert inspect.iscoroutinefunction(adapter().coroutine)
    assert inspect.isgeneratorfunction(adapter().generator)
    assert inspect.isasyncgenfunction(adapter().async_generator)
    assert inspect.isgenerator(adapter().generator())
    assert inspect.isasyncgen(adapter().async_generator())


class Portable:
    def method(self, cost):
        return cost

    @staticmethod
    def static_method(cost):
        return cost


def portable(cost):
    return cost


@pytest.mark.parametrize(
    "clone", [copy.copy, copy.deepcopy, lambda f: pickle.loads(pickle.dumps(f))]
)
def test_a_wrapped_function_can_be_copied_and_pickled(exported, monkeypatch, clone):
    module = sys.modules[__name__]
    for owner, name in (Portable, "method"), (Portable, "static_method"), (module, "portable"):
        monkeypatch.setattr(owner, name, vars(owner)[name])
        meter(owner, name)
    for function in Portable().method, Portable.static_method, portable:
        assert clone(function)(1) == 1
    assert exported.costs == [1, 1, 1]


def test_a_coroutine_is_a_send_from_its_start_to_its_end(exported, run):
    adapter = adapter_class()
    meter(adapter, "coroutine")

    async def main():
        adapter().coroutine(9).close()
        pending = adapter().coroutine(1)
        with agent_spend.labels(team="search"):
            assert await pending == 1
        assert no_context()
        await cancel_when_idle(lambda: adapter().coroutine(2, seconds=60))

    run(main)
    assert exported.costs == [1, None]
    assert exported.outcomes == ["passed", "cancelled"]
    assert exported.values("team") == ["search", None]


def test_work_that_a_function_hands_on_is_followed(exported, run):
    real = adapter_class()()

    async def open_stream():
        return real.async_generator()

    facade = types.SimpleNamespace(
        coroutine=lambda: real.coroutine(1),
        generator=lambda: real.generator(),
        async_generator=lambda: real.async_generator(),
        open_stream=open_stream,
    )
    meter(facade, *vars(facade))

    async def main():
        assert await facade.coroutine() == 1
        assert list(facade.generator()) == [1]
        assert [item async for item in facade.async_generator()] == [1]
        assert [item async for item in await facade.open_stream()] == [1]

    run(main)
    assert exported.costs == [1, 1, 1, 1]
    assert exported.outcomes == ["passed"] * 4


def test_the_body_runs_under_the_sends_span(exported):
    module = types.SimpleNamespace(ask=lambda: seen.append(trace.get_current_span()))
    seen = []
    meter(module, "ask")
    module.ask()
    assert seen[0].get_span_context() == exported.sends[0].context


@pytest.mark.parametrize("error", [ConnectionError(), StopIteration()])
def test_an_error_reaches_the_caller_and_the_send_died(exported, error):
    def ask():
        raise error

    module = types.SimpleNamespace(ask=ask)
    meter(module, "ask")
    with pytest.raises(type(error)) as raised:
        module.ask()
    assert raised.value is error
    assert (exported.outcomes, exported.reasons) == (["died"], ["no_result"])
    assert no_context()


@pytest.mark.parametrize("usage", [lambda r: r["cost"], lambda r: r, lambda r: Usage(price=r)])
def test_a_broken_usage_callback_never_reaches_the_caller(exported, warnings, usage):
    adapter = adapter_class()
    agent_spend.wrap(adapter, "method", runtime="acme", usage=usage)
    assert [adapter().method(1), adapter().method(2)] == [1, 2]
    assert exported.reasons == ["invalid", "invalid"]
    assert exported.outcomes == ["passed", "passed"]
    (warning,) = warnings()
    assert "usage callback for 'acme'" in warning


def test_a_refused_send_never_reaches_the_function(exported):
    calls = []
    module = types.SimpleNamespace(ask=lambda: calls.append(1))
    meter(module, "ask")
    with agent_spend.budget(max_sends=1):
        module.ask()
        with pytest.raises(agent_spend.BudgetExceeded):
            module.ask()
    assert len(calls) == len(exported.sends) == 1
