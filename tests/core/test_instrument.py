"""The hooks, on a small SDK that a package of its own adds through the entry point."""

import importlib
import sys
from textwrap import dedent

import pytest
import wrapt

import agent_spend
from tests.core.support import spend
from tests.exported import Exported

SDK = """
    class Client:
        def ask(self, during=lambda: None):
            during()
            return 1

        def close(self):
            pass
"""
PLUGIN = """
    import agent_spend
    from agent_spend.plugin import Hook, Runtime, Sdk

    def metered(wrapped, instance, args, kwargs):
        with agent_spend.send("toy") as send:
            cost = wrapped(*args, **kwargs)
            send.report(agent_spend.Usage(cost_usd=cost))
            return cost

    def hooks():
        return [Hook("toy_sdk", name, metered) for name in ("Client.ask", "Client.close")]

    RUNTIME = Runtime("toy", Sdk("toy-sdk", "toy_sdk", hooks))
"""


@pytest.fixture
def site(tmp_path, monkeypatch):
    info = tmp_path / "toy_sdk-2.0.dist-info"
    info.mkdir()
    (info / "METADATA").write_text("Name: toy-sdk\nVersion: 2.0\n")
    (info / "entry_points.txt").write_text("[agent_spend.runtimes]\ntoy = toy_plugin:RUNTIME\n")
    (tmp_path / "toy_sdk.py").write_text(dedent(SDK))
    (tmp_path / "toy_plugin.py").write_text(dedent(PLUGIN))
    monkeypatch.syspath_prepend(tmp_path)
    yield tmp_path
    for name in "toy_sdk", "toy_plugin":
        sys.modules.pop(name, None)


def instrument(how=agent_spend.instrument):
    found = Exported()
    how(tracer_provider=found.tracer_provider, meter_provider=found.meter_provider)
    return found


def client():
    return importlib.import_module("toy_sdk").Client()


@pytest.mark.parametrize("imported_first", [False, True])
def test_an_sdk_is_hooked_once_whenever_it_is_imported(site, imported_first):
    if imported_first:
        client()
    exported = instrument()
    agent_spend.instrument()
    assert ("toy_sdk" in sys.modules) == imported_first
    client().ask()
    assert exported.costs == [1]


def test_uninstrumenting_puts_the_original_back_and_can_be_undone(site):
    original = vars(type(client()))["ask"]
    first = instrument()
    agent_spend.uninstrument()
    agent_spend.uninstrument()
    assert vars(type(client()))["ask"] is original
    client().ask()
    second = instrument()
    client().ask()
    assert (first.costs, second.costs) == ([], [1])


def test_an_sdk_imported_after_uninstrumenting_is_left_alone(site):
    instrument()
    agent_spend.uninstrument()
    assert not isinstance(vars(type(client()))["ask"], wrapt.FunctionWrapper)


def test_uninstrumenting_mid_send(site):
    exported = instrument()
    assert client().ask(during=agent_spend.uninstrument) == 1
    assert exported.costs == [exported.total("agent_spend.cost")] == [1]


def test_another_librarys_wrapper_survives_us(site):
    calls = []
    instrument()
    wrapt.wrap_function_wrapper(
        "toy_sdk", "Client.ask", lambda wrapped, *_: calls.append(1) or wrapped()
    )
    agent_spend.uninstrument()
    exported = instrument()
    client().ask()
    assert (calls, exported.costs) == ([1], [1])


def test_a_missing_name_warns_once_and_leaves_the_sdk_whole(site, warnings):
    (site / "toy_sdk.py").write_text(dedent(SDK).replace("def close", "def shut"))
    for _ in range(2):
        exported = instrument()
        assert client().ask() == 1
        agent_spend.uninstrument()
    assert exported.spans == []
    (warning,) = warnings()
    assert "toy is not metered: toy-sdk 2.0 has no toy_sdk.Client.close" in warning


def test_a_plugin_that_does_not_load_is_named(site, warnings):
    (site / "toy_plugin.py").write_text("raise SyntaxError")
    instrument()
    (warning,) = warnings()
    assert "'toy' did not load" in warning


def test_the_instrumentor(site):
    instrumentor = agent_spend.AgentSpendInstrumentor()
    exported = instrument(instrumentor.instrument)
    client().ask()
    instrumentor.uninstrument()
    client().ask()
    assert exported.costs == [exported.total("agent_spend.cost")] == [1]


def test_a_second_call_changes_only_the_provider_that_it_names(exported):
    other = Exported()
    agent_spend.instrument(tracer_provider=other.tracer_provider)
    spend(cost_usd=1)
    agent_spend.instrument(meter_provider=exported.meter_provider)
    spend(cost_usd=2)
    assert (exported.costs, other.costs) == ([], [1, 2])
    assert exported.total("agent_spend.cost") == 3
