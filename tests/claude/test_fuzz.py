"""Damaged output and session files."""

import random
from functools import partial

import anyio
import pytest

from agent_spend._runtimes.claude.connection import Connection
from agent_spend._runtimes.claude.reader import ClaudeReader
from agent_spend._runtimes.claude.start import Start
from harness.recordings import cases
from tests.claude.replay import PROJECT, output_of, replay
from tests.exported import restart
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


class Recorded:
    """A transport that plays lines back."""

    def __init__(self, lines):
        self._lines = lines

    async def write(self, data):
        """The recording has its answers already."""

    async def read_messages(self):
        for line in self._lines:
            yield line

    async def close(self):
        """There is no process."""


@pytest.mark.parametrize("seed", range(4))
def test_a_transport_and_the_reader_book_a_cut_stream_alike(seed, exported, tmp_path):
    """The transport notes the commonest lines itself. Only a cut stream needs those notes."""
    rng, start = random.Random(seed), Start({"CLAUDE_CONFIG_DIR": str(tmp_path)}, "/workspace", 0)

    async def through_a_transport(lines):
        connection = Connection(start, Recorded(lines), None)
        await connection.write('{"type": "user"}')
        assert [line async for line in connection.read_messages()] == lines

    def through_the_reader(lines):
        reader = ClaudeReader(start)
        reader.sent({"type": "user"}, 0)
        for line in lines:
            reader.received(line)
        reader.finish("died", None)

    def booked(play):
        before = len(exported.spans)
        play()
        restart()
        return [
            {key: value for key, value in span.attributes.items() if ".session." not in key}
            for span in exported.spans[before:]
        ]

    priced = 0
    for recorded in cases("claude"):
        output = output_of(recorded, recorded.meta["invocations"][0])
        talk = [line for line in output if line["type"] != "result"]
        lines = mutate(talk[: rng.randint(len(talk) // 2, len(talk))], rng, changes=3 * seed)
        wanted = booked(partial(through_the_reader, lines))
        assert booked(partial(anyio.run, through_a_transport, lines)) == wanted, recorded.name
        priced += "agent_spend.cost.usd" in wanted[0]
    assert priced > 5


@pytest.mark.parametrize(("requests", "carried"), [(3, 3), (15_500, 15_000)])
def test_a_killed_send_carries_its_last_requests(exported, tmp_path, requests, carried):
    def lines():
        yield {"type": "system", "subtype": "init", "session_id": SESSION}
        yield {"type": "result", "session_id": SESSION, "total_cost_usd": 1}
        for number in range(requests):
            usage = {"input_tokens": number + 1}
            reply = {"id": f"msg_{number}", "model": "claude-sonnet-4-5", "usage": usage}
            yield {"type": "assistant", "message": reply, "parent_tool_use_id": None}
            answer = {"content": [{"type": "tool_result"}]}
            yield {"type": "user", "message": answer, "parent_tool_use_id": None}

    async def second_send_dies():
        start = Start({"CLAUDE_CONFIG_DIR": str(tmp_path)}, "/workspace", 0)
        connection = Connection(start, Recorded(lines()), None)
        await connection.write('{"type": "user"}')
        async for line in connection.read_messages():
            if line["type"] == "result":
                await connection.write('{"type": "user"}')

    anyio.run(second_send_dies)
    tokens = sum(range(requests - carried + 1, requests + 1))
    assert exported.costs == pytest.approx([1, tokens * 3e-6])
    assert exported.reasons == [None, "no_result"]
