"""What OpenCode's command line says. It is only a hint: a script can add arguments unseen."""

from collections.abc import Iterator

from agent_spend._contract.runtime import Launch
from agent_spend._contract.wrapped import own_command

_WITH_VALUE = (
    "--agent --attach --command --dir --file -f --format --log-level --model -m --password -p"
    " --port --prompt --server --session -s --title --username -u --variant"
)


class CommandLine:
    def __init__(self, launch: Launch) -> None:
        own = own_command(launch.args, "opencode")
        self.launch = launch = launch._replace(args=own or launch.args)
        """Without a wrapper's arguments, as far as they can be told apart."""
        subcommand, *self.message = [*_positional(launch)] or [""]
        runs = subcommand == "run" if own else "run" in launch.args
        self.prints_json = runs and launch.value("--format") == "json"
        self.is_plain = (
            runs and bool(own) and not self.prints_json and not launch.has("--interactive", "-i")
        )
        """It is one prompt, of which only the database tells."""
        self.hint = None
        if not (self.prints_json or self.is_plain):
            self.hint = "add `--format json`" if runs else "use `opencode run --format json`"
        self.session_id = None if launch.has("--fork") else launch.value("--session", "-s")
        provider, _, model = (launch.value("--model", "-m") or "").partition("/")
        self.provider, self.model = provider if model else None, model.partition("#")[0] or None


def _positional(launch: Launch) -> Iterator[str]:
    words, with_value = iter(launch.args[1:]), _WITH_VALUE.split()
    for word in words:
        if word == "--":
            yield from words
        elif word in with_value:
            next(words, None)
        elif not word.startswith("-"):
            yield word
