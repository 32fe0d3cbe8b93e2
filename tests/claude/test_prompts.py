"""Skipping the parse of a plain prompt changes nothing that is read from it."""

import json

import pytest

from agent_spend._runtimes.claude.prompts import Prompt, prompt_fields

CONTENTS = [
    "Go on.",
    "/compact",
    'a "/quoted" path and a "uuid"',
    "猫 /not a command",
    [{"type": "image", "source": {"data": "/9j/"}}, {"type": "text", "text": "What is it?"}],
    [{"type": "text", "text": "/clear"}],
    [],
    None,
]
EXTRAS = [{}, {"uuid": "u1"}, {"origin": {"kind": "task"}}, {"origin": {"kind": "human"}}]


@pytest.mark.parametrize("separators", [None, (",", ":")])
@pytest.mark.parametrize("extra", EXTRAS)
def test_a_prompt_reads_as_if_parsed_whole(extra, separators):
    for content in CONTENTS:
        line = {"type": "user", "message": {"role": "user", "content": content}, **extra}
        fields = prompt_fields(json.dumps(line, separators=separators) + "\n")
        assert fields is not None
        assert Prompt.of(None, fields, 1) == Prompt.of(None, line, 1)


@pytest.mark.parametrize(
    "data", ['{"type": "control_response", "to": "user"}', '{"type": "users"}', '"user"', b"", None]
)
def test_other_lines_are_no_prompt(data):
    assert prompt_fields(data) is None
