"""Meters any agent that a program talks to through PyPI's `agent-client-protocol`."""

from agent_spend.plugin import Runtime, Sdk, lazy

NAME = "acp"

RUNTIME = Runtime(NAME, Sdk("agent-client-protocol", "acp", lazy(f"{__name__}.hooks", "hooks")))
