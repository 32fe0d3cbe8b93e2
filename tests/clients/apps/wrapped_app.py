"""A program that already meters its client with `wrap`, and its framework with `send`."""

import openai
from pydantic_ai import Agent

import agent_spend

REPORTED = agent_spend.Usage(cost_usd=0.5)


def run(prompt, mode):
    if mode == "send":
        with agent_spend.send("mine") as send:
            Agent("openai-chat:gpt-5.4").run_sync(prompt)
            return send.report(REPORTED)
    responses = openai.OpenAI().responses
    agent_spend.wrap(responses, "create", runtime="mine", usage=lambda _: REPORTED)
    return list(responses.create(model="gpt-5.4", input=prompt, stream=mode == "wrap-stream"))
