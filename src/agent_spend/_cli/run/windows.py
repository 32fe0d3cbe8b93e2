"""Finds a command on Windows, and passes its arguments to a `.cmd` launcher as plain text.

Windows runs a batch file with cmd.exe, which would act on `&`, `%` and quotes in a prompt.
"""

import errno
import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path

_MAX_BATCH_LINE = 8000  # cmd.exe takes 8,191 characters, with the batch file's own
# The last line of a launcher that npm wrote, for a script of Node's or for a program.
_NPM_CALL = re.compile(r'(?:& "%_prog%"|^) *"%dp0%\\([^"%]+\.(?:[cm]?js|exe))" +%\*\s*\Z', re.M)


def command_line(args: Sequence[str], env: Mapping[str, str]) -> Sequence[str]:
    """Return the command for `subprocess`, or raise `OSError`."""
    program = _find(args[0], env)
    if program.suffix.lower() not in (".cmd", ".bat"):
        return [str(program), *args[1:]]
    # Without cmd.exe a prompt can have many lines, and Ctrl-C asks no question.
    script = program.read_text("utf-8", "replace")
    if script.count("%*") == 1 and (call := _NPM_CALL.search(script)):
        target = program.parent / call[1]
        if target.suffix == ".exe":
            return [str(target), *args[1:]]
        if 'SET "_prog=node"' in script:
            node = program.with_name("node.exe")
            return [str(node if node.exists() else _find("node", env)), str(target), *args[1:]]
    line = " ".join([f'"{program}"', *map(_quoted, args[1:])])
    # No quoting keeps cmd.exe from cutting at a line break, or from expanding %NAME%.
    if len(line) > _MAX_BATCH_LINE or re.search(r"[\r\n%]", line):
        problem = f"a batch file takes no line break, no % sign, and {_MAX_BATCH_LINE:,} characters"
        raise OSError(errno.EINVAL, f"{problem} at most; give the prompt on stdin")
    shell = Path(os.environ["SYSTEMROOT"], "System32/cmd.exe")
    return f'"{shell}" /d /v:off /s /c "{line}"'


def _find(name: str, env: Mapping[str, str]) -> Path:
    """Find a program. Unlike `shutil.which`, never take a bare name from the current folder."""
    folders = [""] if re.search(r"[/\\:]", name) else filter(None, os.get_exec_path(env))
    for folder in folders:
        for suffix in ("", ".com", ".exe", ".bat", ".cmd"):
            path = Path(folder.strip('"'), name + suffix)
            if path.suffix.lower() in (".com", ".exe", ".bat", ".cmd") and os.path.isfile(path):  # noqa: PTH113 - it never raises
                return path.absolute()
    raise FileNotFoundError(name)


def _quoted(arg: str) -> str:
    """Quote an argument for cmd.exe, in which a quote is escaped by doubling it."""
    if re.fullmatch(r"[\w./:\\-]+", arg):
        return arg
    return '"' + re.sub(r'(\\*)("|\Z)', r"\1\1\2\2", arg) + '"'
