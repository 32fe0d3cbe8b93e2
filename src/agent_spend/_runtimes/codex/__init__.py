"""Meters Codex: its CLI, the app-server behind the `openai-codex` SDK, and their session files."""

from agent_spend.plugin import Runtime, Sdk, lazy

RUNTIME = Runtime(
    "codex",
    sdk=Sdk("openai-codex", "openai_codex", lazy(f"{__name__}.hooks", "hooks")),
    commands=("codex",),
    plan=lazy(f"{__name__}.command", "plan"),
    files=lazy(f"{__name__}.files", "find_files"),
    idle="a|apply|archive|completion|debug models|delete|doctor|exec help|features|help|login"
    "|logout|mcp|migrate-nfs-db|migrate-rollouts|plugin|unarchive|update",
    settings=lazy(f"{__name__}.agent_settings", "Settings"),
)
