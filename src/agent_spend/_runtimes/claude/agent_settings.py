"""Knows Claude Code's own settings: its hooks, its status line and its telemetry."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from agent_spend.plugin import AgentSettings, HookCommands, Moment, StatusLine

_POLICIES = ("/etc/claude-code", "/Library/Application Support/ClaudeCode")


class Settings(AgentSettings):
    @property
    def folder(self) -> Path:
        return self.path("CLAUDE_CONFIG_DIR", ".claude")

    def hook_files(self, commands: HookCommands) -> dict[str, dict[str, Any]]:
        # PostToolBatch comes once between two requests, however many tools the model called.
        events = {
            "UserPromptSubmit": commands.prompt,
            "PostToolBatch": commands.step,
            "Stop": commands.end,
            "SessionEnd": commands.end,
        }
        hooks = {
            event: [{"hooks": [{"type": "command", "command": command.sh}]}]
            for event, command in events.items()
        }
        line = {"type": "command", "command": commands.status_line.sh, "refreshInterval": 10}
        return {"settings.json": {"hooks": hooks, "statusLine": line}}

    def refusal(self, moment: Moment, reason: str) -> dict[str, Any]:
        if moment == "prompt":
            return {"decision": "block", "reason": reason}
        return {"continue": False, "stopReason": reason}

    def status_line(self, event: dict[str, Any]) -> StatusLine | None:
        if not isinstance(cost := event.get("cost"), dict):
            return None
        return StatusLine(cost.get("total_cost_usd"), event.get("transcript_path"))

    def why_hooks_are_off(self) -> str | None:
        for name in "disableAllHooks", "allowManagedHooksOnly":
            given = [(path, it[name]) for path, it in self._files() if name in it]
            if given and given[-1][1] is True:
                return f"take {name} out of {given[-1][0]}"
        return None

    def own_telemetry(self) -> Iterator[tuple[str, str]]:
        sources = [("the environment", dict(self.env))]
        sources += [(path, it["env"]) for path, it in self._files() if type(it.get("env")) is dict]

        def switched_on_in(name: str) -> str | None:
            given = [(source, env[name]) for source, env in sources if name in env]
            return given[-1][0] if given and self.is_on(given[-1][1]) else None

        if source := switched_on_in("CLAUDE_CODE_ENABLE_TELEMETRY"):
            spans = switched_on_in("CLAUDE_CODE_ENHANCED_TELEMETRY_BETA")
            yield (
                "its own telemetry is on: claude_code.cost.usage counts the same dollars"
                + (", and each send has its spans as well as ours" if spans else ""),
                f"To turn it off, take CLAUDE_CODE_ENABLE_TELEMETRY out of {source}. To keep both,"
                " never add its cost to agent_spend.cost.",
            )

    def _files(self) -> list[tuple[str, dict[str, Any]]]:
        """Return each settings file's path and content. A later one overrides an earlier one."""
        paths = [
            self.folder / "settings.json",
            Path(".claude/settings.json"),
            Path(".claude/settings.local.json"),
            *(Path(folder, "managed-settings.json") for folder in _POLICIES),
        ]
        return [(str(path), self.read(path)) for path in paths]
