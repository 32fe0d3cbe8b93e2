"""Defines the contract for runtimes. `agent_spend.plugin` exports these names."""
