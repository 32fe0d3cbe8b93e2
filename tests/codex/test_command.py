"""What a command line and `config.toml` say of a run, apart from its own rollout."""

import json
import os
import shlex

import pytest

import agent_spend
from agent_spend.plugin import Launch, find_runtime
from tests.codex.made_up import Thread

THREAD = "0fffffff-0000-7000-8000-000000000001"  # begun after any launch
OLD_THREAD = "01900000-0000-7000-8000-000000000001"
MILLION_OUT = {"input_tokens": 0, "cached_input_tokens": 0, "output_tokens": 1_000_000}
OUTPUT = [
    {"type": "thread.started", "thread_id": THREAD},
    {"type": "turn.started"},
    {"type": "turn.completed", "usage": MILLION_OUT},
]


@pytest.fixture
def run(tmp_path):
    (tmp_path / "config.toml").write_bytes(b'\xef\xbb\xbfmodel = "gpt-5.5"\r\n')
    (tmp_path / "cheap.config.toml").write_text('model = "gpt-5.4-nano"')

    def run(command, output=OUTPUT, exit_code=0):
        env = {"CODEX_HOME": str(tmp_path)}
        with agent_spend.LineReader(shlex.split(command), runtime="codex", env=env) as reader:
            reader.feed("\n".join(map(json.dumps, output)))
            reader.close(exit_code)

    return run


@pytest.mark.parametrize(
    ("command", "usd"),
    [
        ("codex exec --json hi", 30),
        ("/opt/bin/codex e --experimental-json hi", 30),
        ("codex exec --json -m gpt-5.4 hi", 15),
        ("codex exec --json -mgpt-5.4 hi", 15),
        ("codex -m gpt-5.4 exec --json hi", 15),
        ("codex exec --json --model=gpt-5.4 hi", 15),
        ("codex exec --json -c 'model = \"gpt-5.4\"' hi", 15),
        ("codex exec --json -cmodel=gpt-5.4 hi", 15),
        ("codex exec --json --config=model=gpt-5.4 -m gpt-5.5 hi", 30),
        ("codex exec --json -p cheap hi", 1.25),
        ("codex exec --json -c service_tier=fast hi", 75),
        ("codex exec --json 'resume the fork'", 30),
        ("codex exec --json -- -mgpt-5.4", 30),
        ("codex exec --json -- resume", 30),
        ("codex exec --json -C fork hi", 30),
        ("docker run -m 4g image codex exec --json -m gpt-5.4 hi", 15),
        ("docker exec box codex exec --json -m gpt-5.4 hi", 15),
        ("docker run -m 4g image exec --json -m gpt-5.4 hi", 15),
        ("npx @openai/codex@latest exec --json -m gpt-5.4 hi", 15),
        ("sh -c 'cd /src && codex exec --json -m gpt-5.4 hi'", 15),
    ],
)
def test_the_model_and_tier_of_a_fresh_thread(command, usd, run, exported):
    run(command)
    assert (exported.costs, exported.reasons) == ([usd], [None])


@pytest.mark.parametrize(
    "flags",
    [
        "--oss",
        "--oss -m gpt-oss-120b",
        "--oss --local-provider lmstudio -m openai/gpt-oss-120b",
        "-c model_provider=ollama -m deepseek-r1",
        "-c model_provider=acme -m deepseek-r1",
    ],
)
def test_a_local_or_unknown_provider_gets_no_other_sellers_price(flags, run, exported):
    run(f"codex exec --json {flags} hi")
    assert (exported.costs, exported.reasons) == ([None], ["unpriced"])


@pytest.mark.parametrize(
    "command",
    ["docker run -m 4g image codex exec --json hi", "codex exec --json --ignore-user-config hi"],
)
def test_our_config_file_says_nothing_of_a_codex_that_does_not_read_it(
    command, run, exported, caplog
):
    run(command)
    assert (exported.costs, exported.reasons) == ([None], ["unpriced"])
    assert "pass --model" in caplog.text


@pytest.mark.parametrize(
    "command",
    [
        f"codex exec --json resume {THREAD} hi",
        "codex exec resume --last --json hi",
        "codex exec -m gpt-5.5 --json resume my-thread hi",
        f"codex exec --json fork {THREAD[:-1]}f hi",
        "sh -c 'codex exec --json resume --last hi'",
        "./agent.sh hi",
    ],
)
def test_a_total_that_may_be_inherited_only_sets_the_baseline(command, run, exported):
    run(command)
    grown = {"type": "turn.completed", "usage": MILLION_OUT | {"output_tokens": 1_100_000}}
    run("codex exec --json resume --last hi", [*OUTPUT[:2], grown])
    assert (exported.costs, exported.reasons) == ([None, 3], ["no_baseline", None])


def test_a_thread_that_is_older_than_the_launch_was_resumed_by_a_script(run, exported):
    run("codex exec --json hi", [OUTPUT[0] | {"thread_id": OLD_THREAD}, *OUTPUT[1:]])
    assert (exported.costs, exported.reasons) == ([None], ["no_baseline"])


def test_a_run_that_fails_before_it_has_a_thread(run, exported):
    run("codex exec --json --no-such-flag", [], exit_code=2)
    assert (exported.outcomes, exported.costs) == (["failed"], [None])


def plan_of(command, home):
    return find_runtime("codex").plan(
        Launch(shlex.split(command), {"CODEX_HOME": str(home)}, str(home), 0)
    )


@pytest.mark.parametrize(
    ("command", "resumed"),
    [
        ("codex exec resume --last hi", "exec"),
        ("codex exec --json resume --last --all hi", "elsewhere"),
        ("codex exec -C other resume --last hi", "elsewhere"),
        ("sh -c 'codex exec -c model_provider=acme resume --last hi'", "acme"),
        ("codex resume --last", "ui"),
        ("codex resume --last --include-non-interactive", "exec"),
        ("codex exec resume 'my work' hi", "ui"),
        ("codex resume", None),
        ("codex exec fork --last hi", None),
        ("codex exec resume unknown hi", None),
    ],
)
def test_the_thread_that_a_command_will_resume(command, resumed, tmp_path):
    (tmp_path / "other").mkdir()
    here = {"cwd": str(tmp_path), "source": "exec", "model_provider": "openai"}
    kinds = {
        "ui": {"source": "cli"},
        "exec": {},
        "acme": {"model_provider": "acme"},
        "subagent": {"source": {"subagent": "review"}},
        "elsewhere": {"cwd": str(tmp_path / "other")},
    }
    threads = {name: Thread(tmp_path, **here | kinds[name]) for name in reversed(kinds)}
    for age, name in enumerate(kinds):  # the last to be written counts, not the last to be made
        os.utime(threads[name].path, (age, age))
    named = {"id": threads["ui"].id, "thread_name": "my work"}
    (tmp_path / "session_index.jsonl").write_text(json.dumps(named) + "\n")
    assert plan_of(command, tmp_path).session_id == (resumed and threads[resumed].id)


@pytest.mark.parametrize(
    ("command", "why"),
    [
        ("codex exec --ephemeral hi", "--ephemeral"),
        ("codex --remote unix://", "--remote"),
        ("codex app-server", "not metered"),
        ("npx @openai/codex", "--no-daemon"),
        ("npx @openai/codex --no-daemon", None),
        ("codex", None),
        ("codex exec -- --ephemeral", None),
    ],
)
def test_a_plan_says_why_a_limit_could_not_stop_it(command, why, tmp_path):
    reason = plan_of(command, tmp_path).cannot_stop
    assert why in reason if why else reason is None
