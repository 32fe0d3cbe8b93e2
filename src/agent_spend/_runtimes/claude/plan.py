"""How to meter a `claude` command."""

import re
from collections.abc import Iterator, Sequence
from itertools import takewhile
from pathlib import PurePath

from agent_spend._base.wire import Json
from agent_spend._contract.decoder import Command, Host, LineDecoder
from agent_spend._contract.runtime import Launch
from agent_spend._contract.wrapped import own_command
from agent_spend._runtimes.claude.start import Start

_SHORT_FLAGS = re.compile(r"-([cp]*)(?:([dnrw])(.*))?", re.DOTALL)  # the last may have a value
_NO_UI = "add -p, or meter what is typed with `agent-spend watch`"


def plan(launch: Launch) -> Command:
    own = own_command(launch.args, "claude")
    # Of a wrapper that does not name the CLI, only the long flags can be taken for the CLI's.
    unnamed = [arg for arg in launch.args if arg.startswith("--") or not arg.startswith("-")]
    flags = launch._replace(args=list(_one_by_one(own)) if own else unnamed)
    prints_json = flags.value("--output-format") in ("json", "stream-json")
    start = Start(
        launch.env,
        launch.cwd,
        launch.started_ns,
        resumed=flags.has("--resume", "-r", "--continue", "-c", "--from-pr"),
        resume_id=flags.value("--resume", "-r"),
        fork=flags.has("--fork-session"),
        new_id=flags.value("--session-id"),
        agent_name=flags.value("--agent"),
        args=[*launch.args, *(own or ())],
        plain=flags.has("-p", "--print") and not prints_json,
    )

    def decoder(host: Host) -> LineDecoder:
        from agent_spend._runtimes.claude.decoder import ClaudeDecoder

        return ClaudeDecoder(host, start)

    prompts = is_prompt if flags.value("--input-format") == "stream-json" else None
    # A wrapper may add the flags itself.
    opens_ui = PurePath(launch.args[0]).stem == "claude" and not (prints_json or start.plain)
    hint = _NO_UI if opens_ui else None
    return Command(decoder, start.session_id, hint, start.agent_name, prompts, not start.plain)


def is_prompt(message: Json) -> bool:
    return message.get("type") == "user"


def _one_by_one(args: Sequence[str]) -> Iterator[str]:
    """`-prID` is `-p -r=ID`."""
    for arg in takewhile(lambda arg: arg != "--", args):
        if (short := _SHORT_FLAGS.fullmatch(arg)) is None:
            yield arg
            continue
        yield from (f"-{letter}" for letter in short[1])
        if short[2]:
            yield f"-{short[2]}={short[3]}" if short[3] else f"-{short[2]}"
