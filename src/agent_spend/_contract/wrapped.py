"""Finds an agent's own command inside a wrapper's, whose flags must not be taken for the agent's.

`docker run -p 80:80 -c 2 image claude` neither prints nor continues, and nor does `sh -c`.
What is found is only a hint: a script can add arguments that nobody sees.
"""

import re
from collections.abc import Sequence
from itertools import takewhile

_SHELL_OPERATOR = re.compile(r"[|&;()<>]+")


def own_command(args: Sequence[str], name: str) -> list[str] | None:
    """Return the arguments from the agent's program on, or None if none names it."""
    if _is_agent(args[0], name):
        return list(args)
    # An earlier mention is the name of a user, a container or an image; a final one can be a value.
    named = [at for at, arg in enumerate(args) if _is_agent(arg, name)]
    for at, arg in enumerate(args[: named[-1]] if named else args):
        if in_script := _in_script(arg, args[at + 2 :], name):
            return in_script
    return (
        list(args[([at for at in named if at < len(args) - 1] or named)[-1] :]) if named else None
    )


def _is_agent(word: str, name: str) -> bool:
    """Return whether a word names the agent's program, npm package or image."""
    return bool(
        re.fullmatch(rf"(?i)(\S*[/\\])?{name}(-code|-ai)?([@:]\S*|\.exe|\.cmd|\.js)?", word)
    )


def _in_script(script: str, parameters: Sequence[str], name: str) -> list[str] | None:
    """Find the agent's command in a script, which `sh -c` and `ssh` take as one argument."""
    if name not in script or not re.search(r"\s", script):
        return None
    import shlex

    lexer = shlex.shlex(script, posix=True, punctuation_chars=True)
    lexer.whitespace_split = True
    try:
        words = list(lexer)
    except ValueError:  # an open quote: it is a prompt, and no script
        return None
    calls = [
        list(takewhile(lambda word: not _SHELL_OPERATOR.fullmatch(word), words[at:]))
        for at, word in enumerate(words)
        if _is_agent(word, name)
    ]
    # A script may ask for the version first, and a prompt may mention the agent.
    call = max(calls, key=len, default=[])
    call = [arg for word in call for arg in (parameters if word == "$@" else [word])]
    return call if any(arg.startswith("-") for arg in call) else None
