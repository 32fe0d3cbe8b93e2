"""Reads OpenCode's command line, and plans how to meter the command."""

import os

from agent_spend._runtimes.opencode import NAME
from agent_spend.plugin import Launch, Plan, decoder_plan, lazy

_WITH_VALUE = (
    "--agent --attach --command --dir --file -f --format --hostname --log-level --model -m"
    " --password -p --port --prompt --server --session -s --title --username -u --variant"
)
_NOT_A_LOCAL_UI = ("acp", "agent", "api", "attach", "debug", "github", "serve", "web")
_latest_session = lazy(f"{__package__}.database", "latest_session")
_is_release_2 = lazy(f"{__package__}.database", "is_release_2")


class CommandLine:
    """Holds what the arguments say. That is only a hint: a script can add unseen arguments."""

    def __init__(self, whole: Launch) -> None:
        own = whole.unwrapped(NAME)
        self.launch = launch = own or whole
        first, *self.message = [*launch.operands(*_WITH_VALUE.split())] or [""]
        self.runs = runs = first == "run" if own else "run" in launch.args
        self.prints_json = runs and launch.value("--format") == "json"
        self.is_plain = runs and bool(own) and not self.prints_json
        """It sends one prompt, and only the database shows what that cost."""
        self.is_plain &= not launch.has("--interactive", "-i")
        self.is_ui = own == whole and not (self.prints_json or self.is_plain)
        self.is_ui &= first not in _NOT_A_LOCAL_UI and not launch.has("--attach", "--server")
        project = first if self.is_ui and first not in ("run", "mini", "pr") else None
        self.folder = os.path.realpath(
            os.path.join(launch.cwd, launch.value("--dir") or project or "")  # noqa: PTH118
        )
        self.session_id = None if launch.has("--fork") else launch.value("--session", "-s")
        provider, _, model = (launch.value("--model", "-m") or "").partition("/")
        self.provider, self.model = provider if model else None, model.partition("#")[0] or None

    def resumed_session(self) -> str | None:
        """Return the session that the command names, or the one that `--continue` will pick."""
        if self.session_id or self.launch.has("--fork") or not self.launch.has("--continue", "-c"):
            return self.session_id
        found: str | None = _latest_session(self.launch.env, self.folder)
        return found


def plan(launch: Launch) -> Plan:
    line = CommandLine(launch)
    session_id, hint, cannot_stop = line.resumed_session(), None, None
    if not (line.prints_json or line.is_plain or line.is_ui):
        hint = "add `--format json`" if line.runs else "use `opencode run --format json`"
    elif line.is_ui and not launch.has("--standalone") and _is_release_2(launch.env):
        cannot_stop = "a service does the work of OpenCode 2's UI; add `--standalone`"
    elif line.is_plain and not (line.message or session_id):
        cannot_stop = "with the message on stdin, the session is unknown; add `--format json`"
    decoder = lazy(f"{__package__}.stream", "UiDecoder" if line.is_ui else "RunDecoder")
    return decoder_plan(
        NAME,
        launch,
        lambda host: decoder(host, line, session_id),
        agent_name=line.launch.value("--agent"),
        session_id=session_id,
        hint=hint,
        reads_output=not (line.is_plain or line.is_ui),
        interactive=not (line.prints_json or line.is_plain),
        cannot_stop=cannot_stop,
    )
