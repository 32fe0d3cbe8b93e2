"""Small requests, and replies that are played back without a network."""

import json

import httpx

CHAT = "/v1/chat/completions"
SONNET = "global.anthropic.claude-sonnet-4-5-20250929-v1:0"


def question(script="say", **fields):
    return {"model": "gpt-5.4", "messages": [f"script: {script}"], **fields}


def play(url, parts, kind="application/json", *, body=None, headers=None, reply_headers=None):
    """Posts to a mock transport that answers with `parts`. Returns the body sent and received."""
    sent = []

    def answer(request):
        sent.append(json.loads(request.read()))
        head = {"content-type": kind, **(reply_headers or {})}
        return httpx.Response(200, headers=head, content=iter(parts))

    with httpx.Client(transport=httpx.MockTransport(answer), trust_env=False) as client:
        received = client.post(url, json=body or question(), headers=headers).content
    return sent[0], received


def play_whole(url, reply, **options):
    return play(url, [json.dumps(reply).encode()], **options)
