"""Reads Copilot's command line. What it shows is only a hint, since a script can add arguments."""

import os
import re
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from agent_spend.plugin import Launch, Plan, decoder_plan, home_folder, lazy

_SESSION_ID = re.compile(r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}")
_REMOTE_WRAPPERS = ("docker", "podman", "kubectl", "ssh")


class Command(NamedTuple):
    """Holds what the arguments say about the session that a run will use."""

    home: Path
    cwd: Path
    prompt: str | None
    resumes: bool
    session_id: str | None
    interactive: bool


def plan(launch: Launch) -> Plan:
    named = launch.unwrapped("copilot")
    own = (named or launch).flags("s", "pirnC")
    has_prompt = own.has("-p", "--prompt")
    # At a terminal, only a prompt keeps the UI from opening. Asking for JSON does not.
    opens_ui = bool(named) and not has_prompt and launch.at_terminal and os.isatty(0)
    prints_events = own.value("--output-format") == "json" and not opens_ui
    is_remote = own.has("--connect") or Path(launch.args[0]).stem in _REMOTE_WRAPPERS
    cwd = Path(launch.cwd, own.value("-C") or "")
    home = cwd / (own.value("--config-dir") or home_of(launch.env))
    # What follows `-p` is the prompt, even if it looks like a flag.
    prompts = [own.args[at + 1] for at, it in enumerate(own.args[:-1]) if it in ("-p", "--prompt")]
    flags = own._replace(args=[it for it in own.args if it not in prompts])
    command = Command(
        home,
        cwd,
        prompt=prompts[-1] if prompts else own.value("-p", "--prompt"),
        resumes=flags.has("-r", "--resume", "--continue", "--session-id", "--connect"),
        session_id=_session_id(flags, None if is_remote else home / "session-state"),
        interactive=not (prints_events or has_prompt),
    )
    decoder = lazy(f"{__package__}.cli", "JsonDecoder" if prints_events else "PlainDecoder")
    why = "its process is not on this machine; use -p PROMPT --output-format json"
    return decoder_plan(
        "copilot",
        launch,
        lambda host: decoder(host, launch, command),
        session_id=command.session_id,
        reads_output=prints_events,
        interactive=command.interactive,
        cannot_stop=why if is_remote and not prints_events else None,
    )


def home_of(env: Mapping[str, str]) -> Path:
    return Path(env.get("COPILOT_HOME") or home_folder(env) / ".copilot")


def _session_id(flags: Launch, sessions: Path | None) -> str | None:
    """Find the session as Copilot does: by its id, its name, or the start of its id.

    `--continue` takes the session that was used last, in whatever folder.
    """
    wanted = flags.value("--session-id") or flags.value("-r", "--resume") or ""
    if _SESSION_ID.fullmatch(wanted):
        return wanted
    found = []
    if sessions is not None and (wanted or flags.has("--continue")):
        for journal in sessions.glob("*/events.jsonl"):
            with suppress(OSError):
                folder = journal.parent
                if folder.name.startswith(wanted) or _name_of(folder) == wanted.lower():
                    found.append((journal.stat().st_mtime_ns, folder.name))
    return max(found)[1] if found else None


def _name_of(folder: Path) -> str | None:
    settings = (folder / "workspace.yaml").read_text("utf-8", "replace")
    name = re.search(r"""^name: (['"]?)(.*)\1$""", settings, re.MULTILINE)
    return name[2].lower() if name else None
