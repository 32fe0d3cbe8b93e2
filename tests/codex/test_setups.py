"""The real CLI in other set-ups: an older release, tiers, gateways and scripts."""

import os
import signal
from subprocess import DEVNULL

import pytest

from harness import toolchain
from harness.sandbox import Sandbox
from tests.codex import bills
from tests.codex.live import EXEC, PLAIN, RUN, SESSION, Audit, Program, run
from tests.live import folders_that_have, kill_the_cli, wait_until
from tests.watch.support import once, values

pytestmark = pytest.mark.live


@pytest.fixture
def old(sink):
    with Sandbox("codex", toolchain.OLD_CODEX) as box:
        box.env |= sink.env()
        box.provider.usage_seconds = 0
        yield box, Audit(box, sink)


def written(box, marker):
    return sum(file.read_text().count(marker) for file in box.home.rglob("rollout-*.jsonl"))


def paid(box, *but):
    return bills.usd(request for request in box.provider.bill() if request["move"] not in but)


def test_a_release_that_has_counts_and_no_records(old, sink):
    box, audit = old
    run(box, "play tool@20000 answer@300000")
    thread = audit.next("tool answer")[SESSION]
    run(box, "resume", thread, "-c", "service_tier=fast", "-m", "gpt-5.4-mini", "play answer")
    audit.next("aside answer")
    run(box, "resume", thread, "-c", "service_tier=flex", "play tool overflow", exit_code=1)
    audit.next("tool overflow", "failed")
    run(box, "resume", thread, "play drop")
    audit.next("drop answer", "passed", "cut_request")
    run(box, "-m", "gpt-5.6-terra", "-c", "service_tier=fast", "play tool delegate wait answer")
    audit.next(None, threads=2)
    run(box, "-m", "gpt-5.6-terra", "play tool clone wait answer")  # copies its parent's count
    audit.next(None, threads=2)
    run(box, "review", "play tool answer", command=PLAIN)
    audit.next("tool answer")
    audit.close()


def test_an_older_release_is_killed_as_it_retries(old, monkeypatch):
    box, audit = old
    moves = iter(["tool", "drop", "hang"])
    monkeypatch.setattr("harness.providers.openai.next_move", lambda request: next(moves))
    process = box.popen([*RUN, "hi"], stdout=DEVNULL, stderr=DEVNULL)
    box.provider.wait_for_stall()
    wait_until(lambda: written(box, '"token_count"') == 2)
    kill_the_cli(process, "codex")
    process.wait(120)
    audit.next("tool drop hang", "died", "no_result")
    audit.close()


def test_an_older_release_under_the_sdk_and_the_watcher(old, sink):
    box, audit = old
    do = Program(box, f"codex = Codex(CodexConfig(codex_bin={str(box.cli)!r}))")
    do('codex.thread_start(model="gpt-5.6-terra").run("play tool delegate wait answer")')
    audit.next(None, threads=2)
    do.finish()
    once(box, sink)
    run(box, "-m", "gpt-5.6-terra", "play tool clone wait answer", command=EXEC)
    once(box, sink)
    audit.next(None, threads=2)
    settings = [f"--config={setting}" for setting in audit.built_in_provider]
    run(box, *settings, "play tool@260000 answer", CODEX_API_KEY="dummy")
    assert values(sink, "unmetered.reason") == [None, None, "no_usage"]
    assert sink.total("agent_spend.cost") == pytest.approx(paid(box, "aside"))


def test_a_tier_that_is_left_out_is_not_charged(box, audit, sink):
    for tier, model in [("ultrafast", "gpt-5.5"), ("ultrafast", "gpt-5.4-mini")]:
        run(box, "-m", model, "-c", f"service_tier={tier}", "play tool answer")
        thread = audit.next("tool answer")[SESSION]
    run(box, "resume", thread, "-m", model, "play answer")
    audit.next("answer")
    run(box, "-m", "gpt-5.4-mini", "-c", "service_tier=flex", "play answer")
    audit.next("answer")
    run(box, "-c", "service_tier=fast", "play answer", command=PLAIN)
    audit.next("answer")
    run(box, "-m", "gpt-5.4-mini", "-c", "service_tier=fast", "play answer", command=PLAIN)
    audit.next("answer", "passed", "unpriced")  # the warning went to its stderr
    assert [request["service_tier"] for request in box.provider.bill()[-3:]] == [
        "flex",
        "priority",
        None,
    ]


