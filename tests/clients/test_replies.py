"""What each kind of reply costs. A mock transport plays them back, so no host is called."""

import json
import random
import tracemalloc
from itertools import islice

import httpx
import pytest

from harness.providers import model_replies as replies
from tests.clients.support import CHAT, SONNET, play, play_whole, question

OPENAI, GATEWAY = "https://api.openai.com/v1", "https://gateway.test/v1"
ANTHROPIC = {"headers": {"anthropic-version": "2023-06-01"}}
BEDROCK = "https://bedrock-runtime.us-east-1.amazonaws.com/model"
GEMINI = "https://generativelanguage.googleapis.com/v1beta/models/gemini-2.5-flash"
EVENTS, FRAMES = "text/event-stream", "application/vnd.amazon.eventstream"
STREAMS = [
    (replies.chat, "gpt-5.4", f"{OPENAI}/chat/completions", EVENTS, "openai"),
    (replies.responses, "gpt-5.4", f"{OPENAI}/responses", EVENTS, "openai"),
    (
        replies.messages,
        "claude-sonnet-4-5",
        "https://api.anthropic.com/v1/messages",
        EVENTS,
        "anthropic",
    ),
    (
        replies.gemini,
        "gemini-2.5-flash",
        f"{GEMINI}:streamGenerateContent?alt=sse",
        EVENTS,
        "gcp.gemini",
    ),
    (replies.converse, SONNET, f"{BEDROCK}/{SONNET}/converse-stream", FRAMES, "aws.bedrock"),
    (
        replies.invoke,
        SONNET,
        f"{BEDROCK}/{SONNET}/invoke-with-response-stream",
        FRAMES,
        "aws.bedrock",
    ),
]
each_stream = pytest.mark.parametrize(
    ("api", "model", "url", "kind", "seller"), STREAMS, ids=[it[0].__name__ for it in STREAMS]
)
TOKENS = {"prompt_tokens": 1000, "completion_tokens": 100}
TOKENS_USD = 0.004  # on gpt-5.4


def recorded(api, model):
    """Returns a stream's bytes, and its price."""
    charge = replies.Charge(1, api.__name__, model, "say", [], None)
    _, events = api(charge, {"stream_options": {"include_usage": True}})
    return b"".join(map(replies.frame, events)), charge.usd


