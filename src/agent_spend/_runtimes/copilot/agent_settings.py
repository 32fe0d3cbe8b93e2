"""Knows Copilot CLI's own settings: its hooks and its telemetry."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from agent_spend.plugin import AgentSettings, HookCommands, Moment


class Settings(AgentSettings):
    @property
    def folder(self) -> Path:
        return self.path("COPILOT_HOME", ".copilot")

    def hook_files(self, commands: HookCommands) -> dict[str, str]:
        # Only permissionRequest can end a turn. It also runs when all tools are allowed.
        events = {
            "userPromptSubmitted": commands.prompt,
            "permissionRequest": commands.step,
            "agentStop": commands.end,
            "sessionEnd": commands.end,
        }
        hooks = {
            event: [{"type": "command", "bash": command.sh, "powershell": command.powershell}]
            for event, command in events.items()
        }
        return {"hooks/agent-spend.json": json.dumps({"version": 1, "hooks": hooks}, indent=2)}

    def session_id(self, event: dict[str, Any]) -> object:
        return event.get("sessionId")

    def refusal(self, moment: Moment, reason: str) -> dict[str, Any]:
        if moment == "prompt":
            return {"decision": "block", "continue": False, "reason": reason}
        return {"behavior": "deny", "interrupt": True, "message": reason}

    def why_hooks_are_off(self) -> str | None:
        path = self.folder / "settings.json"
        is_off = self.read(path).get("disableAllHooks")
        return f"take disableAllHooks out of {path}" if is_off else None

    def own_telemetry(self) -> Iterator[tuple[str, str]]:
        to_file = "file" if self.env.get("COPILOT_OTEL_FILE_EXPORTER_PATH") else None
        if (self.env.get("COPILOT_OTEL_EXPORTER_TYPE") or to_file) == "file":
            return
        effect = "turns on its own telemetry, so each send has a second invoke_agent span"
        keep = "To keep both, count only the spans that have agent_spend.runtime."
        if self.is_on(self.env.get("COPILOT_OTEL_ENABLED")):
            remedy = f"To turn it off, unset COPILOT_OTEL_ENABLED. {keep}"
            yield f"COPILOT_OTEL_ENABLED {effect}", remedy
        if self.env.get("OTEL_EXPORTER_OTLP_ENDPOINT"):
            yield (
                f"OTEL_EXPORTER_OTLP_ENDPOINT {effect}",
                "To turn it off, set OTEL_EXPORTER_OTLP_TRACES_ENDPOINT and"
                f" OTEL_EXPORTER_OTLP_METRICS_ENDPOINT in its place. {keep}",
            )
