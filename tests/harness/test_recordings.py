import pytest
from acp.schema import SessionNotification
from claude_agent_sdk._internal.message_parser import parse_message
from copilot.generated.session_events import session_event_from_dict
from openai_codex.generated.notification_registry import NOTIFICATION_MODELS

from harness.cut_recordings import cut
from harness.recordings import cases


def parse_codex(line):
    model = NOTIFICATION_MODELS.get(line.get("method"))
    return model and model.model_validate(line["params"])


def parse_acp(line):
    is_update = line.get("method") == "session/update"
    return is_update and SessionNotification.model_validate(line["params"])


PARSERS = {
    "claude": lambda line: isinstance(line, dict) and parse_message(line),
    "codex": parse_codex,
    "copilot": lambda line: line["type"] != "result" and session_event_from_dict(line),
    "opencode": parse_acp,
}


@pytest.mark.parametrize("runtime", PARSERS)
def test_the_real_sdk_parses_the_cut_streams(runtime):
    parsed = [
        PARSERS[runtime](line)
        for case in cases(runtime)
        for invocation in case.meta["invocations"]
        for line in case.lines(invocation["stdout"])
    ]
    assert any(parsed)


def test_cutting_drops_named_keys_and_prose_but_keeps_the_rest():
    line = {"id": "i" * 99, "tools": [], "a": [{"b": 1, "text": "t" * 99}], "c": {"b": 2}}
    expected = {"id": "i" * 99, "a": [{"text": "t" * 60 + "[cut]"}], "c": {"b": 2}}
    assert cut(line, {"tools", "a.b"}) == expected
