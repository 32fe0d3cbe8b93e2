"""The settings that point each agent CLI at a loopback provider and keep it off the network."""

from __future__ import annotations

import json
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from harness import toolchain
from harness.providers.anthropic import FakeAnthropic
from harness.providers.base import Provider
from harness.providers.models import FakeModels
from harness.providers.openai import FakeOpenAI

DUMMY_KEY = "dummy"

CODEX_CONFIG = """\
model = "gpt-5.5"
model_provider = "fake"
check_for_update_on_startup = false
cli_auth_credentials_store = "file"
web_search = "disabled"
analytics.enabled = false
feedback.enabled = false
otel.metrics_exporter = "none"

[features]
api_key_model_discovery = false
apps = false
plugins = false
remote_plugin = false
shell_snapshot = false

[model_providers.fake]
name = "fake"
base_url = "{url}"
env_key = "FAKE_API_KEY"
wire_api = "responses"
request_max_retries = 0
stream_max_retries = 1
"""


def _claude(home: Path, url: str, cli: Path) -> dict[str, str]:
    return {
        "ANTHROPIC_API_KEY": DUMMY_KEY,
        "ANTHROPIC_BASE_URL": url,
        "ANTHROPIC_MODEL": "claude-haiku-4-5",  # the default model is not on the price list
        # With CLAUDE_CODE_USE_BEDROCK or _VERTEX it finds the same provider, and seeks no identity.
        "ANTHROPIC_BEDROCK_BASE_URL": url,
        "ANTHROPIC_VERTEX_BASE_URL": url,
        "ANTHROPIC_VERTEX_PROJECT_ID": "dummy",
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_REGION": "us-east-1",
        "CLAUDE_CODE_SKIP_BEDROCK_AUTH": "1",
        "CLAUDE_CODE_SKIP_VERTEX_AUTH": "1",
        "METADATA_SERVER_DETECTION": "none",
        "CLAUDE_CONFIG_DIR": str(home / ".claude"),
        "CLAUDE_CODE_TMPDIR": str(home.parent / "tmp"),
        "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": "1",
        "CLAUDE_CODE_MAX_RETRIES": "1",
        "DISABLE_AUTOUPDATER": "1",
        "DISABLE_TELEMETRY": "1",
    }


def _codex(home: Path, url: str, cli: Path) -> dict[str, str]:
    # The UI starts a background server, which updates itself whatever `config.toml` says.
    (server := home / ".codex/app-server-daemon").mkdir(parents=True, mode=0o700)
    (server / "settings.json").write_text(json.dumps({"updater": {"autoUpdateEnabled": False}}))
    (home / ".codex/config.toml").write_text(CODEX_CONFIG.format(url=url))
    return {"FAKE_API_KEY": DUMMY_KEY}


def _copilot(home: Path, url: str, cli: Path) -> dict[str, str]:
    return {
        "COPILOT_AUTO_UPDATE": "false",
        "COPILOT_CLI_PATH": str(cli),  # where the SDK looks for its runtime
        "COPILOT_MODEL": "gpt-5.4",
        "COPILOT_OFFLINE": "true",
        "COPILOT_PROVIDER_API_KEY": DUMMY_KEY,
        "COPILOT_PROVIDER_BASE_URL": url,
        "COPILOT_PROVIDER_WIRE_API": "responses",
        "COPILOT_SKIP_CLI_DOWNLOAD": "1",
    }


def _gemini(home: Path, url: str, cli: Path) -> dict[str, str]:
    settings = {
        "general": {"enableAutoUpdate": False, "enableAutoUpdateNotification": False},
        "privacy": {"usageStatisticsEnabled": False},
        "security": {"auth": {"selectedType": "gemini-api-key"}},
        "telemetry": {"enabled": False},
        "tools": {"useRipgrep": False},  # it would download the program
    }
    (home / ".gemini").mkdir()
    (home / ".gemini/settings.json").write_text(json.dumps(settings))
    (home.parent / "bin/node").symlink_to(toolchain.node())
    return {
        "GEMINI_API_KEY": DUMMY_KEY,
        "GEMINI_CLI_TRUST_WORKSPACE": "true",
        "GOOGLE_GEMINI_BASE_URL": url,
        "METADATA_SERVER_DETECTION": "none",
    }


def _opencode(home: Path, url: str, cli: Path) -> dict[str, str]:
    provider = {
        "options": {"baseURL": url, "apiKey": DUMMY_KEY},
        "models": {"house-model": {}},  # a model that has no price
    }
    config = {
        "model": "openai/gpt-5.5",
        "enabled_providers": ["openai"],
        "provider": {"openai": provider},
        "autoupdate": False,
        "share": "disabled",
        "snapshot": False,
    }
    return {
        "OPENCODE_CONFIG_CONTENT": json.dumps(config),
        "OPENCODE_DISABLE_AUTOUPDATE": "1",
        "OPENCODE_DISABLE_DEFAULT_PLUGINS": "1",
        "OPENCODE_DISABLE_LSP_DOWNLOAD": "1",
        "OPENCODE_DISABLE_MODELS_FETCH": "1",
        "OPENCODE_PURE": "1",
        "npm_config_offline": "true",
    }


@dataclass(frozen=True)
class Runtime:
    """``configure(home, provider_url, cli)`` writes any config file and returns the variables."""

    cli: Callable[..., Path]
    provider: Callable[[], Provider]
    configure: Callable[[Path, str, Path], dict[str, str]]


RUNTIMES = {
    "claude": Runtime(toolchain.claude, FakeAnthropic, _claude),
    "codex": Runtime(toolchain.codex, FakeOpenAI, _codex),
    "copilot": Runtime(toolchain.copilot, FakeOpenAI, _copilot),
    "gemini": Runtime(toolchain.gemini, FakeModels, _gemini),
    "opencode": Runtime(toolchain.opencode, FakeOpenAI, _opencode),
}
