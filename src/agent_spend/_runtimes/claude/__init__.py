"""Meters Claude Code: the Claude Agent SDK, the `claude` command and its session files."""

from agent_spend.plugin import Runtime, Sdk, lazy

RUNTIME = Runtime(
    "claude",
    sdk=Sdk("claude-agent-sdk", "claude_agent_sdk", lazy(f"{__name__}.hooks", "hooks")),
    commands=("claude",),
    plan=lazy(f"{__name__}.command", "plan"),
    files=lazy(f"{__name__}.files", "folders"),
    window_hours=5,
    idle="accept-program|auth|auto-mode (config|defaults|reset)|doctor|import|install|kill|logs"
    "|mcp(?! serve)|plugins?(?! eval| test)|purge|rm|setup-token|stop|update|upgrade",
    settings=lazy(f"{__name__}.agent_settings", "Settings"),
)
