"""Meters GitHub Copilot: the `github-copilot-sdk` package, its CLI, and their session files."""

from agent_spend.plugin import Runtime, Sdk, lazy

RUNTIME = Runtime(
    "copilot",
    sdk=Sdk("github-copilot-sdk", "copilot", lazy(f"{__name__}.hooks", "hooks")),
    commands=("copilot",),
    plan=lazy(f"{__name__}.command", "plan"),
    files=lazy(f"{__name__}.files", "session_files"),
    idle="app|completion|config|help|instruction|login|lsp|mcp|memories|plugins?|sandbox|sessions"
    "|skill|update|version",
    default_provider="github.copilot",
    settings=lazy(f"{__name__}.agent_settings", "Settings"),
)
