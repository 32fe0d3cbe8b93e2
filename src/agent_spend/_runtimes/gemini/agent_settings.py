"""Knows the settings of Gemini CLI. Our hooks are an extension, which has files of its own."""

import json
from pathlib import Path
from typing import Any

from agent_spend.plugin import AgentSettings, HookCommands, Moment


class Settings(AgentSettings):
    step_follows_prompt = True

    @property
    def folder(self) -> Path:
        return self.path("GEMINI_CLI_HOME", "") / ".gemini"

    def hook_files(self, commands: HookCommands) -> dict[str, str]:
        events = {
            "BeforeAgent": commands.prompt,
            "BeforeModel": commands.step,
            "AfterAgent": commands.end,
        }
        hooks = {
            event: [{"hooks": [{"name": "agent-spend", "type": "command", "command": it.native}]}]
            for event, it in events.items()
        }
        files = {
            "gemini-extension.json": {"name": "agent-spend", "version": "1.0.0"},
            "hooks/hooks.json": {"hooks": hooks},
        }
        return {f"extensions/agent-spend/{k}": json.dumps(v, indent=2) for k, v in files.items()}

    def refusal(self, moment: Moment, reason: str) -> dict[str, Any]:
        return {"decision": "deny", "continue": False, "reason": reason, "stopReason": reason}

    def why_hooks_are_off(self) -> str | None:
        path = self.folder / "settings.json"
        config = self.read(path).get("hooksConfig")
        if isinstance(config, dict) and (
            config.get("enabled") is False or "agent-spend" in str(config.get("disabled"))
        ):
            return f"turn them on under hooksConfig in {path}"
        return None