def test_a_local_provider_is_not_priced_as_openai(box, sink):
    config = box.home / ".codex/config.toml"
    config.write_text(config.read_text().replace('"fake"', '"vllm"').replace(".fake]", ".vllm]"))
    once(box, sink)
    for command in RUN, [*RUN, "--ephemeral"], PLAIN, EXEC:
        assert box.run([*command, "play answer"]).returncode == 0
    assert box.run(["agent-spend", "watch", "--once"]).returncode == 0
    assert values(sink, "cost.usd") == [None] * 4
    assert values(sink, "unmetered.reason") == ["unpriced"] * 4


def test_no_copy_of_a_prompt_is_left_outside_codexs_folder(box, audit, sink):
    once(box, sink)
    for command in RUN, PLAIN, EXEC:
        run(box, "rhubarb play answer", command=command)
        once(box, sink)
        audit.next("answer")
    assert folders_that_have(box, "rhubarb") == {".codex"}


def test_which_model_compacts_after_a_change_of_model(box, audit):
    run(box, "-m", "gpt-6.1-terra", "play answer@300000")
    thread = audit.next("answer")[SESSION]
    run(box, "resume", thread, "-m", "gpt-5.4-mini", "play answer@300000")  # a smaller window
    audit.next("answer answer")
    run(box, "resume", thread, "-m", "gpt-5.5", "play answer")  # the context is merely full
    audit.next("aside answer")
    do = Program(box, f"codex = Codex(); t = codex.thread_resume({thread!r}, model='gpt-6-luna')")
    do("t.compact()")
    audit.next(None)
    do.finish()
    models = [request["model"] for request in box.provider.bill()]
    assert [models[1], models[3], models[5]] == ["gpt-6.1-terra", "gpt-5.5", "gpt-6-luna"]


def test_a_thread_goes_on_in_a_second_file_after_going_back(box, audit):
    do = Program(box)
    for _ in range(2):
        do('last = thread.run("play answer")')
        audit.next("answer")
    do("where = dict(threadId=thread.id, beforeTurnId=last.id)")
    do('codex._client._request_raw("thread/revert", where)')
    do('thread.run("play escalate answer")')  # only the rollouts show the reviewer
    audit.next("escalate aside answer")
    do.finish()
    assert any(box.home.rglob("rollout-*_*"))
    audit.close()


def test_a_sign_in_with_a_key_is_api_billing_on_openais_provider_alone(box, audit):
    do = Program(box, f"codex = Codex(CodexConfig(config_overrides={audit.built_in_provider}))")
    do("codex.login_api_key('dummy')")
    do("codex.thread_start().run('play answer')")
    assert audit.next("answer")["agent_spend.billing"] == "api"
    do("codex = Codex(); codex.login_api_key('dummy'); codex.thread_start().run('play answer')")
    assert audit.next("answer")["agent_spend.billing"] == "unknown"
    do.finish()


def test_a_gateway_that_repeats_its_ids_and_gives_a_usage_of_zeros(box, sink, monkeypatch):
    handler = box.provider.RequestHandlerClass
    usual = handler.event

    def event(self, name, **fields):
        fields.get("response", {})["id"] = "resp"
        usual(self, name, **fields)

    monkeypatch.setattr(handler, "event", event)
    run(box, "play tool blank tool answer")
    assert values(sink, "unmetered.reason") == ["no_usage"]
    assert values(sink, "cost.usd") == pytest.approx([paid(box, "blank")])


def test_a_script_that_resumes_is_killed_and_its_thread_is_archived(box, audit):
    run(box, "play tool answer")
    thread = audit.next("tool answer")[SESSION]
    script = box.cwd / "codex"
    script.write_text(f'#!/bin/sh\nshift\nexec {box.cli} exec resume {thread} "$@"\n')
    script.chmod(0o755)
    command = ["agent-spend", "run", "--", script, *EXEC[1:]]
    run(box, "play answer", command=command, AGENT_SPEND_LEDGER="memory")
    audit.next("answer")
    process = box.popen([*command, "play tool hang"], stdout=DEVNULL, stderr=DEVNULL)
    box.provider.wait_for_stall()
    audit.wait_for_records()
    wait_until(lambda: thread[:8] in box.run(["agent-spend", "status"]).stdout)
    os.killpg(process.pid, signal.SIGKILL)
    process.wait(120)
    run(box, "archive", thread, command=["codex"])
    box.run(["agent-spend", "flush"])
    audit.next("tool hang", "died", "no_result")
    audit.close()