def cut_up(data, dice):
    cuts = sorted(dice.sample(range(len(data)), dice.choice([1, 5, len(data) // 3])))
    return [data[start:end] for start, end in zip([0, *cuts], [*cuts, None], strict=True)]


@each_stream
def test_a_stream_costs_the_same_however_it_is_split(exported, api, model, url, kind, seller):
    data, usd = recorded(api, model)
    dice, body = random.Random(23), question(model=model)
    for turn in range(10):
        sent = data.replace(b"\n", b"\r\n") if turn % 2 and kind == EVENTS else data
        assert play(url, cut_up(sent, dice), kind, body=body, **ANTHROPIC)[1] == sent
    assert exported.costs == pytest.approx([usd] * 10)
    assert exported.reasons == [None] * 10
    assert set(exported.values("gen_ai.provider.name")) == {seller}


@each_stream
def test_a_cut_or_damaged_stream_is_exact_or_flagged(exported, api, model, url, kind, seller):
    data, usd = recorded(api, model)
    dice, body = random.Random(23), question(model=model)
    for turn in range(30):
        sent = data[: dice.randrange(len(data))] + dice.randbytes(turn % 2 * 40)
        assert play(url, [sent], kind, body=body, **ANTHROPIC)[1] == sent
    assert len(exported.sends) == 30
    assert "cut_request" in exported.reasons
    for cost, reason in zip(exported.costs, exported.reasons, strict=True):
        assert (cost or 0) <= usd + 1e-9 if reason else cost == pytest.approx(usd)


def test_the_usage_chunk_that_we_asked_for_is_hidden_however_it_is_split(exported):
    data, usd = recorded(replies.chat, "gpt-5.4")
    dice, body = random.Random(23), question(stream=True, stream_options={"other": 1})
    for _ in range(10):
        sent, received = play(f"{OPENAI}/chat/completions", cut_up(data, dice), EVENTS, body=body)
        assert sent == {**body, "stream_options": {"other": 1, "include_usage": True}}
        assert (
            received.split()
            == b" ".join(it for it in data.splitlines() if b"usage" not in it).split()
        )
    assert exported.costs == pytest.approx([usd] * 10)


AZURE = "https://acme.openai.azure.com/openai/deployments/chat/chat/completions?api-version="


@pytest.mark.parametrize(
    ("url", "setting", "more", "is_asked"),
    [
        (f"{OPENAI}/chat/completions", "", {}, True),
        (f"{OPENAI}/chat/completions", "never", {}, False),
        (f"{GATEWAY}/chat/completions", "", {}, False),
        (f"{GATEWAY}/chat/completions", '"Always"\r', {}, True),
        (f"{AZURE}2024-10-21", "", {}, True),
        (f"{AZURE}2024-06-01", "", {}, False),
        (f"{AZURE}2024-10-21", "", {"data_sources": []}, False),
    ],
)
def test_where_a_chat_stream_is_asked_for_usage(
    exported, monkeypatch, url, setting, more, is_asked
):
    monkeypatch.setenv("AGENT_SPEND_STREAM_USAGE", setting)
    sent, _ = play(url, [b"data: [DONE]\n\n"], EVENTS, body=question(stream=True, **more))
    assert ("stream_options" in sent) == is_asked
    assert exported.reasons == ["no_usage"]


def chat(model="gpt-5.4", **usage):
    return {"model": model, "choices": [], "usage": {**TOKENS, **usage}}


def response(*output, **fields):
    usage = {"input_tokens": 1000, "output_tokens": 100}
    return {"model": "gpt-5.4", "usage": usage, "output": list(output), **fields}


def gemini(**candidate):
    usage = {"promptTokenCount": 1000, "candidatesTokenCount": 100}
    return {"candidates": [{"finishReason": "STOP", **candidate}], "usageMetadata": usage}


def claude(**usage):
    return {
        "model": "claude-opus-4-6",
        "usage": {"input_tokens": 1000, "output_tokens": 100, **usage},
    }


VERTEX = "https://us-east5-aiplatform.googleapis.com/v1/projects/p/locations/us-east5/publishers"
OPEN_PAGE = {"type": "web_search_call", "action": {"type": "open_page"}}
BYOK = {"cost": 0.01, "is_byok": True, "cost_details": {"upstream_inference_cost": 0.2}}
GROUNDED = {"groundingMetadata": {"webSearchQueries": ["a query"]}}


@pytest.mark.parametrize(
    ("url", "reply", "cost", "reason"),
    [
        (f"{AZURE}2024-10-21", chat(), TOKENS_USD, None),
        (GATEWAY + CHAT, chat("house-model", cost=0.5), 0.5, None),
        (GATEWAY + CHAT, chat(cost={"total_cost": 0.25}), 0.25, None),
        (GATEWAY + CHAT, chat(**BYOK), 0.21, None),
        (GATEWAY + CHAT, chat("house-model"), None, "unpriced"),
        (GATEWAY + CHAT, chat("claude-sonnet-4-5"), 0.0045, None),
        (GATEWAY + CHAT, chat("mistral-nemo"), 0.000165, "guessed_price"),  # it may be self-hosted
        (GATEWAY + CHAT, {"choices": []}, None, "no_usage"),
        (GATEWAY + CHAT, chat(prompt_tokens="many"), None, "no_usage"),
        (
            GATEWAY + CHAT,
            chat(completion_tokens_details={"audio_tokens": 9}),
            TOKENS_USD,
            "unpriced",
        ),
        (f"{OPENAI}/responses", response(OPEN_PAGE), TOKENS_USD, None),
        (
            f"{OPENAI}/responses",
            response({"type": "image_generation_call"}),
            TOKENS_USD,
            "unpriced",
        ),
        (f"{OPENAI}/responses", response(status="queued", usage=None), None, "no_usage"),
        (f"{OPENAI}/batches", {}, None, "unpriced"),
        (f"{OPENAI}/audio/speech", {}, None, "unpriced"),
        ("https://api.anthropic.com/v1/messages/batches", {}, None, "unpriced"),
        (f"{GATEWAY}/messages", claude(inference_geo="us"), 0.00825, None),
        (f"{GATEWAY}/messages", claude(iterations=[{"type": "compaction"}]), 0.0075, "unpriced"),
        (f"{VERTEX}/anthropic/models/claude-opus-4-5@20251101:rawPredict", claude(), 0.00825, None),
        (f"{VERTEX}/google/models/gemini-2.5-flash:generateContent", gemini(), 0.00055, None),
        (f"{GEMINI}:streamGenerateContent", [gemini(), gemini()], 0.00055, None),
        (f"{GEMINI}:generateContent", gemini(**GROUNDED), 0.00055, "unpriced"),
        (f"{GEMINI}:embedContent", {}, None, "unpriced"),
    ],
)
def test_a_whole_reply(exported, url, reply, cost, reason):
    play_whole(url, reply, **ANTHROPIC)
    assert (exported.costs, exported.reasons) == ([pytest.approx(cost)], [reason])


def test_any_model_on_invoke_model_is_read_from_the_headers(exported):
    counts = {f"x-amzn-bedrock-{kind}-token-count": "1000" for kind in ("input", "output")}
    play_whole(f"{BEDROCK}/amazon.nova-pro-v1%3A0/invoke", {"output": "text"}, reply_headers=counts)
    assert (exported.costs, exported.reasons) == ([pytest.approx(0.004)], [None])


def test_the_text_of_a_stream_is_not_taken_for_usage_and_is_not_kept(exported):
    text = {"choices": [{"delta": {"content": json.dumps(chat(cost=9)) + " [DONE]" * 100}}]}
    chunk, last = replies.frame(text), replies.frame(chat())
    play_whole(GATEWAY + CHAT, chat())
    assert exported.sends  # the price list has loaded

    def answer(request):
        parts = (last if number == 3000 else chunk for number in range(3001))
        return httpx.Response(200, headers={"content-type": EVENTS}, content=parts)

    client = httpx.Client(transport=httpx.MockTransport(answer), trust_env=False)
    with client, client.stream("POST", GATEWAY + CHAT, json=question()) as reply:
        tracemalloc.start()
        try:
            size = sum(map(len, islice(parts := reply.iter_raw(), 3000)))
            peak = tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()
        assert list(parts) == [last]
    assert peak < size / 5
    assert exported.costs == pytest.approx([TOKENS_USD] * 2)


def test_a_replayed_stream_that_cannot_be_parsed_still_reaches_the_program(exported, caplog):
    body = b'data: {"usage": {"deep": ' + b"[" * 100_000 + b"]" * 100_000 + b"}}\n\n"
    reply = httpx.Response(200, headers={"content-type": EVENTS}, content=body)
    with httpx.Client(transport=httpx.MockTransport(lambda _: reply), trust_env=False) as client:
        assert client.post(f"{GATEWAY}/chat/completions", json=question()).content == body
    assert exported.reasons == ["cut_request"]
    assert "internal error" in caplog.text
    caplog.clear()
