"""What a command line suggests of a `codex exec` run. A script can add what nobody sees."""

import re
from collections.abc import Sequence
from itertools import pairwise, takewhile
from typing import NamedTuple

from agent_spend._contract.runtime import Launch
from agent_spend._contract.wrapped import own_command

_EXEC = ("exec", "e")
_JSON = ("--json", "--experimental-json")
_FOLDER = ("-C", "--cd")
_TAKE_A_PATH = (*_FOLDER, "--add-dir", "-o", "--output-last-message", "--output-schema")
_ATTACHED = re.compile(r"(-[cmpC])=?(\S+)")
_THREAD_ID = re.compile(r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}")


class CommandLine(NamedTuple):
    own: Launch
    """The launch, with only Codex's own arguments, as far as a wrapper shows them."""
    direct: bool
    """No wrapper is in between, so Codex has our files and environment."""
    folder: str
    """Where Codex is told to work, from the launch's own folder."""

    @property
    def is_exec(self) -> bool:
        return any(arg in _EXEC for arg in self.own.args)

    @property
    def is_fresh(self) -> bool:
        """Whether it shows a new thread that inherits nothing."""
        return self.is_exec and not self.own.has("resume", "fork")

    @property
    def is_plain(self) -> bool:
        """It is headless, and prints no JSON."""
        return (self.is_exec or self.own.has("review")) and not self.own.has(*_JSON)

    @property
    def hint(self) -> str | None:
        """For a command that opens the UI or serves a protocol."""
        is_other = self.direct and self.own.args and not (self.is_plain or self.own.has(*_JSON))
        return "use `codex exec --json`" if is_other else None

    def thread_after(self, verb: str) -> str | None:
        """The thread id given to `resume` or `fork`."""
        args = self.own.args
        following = args[args.index(verb) :] if verb in args else ()
        return next((arg for arg in following if _THREAD_ID.fullmatch(arg)), None)

    def override(self, key: str) -> str | None:
        """The last value given as `-c key=value`."""
        found = None
        for before, arg in pairwise(["", *self.own.args]):
            if before in ("-c", "--config") or arg.startswith("--config="):
                name, _, value = arg.removeprefix("--config=").partition("=")
                if name.strip() == key:
                    found = value.strip(" \"'")
        return found


def parse(launch: Launch) -> CommandLine:
    own = own_command(launch.args, "codex")
    args = _spelled_out(_unnamed(launch.args) if own is None else own[1:])
    # A path could pass for a verb.
    words = [arg for before, arg in pairwise(["", *args]) if before not in _TAKE_A_PATH]
    folder = launch._replace(args=args).value(*_FOLDER) or "."
    return CommandLine(launch._replace(args=words), own == list(launch.args), folder)


def _spelled_out(args: Sequence[str]) -> list[str]:
    """`-mMODEL` as two words, and without a prompt that follows `--`."""
    words: list[str] = []
    for arg in takewhile("--".__ne__, args):
        attached = _ATTACHED.fullmatch(arg)
        words += attached.groups() if attached else [arg]
    return words


def _unnamed(args: Sequence[str]) -> Sequence[str]:
    """Behind an image or a script that stands for `codex`. `docker exec` is not Codex's."""
    own = args[max((at for at, arg in enumerate(args) if arg in _EXEC), default=0) :]
    return own if any(arg in _JSON for arg in own) else ()
