"""Cuts raw recordings down to what accounting can need: ``python -m harness.cut_recordings SRC``.

SRC holds ``<runtime>/<case>/`` folders. Every file and every line is kept, because tests count on
line positions. Bulky keys that say nothing of cost, order or attribution are dropped, and prose is
shortened. The SDKs must still parse each message, so no key that they require is listed here.
"""

from __future__ import annotations

import argparse
import json
from pathlib import Path
from typing import Any

from harness.recordings import RECORDINGS

DROPPED = {
    "claude": """
        additional_directories agents analytics_disabled capabilities context_management
        fast_mode_disabled_reason first_content_frame_ms mcp_servers memory_paths
        messaging_socket_path output_style per_turn_effort_active permission_denials plugins
        product_feedback_disabled sandbox_enabled skills slash_commands terminal_slash_commands
        time_to_request_ms tool_result_meta tools ttft_stream_ms ultrathink_available
        ultrathink_typed_raises view_mode
    """,
    "codex": """
        environments last_agent_message rate_limits
    """,
    "copilot": """
        capabilities containsBuiltInFileEditRequest detailedContent
        interTokenLatencyMs outputTtftMs promptRequest responseChunk.choices shellToolInfo
        supportedNativeDocumentMimeTypes supported_endpoints timeToFirstTokenMs toolRequests
        toolTelemetry transformedContent ttftMs
    """,
    "opencode": """
        metadata.openai responseBody responseHeaders
    """,
}
PROSE = {"content", "description", "output", "prompt", "result", "summary", "text"}
PROSE_LIMIT = 60  # room for a prompt's script or a slash command
# An ACP session offers every model there is. The one in use is the option's currentValue.
CHOICE_LIST = "configOptions.options"


def cut(value: Any, dropped: set[str], key: str = "", path: str = "") -> Any:
    """``dropped`` names a key alone, or as ``parent.key``."""
    if isinstance(value, dict):
        return {
            name: cut(item, dropped, name, f"{key}.{name}")
            for name, item in value.items()
            if not {name, f"{key}.{name}"} & dropped
        }
    if isinstance(value, list):
        return [cut(item, dropped, key) for item in (value[:1] if path == CHOICE_LIST else value)]
    if isinstance(value, str) and key in PROSE and len(value) > PROSE_LIMIT:
        return value[:PROSE_LIMIT] + "[cut]"
    return value


def cut_file(file: Path, dropped: set[str]) -> str:
    content = file.read_bytes()
    parts = content.splitlines() if file.suffix == ".jsonl" else [content]
    values = [json.loads(part) for part in parts]
    if file.name != "case.json":
        values = [cut(value, dropped) for value in values]
    return "".join(json.dumps(value, separators=(",", ":")) + "\n" for value in values)


def main() -> None:
    parser = argparse.ArgumentParser(description="Cut raw recordings into tests/recordings.")
    parser.add_argument("source", type=Path)
    source = parser.parse_args().source
    for runtime, names in DROPPED.items():
        for file in source.glob(f"{runtime}/*/*"):
            target = RECORDINGS / file.relative_to(source)
            target.parent.mkdir(parents=True, exist_ok=True)
            target.write_text(cut_file(file, set(names.split())))


if __name__ == "__main__":
    main()
