"""Reads Codex's command line and settings, and plans a run. It imports nothing heavy."""

import re
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Literal, NamedTuple

from agent_spend.plugin import Launch, Plan, decoder_plan, home_folder, lazy

NAME = "codex"

_EXEC = ("exec", "e")
_JSON = ("--json", "--experimental-json")
_WITH_VALUE = (
    "-a --ask-for-approval -c --config -C --cd -i --image -m --model -o --output-last-message"
    " -p --profile -s --sandbox --add-dir --color --disable --enable --local-provider"
    " --output-schema --remote"
)
_UNMETERED = "agents app app-server cloud debug exec-server mcp-server queue remote-control sandbox"
_THREAD_ID = re.compile(r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}")
_NO_DAEMON = ("-c", "check_for_update_on_startup=false")
"""The UI gives its turns to a shared server, which goes on spending when the UI is stopped. With
any `-c` it does the work itself. `--no-daemon` would do the same, but older releases reject it."""


def codex_home(env: Mapping[str, str], cwd: str = "") -> Path:
    return Path(cwd, env.get("CODEX_HOME") or home_folder(env) / ".codex")


class CommandLine:
    """Holds what a command line shows. A script can still add arguments that nobody sees."""

    def __init__(self, launch: Launch) -> None:
        own = launch.unwrapped(NAME)
        self.is_direct = own is not None and list(own.args) == list(launch.args)
        """No wrapper is in between, so Codex has our files and our environment."""
        self.home = codex_home(launch.env, launch.cwd).absolute()
        self.launch = (own or _behind_image(launch)).flags(with_value="cmpC")
        self.words = list(self.launch.operands(*_WITH_VALUE.split()))
        self.folder = Path(launch.cwd, self.launch.value("-C", "--cd") or "")
        self.mode: Literal["json", "plain", "ui", "other", "unknown"]
        if self.has(*_EXEC, "review"):
            self.mode = "json" if self.launch.has(*_JSON) else "plain"
        elif own is None:
            self.mode = "unknown"
        else:
            self.mode = "other" if {*self.words[:1]} & {*_UNMETERED.split()} else "ui"

    def has(self, *subcommands: str) -> bool:
        return any(word in self.words for word in subcommands)

    @property
    def is_fresh(self) -> bool:
        """Whether it shows a new thread that inherits nothing."""
        return self.has(*_EXEC) and not self.has("resume", "fork")

    @property
    def avoids_daemon(self) -> bool:
        return self.launch.has("--no-daemon", "-c", "--config")

    def word_after(self, verb: str) -> str | None:
        following = self.words[self.words.index(verb) + 1 :] if verb in self.words else ()
        return next(iter(following), None)

    def thread_after(self, verb: str) -> str | None:
        """Return the thread id that is given to `resume` or `fork`."""
        word = self.word_after(verb)
        return word if word and _THREAD_ID.fullmatch(word) else None


class ModelSettings(NamedTuple):
    """Holds the model, the service tier and the provider that a run is set to use."""

    model: str | None = None
    tier: str | None = None
    provider: str | None = None


def read_settings(home: Path | None, line: CommandLine | None = None) -> ModelSettings:
    """Return what `config.toml` and the flags say. Without a `home`, no file is read."""
    import tomllib

    config: dict[str, object] = {}
    flags = line.launch if line else Launch([NAME], {}, "", 0)
    if home and not flags.has("--ignore-user-config"):
        profile = flags.value("-p", "--profile")
        for name in ["config.toml", f"{profile}.config.toml"][: 2 if profile else 1]:
            with suppress(OSError, ValueError, RecursionError):  # Codex itself will complain
                config |= tomllib.loads((home / name).read_text(encoding="utf-8-sig"))
    pairs = (it.partition("=") for it in flags.values("-c", "--config") if it)
    config |= {name.strip(): value.strip(" \"'") for name, _, value in pairs}
    known = {name: value for name, value in config.items() if isinstance(value, str) and value}
    model, tier = flags.value("-m", "--model"), known.get("service_tier")
    if flags.has("--oss"):  # a server on this machine, which has its own default model
        local = flags.value("--local-provider") or known.get("oss_provider", "oss")
        return ModelSettings(model, None, local)
    tier = "priority" if tier == "fast" else tier
    return ModelSettings(model or known.get("model"), tier, known.get("model_provider"))


def plan(launch: Launch) -> Plan:
    line = CommandLine(launch)
    session_id = line.thread_after("resume")
    if session_id is None and line.has("resume"):
        session_id = lazy(f"{__package__}.files", "resumed_thread")(line)
    is_ui = line.mode == "ui" and line.is_direct
    return decoder_plan(
        NAME,
        launch,
        lambda host: lazy(f"{__package__}.cli", "ExecDecoder")(host, line),
        session_id=session_id,
        hint="use `codex exec --json`" if line.mode == "other" and line.is_direct else None,
        reads_output=line.mode != "plain" and not is_ui,
        interactive=line.mode not in ("json", "plain"),
        cannot_stop=_why_no_stop(line),
        stop_args=_NO_DAEMON if is_ui and not line.launch.has("--no-daemon") else (),
    )


def _why_no_stop(line: CommandLine) -> str | None:
    if line.launch.has("--ephemeral"):
        return "with --ephemeral Codex writes no session file, so the cost shows late; leave it out"
    if line.launch.has("--remote"):
        return "with --remote the work is done by another server; leave it out"
    if line.mode == "other":
        return f"`codex {line.words[0]}` is not metered; use `codex exec --json`"
    if line.mode == "ui" and not (line.is_direct or line.avoids_daemon):
        return "Codex's UI gives its work to a shared server; add --no-daemon"
    return None


def _behind_image(launch: Launch) -> Launch:
    """Return Codex's arguments behind an image or a script. `docker exec` is not Codex's."""
    own = launch.args[max((at for at, arg in enumerate(launch.args) if arg in _EXEC), default=0) :]
    return launch._replace(args=[NAME, "exec", *own[1:]] if {*own} & {*_JSON} else [NAME])
