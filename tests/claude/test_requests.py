"""Which requests a send with no result is charged for, from its stream and its transcripts."""

import json

import agent_spend
from tests.claude.replay import PROJECT
from tests.claude.support import STREAM, exactly

SESSION = "11111111-1111-4111-8111-111111111111"
INIT = {"type": "system", "subtype": "init", "session_id": SESSION}
TOOL_RESULT = {"type": "user", "message": {"content": [{"type": "tool_result"}]}}


def reply(name, tokens_in, tokens_out=None):
    """Without `tokens_out`, as the stream prints it."""
    usage = {"input_tokens": tokens_in, "output_tokens": tokens_out or 1}
    message = {"id": name, "model": "claude-haiku-4-5", "usage": usage}
    message["stop_reason"] = tokens_out and "tool_use"
    return {"type": "assistant", "message": message, "timestamp": "2100-01-01T00:00:00.000Z"}


def as_text(lines):
    return "".join(json.dumps(line) + "\n" for line in lines)


def killed_after(config, printed, files):
    env = {"CLAUDE_CONFIG_DIR": str(config)}
    with agent_spend.LineReader(["claude", "-p", *STREAM], env=env, cwd="/workspace") as reader:
        for name, lines in files.items():
            (config / PROJECT / name).parent.mkdir(parents=True, exist_ok=True)
            (config / PROJECT / name).write_text(as_text(lines))
        reader.feed(as_text([INIT, *printed]))
        reader.close(-9)


def test_requests_that_share_an_id_or_have_none_are_each_counted_once(exported, tmp_path):
    requests = [("same", 100), ("same", 200), (None, 300), (None, 400)]
    printed = [line for request in requests for line in (reply(*request), TOOL_RESULT)]
    written = [reply(*request, 10) for request in requests for _block in range(2)]
    killed_after(tmp_path, printed, {f"{SESSION}.jsonl": written})
    assert exported.costs == exactly([(1000 + 5 * 40) / 1e6])


def test_a_killed_subagent_has_the_known_part_of_each_reply(exported, tmp_path):
    lines = [reply("first", 100), reply("cut off", 200)]
    killed_after(tmp_path, [], {f"{SESSION}.jsonl": [], f"{SESSION}/subagents/a.jsonl": lines})
    assert exported.costs == exactly([(300 + 5 * 2) / 1e6])
    assert exported.reasons == ["no_result"]


def test_a_subagents_reply_counts_once_if_the_stream_has_only_a_later_block(exported, tmp_path):
    parent = {"parent_tool_use_id": "toolu_1"}
    later = reply("gateway", 100) | parent | {"timestamp": "2100-01-01T00:00:01.000Z"}
    files = {f"{SESSION}.jsonl": [], f"{SESSION}/subagents/a.jsonl": [reply("gateway", 100, 10)]}
    killed_after(tmp_path, [later, TOOL_RESULT | parent], files)
    assert exported.costs == exactly([(100 + 5 * 10) / 1e6])
