"""Damaged output and session files."""

import json
import random

import pytest

import agent_spend
from harness.recordings import cases
from tests.claude.replay import PROJECT, output_of, replay
from tests.fuzz import damaged_file, mutate

SESSION = "11111111-1111-4111-8111-111111111111"


def transcript_of(output):
    for line in output:
        if line["type"] == "assistant":
            message = line["message"] | {"stop_reason": "end_turn"}
            yield line | {"message": message, "timestamp": "2100-01-01T00:00:00.000Z"}
        elif line["type"] == "result":
            totals = {"totalCostUSD": line["total_cost_usd"], "modelUsage": line["modelUsage"]}
            yield {"type": "cost-state", **totals}


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(6))
def test_damage_raises_nothing_and_books_nothing_absurd(seed, exported, tmp_path):
    rng = random.Random(seed)
    (tmp_path / PROJECT).mkdir(parents=True)
    prompted = 0
    for recorded in cases("claude"):
        for run in recorded.meta["invocations"]:
            output = output_of(recorded, run)
            damaged = damaged_file(transcript_of(output), rng)
            (tmp_path / PROJECT / f"{SESSION}.jsonl").write_bytes(damaged)
            prompts = recorded.lines(run["stdin"]) if run["stdin"] else []
            prompted += sum(p["type"] == "user" for p in prompts) if prompts else 1
            replay(run, mutate(output, rng, changes=4 * seed + 2), prompts, tmp_path)
    assert exported.total("agent_spend.sends") == prompted
    assert all(0 <= cost < 1 for cost in exported.costs if cost is not None)


@pytest.mark.slow
@pytest.mark.parametrize("requests", [3, 15_500])
def test_a_killed_send_carries_all_its_requests(exported, tmp_path, requests):
    def turn():
        for number in range(requests):
            usage = {"input_tokens": number + 1}
            reply = {"id": f"msg_{number}", "model": "claude-sonnet-4-5", "usage": usage}
            yield {"type": "assistant", "message": reply, "parent_tool_use_id": None}
            answer = {"content": [{"type": "tool_result"}]}
            yield {"type": "user", "message": answer, "parent_tool_use_id": None}

    command = ["claude", "-p", "--input-format=stream-json", "--output-format=stream-json"]
    init = {"type": "system", "subtype": "init", "session_id": SESSION}
    result = {"type": "result", "session_id": SESSION, "total_cost_usd": 1}
    with agent_spend.LineReader(command, env={"CLAUDE_CONFIG_DIR": str(tmp_path)}) as reader:
        for lines in ([init, result], turn()):
            reader.feed_input('{"type": "user"}')
            reader.feed("\n".join(map(json.dumps, lines)))
    assert exported.costs == pytest.approx([1, sum(range(requests + 1)) * 3e-6])
    assert exported.reasons == [None, "no_result"]
