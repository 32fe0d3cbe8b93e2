"""What another package needs to add a runtime, through the `agent_spend.runtimes` entry point."""

from agent_spend._runtimes.contract import Hook, Launch, Plan, Reader, Runtime, Sdk

__all__ = ["Hook", "Launch", "Plan", "Reader", "Runtime", "Sdk"]
