"""`LineReader`, and a runtime from another package."""

import json
import random
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import agent_spend
from agent_spend import BudgetExceeded, LineReader
from tests.fuzz import damaged_file
from tests.internals import lines_of_chunks
from tests.run.runner import PLUGINS, SPEND, agent

ACME = ["acme", "--json"]
PROMPT = '{"prompt": "hi"}\n'


@pytest.fixture(autouse=True)
def _plugins(monkeypatch):
    monkeypatch.syspath_prepend(PLUGINS)


@pytest.mark.parametrize("text", [True, False])
def test_it_meters_a_process(exported, text):
    command = agent(f"{SPEND}; {SPEND}; sys.exit(1)", "--json")
    with (
        LineReader(command, runtime="acme") as reader,
        subprocess.Popen(command, stdout=subprocess.PIPE, text=text, env={}) as process,
    ):
        for line in process.stdout:
            reader.feed(line)
        reader.close(process.wait())
    assert (exported.costs, exported.outcomes, exported.reasons) == ([0.5], ["failed"], [None])


def test_a_whole_output_may_come_at_once(exported):
    with LineReader([Path("/opt/bin/Acme.exe"), "--json"]) as reader:
        reader.feed('{"cost": 1, "text": "a\u2028b\ud800"}\r\n[{"cost": 2}]\n{"cost": 4}')
        reader.close(0)
        reader.feed('{"cost": 8}')
    assert (exported.costs, exported.reasons) == ([7], [None])


def test_an_error_in_the_block_ends_the_send_and_passes(exported):
    def fail():
        with LineReader(ACME) as reader:
            reader.feed('{"cost": 1}')
            raise TimeoutError

    with pytest.raises(TimeoutError):
        fail()
    assert (exported.costs, exported.reasons) == ([1], ["no_result"])


@pytest.mark.parametrize(
    "line",
    [None, {}, '{"cost": ', '{"a":' * 100_000, '{"a": ' + "9" * 5000 + "}", "x" * (16 * 2**20 + 1)],
    ids=["none", "dict", "cut", "deep", "number", "long"],
)
def test_a_line_that_cannot_be_read_makes_the_cost_a_lower_bound(exported, line):
    with LineReader(ACME) as reader:
        reader.feed(line)
        reader.feed_input(line)
        reader.feed(b'{"cost": 1}')
        reader.close(0)
    assert (exported.costs, exported.reasons) == ([1], ["no_usage"])


@pytest.mark.slow
def test_damaged_output_raises_nothing(exported):
    for seed in range(50):
        with LineReader(ACME) as reader:
            reader.feed(damaged_file([{"session": "s", "cost": 0.25}] * 5, random.Random(seed)))
    assert len(exported.sends) == 50


def test_lines_are_the_same_however_the_stream_is_cut():
    for seed in range(200):
        rng = random.Random(seed)
        data = bytes(rng.choices(b"ab\r\n", k=60))
        cuts = [0, *sorted(rng.choices(range(60), k=8)), 60]
        assert lines_of_chunks(data[cuts[n] : cuts[n + 1]] for n in range(9)) == data.split(b"\n")


def test_other_threads_meter_in_the_context_that_made_the_reader(exported):
    with agent_spend.labels(team="search"), agent_spend.phase("fix") as phase:
        reader = LineReader(["toy"])

        def converse(_):
            reader.feed_input(PROMPT)
            reader.feed(json.dumps({"cost": 0.25}))

        with ThreadPoolExecutor(8) as pool, reader:
            list(pool.map(converse, range(100)))
    assert (phase.summary.sends, phase.summary.cost_usd) == (100, 25)
    assert set(exported.values("team")) == {"search"}


def test_a_budget_refuses_the_launch(exported):
    with agent_spend.budget(max_sends=1):
        LineReader(ACME).close(0)
        with pytest.raises(BudgetExceeded, match="1 sends"):
            LineReader(ACME)
    assert len(exported.sends) == 1


def test_a_budget_refuses_a_prompt_but_not_other_input(exported):
    with agent_spend.budget(max_cost_usd=1), LineReader(["toy"]) as reader:
        reader.feed_input(PROMPT)
        reader.feed('{"cost": 1}')
        with pytest.raises(BudgetExceeded):
            reader.feed_input(PROMPT)
        reader.feed_input('{"interrupt": true}')
    assert exported.costs == [1]


def test_nothing_to_meter_gives_a_hint(exported, caplog):
    LineReader(["acme"]).close(0)
    assert exported.reasons == ["no_usage"]
    assert "add --json" in caplog.text


@pytest.mark.parametrize(
    ("command", "options", "error", "message"),
    [
        ("acme --json", {}, TypeError, "list of arguments"),
        ([], {}, TypeError, "list of arguments"),
        (["docker"], {}, ValueError, "give runtime="),
        (ACME, {"runtime": "acne"}, ValueError, "choose from claude.*acme"),
    ],
)
def test_wrong_arguments_raise_at_once(command, options, error, message):
    with pytest.raises(error, match=message):
        LineReader(command, **options)


def test_another_package_hooks_its_sdk(run, sink):
    program = "import acme_sdk; print(acme_sdk.Client().ask('hi')['text'])"
    command = ["opentelemetry-instrument", sys.executable, "-c", program]
    assert run.finish(command, **sink.env())[:2] == (0, b"HI\n")
    assert sink.total("agent_spend.cost", runtime="acme") == 0.25


def test_the_example_in_the_docs_is_the_tested_one():
    page = (Path(__file__).parents[2] / "docs/adding-a-runtime.md").read_text()
    assert (PLUGINS / "acme_spend.py").read_text() in re.findall("```python\n(.*?)```", page, re.S)
