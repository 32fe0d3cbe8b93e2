"""The `agent-spend` command."""
