"""Knows Codex's own settings: its hooks and its telemetry."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from agent_spend.plugin import AgentSettings, HookCommands, Moment


class Settings(AgentSettings):
    stops_turns = False

    @property
    def folder(self) -> Path:
        return self.path("CODEX_HOME", ".codex")

    def hook_files(self, commands: HookCommands) -> dict[str, dict[str, Any]]:
        # The step hook cannot stop it, but records a long turn for the other agents' budgets.
        events = {
            "UserPromptSubmit": commands.prompt,
            "PostToolUse": commands.step,
            "Stop": commands.end,
        }
        hooks = {
            event: [{"hooks": [{"type": "command", "command": command.native}]}]
            for event, command in events.items()
        }
        return {"hooks.json": {"hooks": hooks}}

    def refusal(self, moment: Moment, reason: str) -> dict[str, Any]:
        return {"decision": "block", "reason": reason}

    def why_hooks_are_off(self) -> str | None:
        if self._config("features").get("hooks") is False:
            return f"take features.hooks out of {self.folder / 'config.toml'}"
        # Codex notes its trust under a hook's file, event and position.
        path = self.folder / "hooks.json"
        groups = self.read(path).get("hooks", {}).get("UserPromptSubmit", ())
        for index, group in enumerate(groups):
            state = self._config("hooks", "state", f"{path}:user_prompt_submit:{index}:0")
            if (
                "agent_spend" in str(group)
                and state.get("trusted_hash")
                and state.get("enabled", 1)
            ):
                return None
        return "start Codex, and trust the hooks under /hooks"

    def own_telemetry(self) -> Iterator[tuple[str, str]]:
        # An OTLP exporter is a table with its endpoint; the others are names such as "none".
        path = self.folder / "config.toml"
        if self._config("otel", "trace_exporter"):
            yield (
                "its own tracing is on, so each send has its spans as well as ours",
                f'To turn it off, set otel.trace_exporter = "none" in {path}. To keep both, count'
                " only the spans that have agent_spend.runtime.",
            )
        if self._config("otel", "metrics_exporter"):
            yield (
                "its own metrics are on: codex.turn.cost_microusd counts the same dollars",
                f'To turn them off, set otel.metrics_exporter = "none" in {path}. To keep both,'
                " never add its cost to agent_spend.cost.",
            )

    def _config(self, *keys: str) -> dict[str, Any]:
        """Return a table of config.toml, or an empty one."""
        import tomllib

        table = self.read(self.folder / "config.toml", tomllib.loads)
        for key in keys:
            table = table[key] if isinstance(table.get(key), dict) else {}
        return table
