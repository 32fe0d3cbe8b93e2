"""A made-up runtime, whose files a test can write line by line.

As a script, this is `agent-spend` with this folder, and so its entry point, on the path.
"""

import runpy
import threading
from pathlib import Path

from agent_spend import plugin
from agent_spend.plugin import Ended, InTurn, Prompt, Usage
from agent_spend.plugin.tools import Tail, request_key


def usage(session, line):
    key = request_key("toy", session, line["request"])
    return Usage(request_id=key, at_ns=line["at"], model="toy-model", cost_usd=line["usd"])


class Parser(plugin.Parser):
    def __init__(self, session):
        self.session, self.tails = session, {}

    def read(self, paths):
        if self.session == "hangs":
            (Path.home() / "parser-hangs").touch()
            threading.Event().wait()
        for path in paths:
            for line in self.tails.setdefault(path, Tail(path, strict=True)).read():
                if "about" in line:
                    yield Prompt(line["turn"], line["at"], overlaps=True, **line["about"])
                elif "request" in line:
                    yield InTurn(line["turn"], usage(self.session, line))
                else:
                    yield InTurn(line["turn"], Ended("passed", None, line["at"]))


class Files(plugin.SessionFiles):
    def is_session_file(self, path):
        return path.endswith(".jsonl")

    def group_of(self, path):
        return path.stem

    def parser(self, group, since_ns):
        return Parser(group)

    def is_running(self, turn):
        return False if (Path.home() / f"{turn.session_id}.gone").exists() else None


def files(env):
    return [Files(Path.home() / "toy", Path.home() / "archive")]


RUNTIME = plugin.Runtime("toy", files=files)

if __name__ == "__main__":
    runpy.run_module("agent_spend", run_name="__main__")
