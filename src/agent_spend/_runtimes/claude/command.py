"""Reads a `claude` command line. This runs before the process starts, so it imports little."""

from typing import Any

from agent_spend._runtimes.claude.start import StartOptions, expected_session
from agent_spend.plugin import Host, Launch, LineDecoder, Plan, decoder_plan


def plan(launch: Launch) -> Plan:
    own = launch.unwrapped("claude")
    # If a wrapper does not name the CLI, only its long flags can be taken for the CLI's.
    long = [arg for arg in launch.args if arg.startswith("--") or not arg.startswith("-")]
    flags = own.flags("cp", "dnrw") if own else launch._replace(args=long)
    output, prints = flags.value("--output-format"), flags.has("-p", "--print")
    prints_json = output in ("json", "stream-json")
    start = StartOptions(
        launch.env,
        launch.cwd,
        launch.started_ns,
        resumed=flags.has("--resume", "-r", "--continue", "-c", "--from-pr"),
        resume_id=flags.value("--resume", "-r"),
        continues=flags.has("--continue", "-c"),
        fork=flags.has("--fork-session"),
        new_id=flags.value("--session-id"),
        agent_name=flags.value("--agent"),
        args=[*launch.args, *(own.args if own else ())],
        plain=prints and not prints_json,
    )
    reads_prompts = flags.value("--input-format") == "stream-json"
    # Without -p the CLI opens its UI, even if it is asked for JSON. An unknown wrapper may add -p.
    interactive = not (prints or reads_prompts or (prints_json and not own))
    opens_ui = interactive and launch.at_terminal

    def decoder(host: Host) -> LineDecoder:
        from agent_spend._runtimes.claude.files import UiDecoder
        from agent_spend._runtimes.claude.stream import StreamDecoder

        return UiDecoder(host, launch, start) if opens_ui else StreamDecoder(host, start)

    cannot_stop = None
    if flags.has("--bg", "--background"):
        cannot_stop = "another process runs a background session; leave out --background"
    elif flags.has("--no-session-persistence") and output != "stream-json":
        cannot_stop = "it writes no transcript; add --output-format stream-json --verbose"
    return decoder_plan(
        "claude",
        launch,
        decoder,
        agent_name=start.agent_name,
        is_prompt=is_prompt if reads_prompts else None,
        session_id=expected_session(start, opens_ui=opens_ui),
        reads_output=not (start.plain or opens_ui),
        interactive=interactive,
        cannot_stop=cannot_stop,
    )


def is_prompt(message: dict[str, Any]) -> bool:
    return message.get("type") == "user"
