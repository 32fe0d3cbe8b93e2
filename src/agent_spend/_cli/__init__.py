"""The `agent-spend` command."""


class CommandError(Exception):
    """Ends a command with status 1. The message is for the person who ran it."""
