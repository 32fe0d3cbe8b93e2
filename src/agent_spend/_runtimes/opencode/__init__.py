"""Meters OpenCode: its command, the PyPI client of its server, and its database."""

from agent_spend.plugin import Runtime, Sdk, lazy

NAME = "opencode"

RUNTIME = Runtime(
    NAME,
    sdk=Sdk("opencode-ai", "opencode_ai", lazy(f"{__name__}.hooks", "hooks")),
    commands=(NAME,),
    plan=lazy(f"{__name__}.command", "plan"),
    files=lazy(f"{__name__}.files", "session_files"),
    idle="--completions|agent list|auth|completion|db|debug(?! agent)|export|import|mcp|models|pair"
    "|plug|plugin|providers|reload|service|session|stats|uninstall|update|upgrade",
    profiles={"OpenCode": lazy(f"{__name__}.calls", "Profile")},
    settings=lazy(f"{__name__}.agent_settings", "Settings"),
)
