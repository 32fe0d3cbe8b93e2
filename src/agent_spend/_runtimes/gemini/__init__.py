"""Meters Gemini CLI, from its session files and the sums in its JSON output."""

import os

from agent_spend.plugin import Launch, Plan, Runtime, decoder_plan, lazy

_session_files = lazy(f"{__name__}.files", "session_files")
_resumed_session = lazy(f"{__name__}.files", "resumed_session")
_decoder = lazy(f"{__name__}.stream", "OutputDecoder")


def _plan(launch: Launch) -> Plan:
    own = (launch.unwrapped("gemini") or launch).flags("dysl", "mpiwero")
    has_prompt = own.has("-p", "--prompt")
    # At a terminal, only a prompt keeps the UI from opening. Asking for JSON does not.
    may_print = has_prompt or not (launch.at_terminal and os.isatty(0))
    prints_json = may_print and own.value("-o", "--output-format") in ("json", "stream-json")
    interactive = not (prints_json or has_prompt)
    session_id = own.value("--session-id")
    if own.has("-r", "--resume"):
        session_id = _resumed_session(launch, own.value("-r", "--resume") or "latest")
    return decoder_plan(
        "gemini",
        launch,
        lambda host: _decoder(host, launch, session_id, interactive),
        session_id=session_id,
        reads_output=prints_json,
        interactive=interactive,
    )


RUNTIME = Runtime(
    "gemini",
    commands=("gemini",),
    plan=_plan,
    files=_session_files,
    idle="mcp|extensions?|skills?|hooks?|gemma|models|-l|--list-(extensions|models)",
    settings=lazy(f"{__name__}.agent_settings", "Settings"),
)
