"""The `agent-spend` command."""


class CommandError(Exception):
    """Ends a command with status 1. The message is shown to the user."""
