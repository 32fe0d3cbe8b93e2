"""The built-in runtimes. Each package defines `RUNTIME`, written against `agent_spend.plugin`."""
