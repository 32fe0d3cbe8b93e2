"""A runtime that is metered from its session files alone. Tests write those with `Notes`."""

import json
import os
import time
from itertools import count
from pathlib import Path

from agent_spend import plugin
from agent_spend.plugin import Ended, Prompt, Usage


class Notes:
    """Writes the file of one session."""

    def __init__(self, folder, name="s"):
        self.path, self._ids = Path(folder, f"{name}.jsonl"), count()

    def begin(self, **prompt):
        self._write(prompt=prompt)

    def pay(self, usd):
        self._write(usd=usd)

    def end(self):
        self._write()

    def turn(self, *amounts, **prompt):
        self.begin(**prompt)
        for usd in amounts:
            self.pay(usd)
        self.end()

    def _write(self, **line):
        line |= {"id": f"{self.path.stem}-{next(self._ids)}", "at": time.time_ns()}
        self.path.parent.mkdir(exist_ok=True)
        with self.path.open("a") as file:
            file.write(json.dumps(line) + "\n")


class Parser(plugin.Parser):
    def __init__(self):
        self.tails = {}

    def read(self, paths):
        from agent_spend.plugin.tools import Tail

        for path in paths:
            for line in self.tails.setdefault(path, Tail(path, strict=True)).read():
                if "prompt" in line:
                    yield Prompt(line["id"], line["at"], **line["prompt"])
                elif "usd" in line:
                    yield Usage(request_id=line["id"], at_ns=line["at"], cost_usd=line["usd"])
                else:
                    yield Ended("passed", None, line["at"])


class Files(plugin.SessionFiles):
    def is_session_file(self, path):
        return path.endswith(".jsonl")

    def group_of(self, path):
        return path.stem

    def parser(self, group, since_ns):
        return Parser()


def files(env):
    return [Files(Path(env["NOTES"]))]


def plan(launch):
    is_ui = launch.has("--ui")

    def decoder(host):
        return plugin.FileDecoder(
            host, launch, files(launch.env), settings=["NOTES"], interactive=is_ui
        )

    made = plugin.decoder_plan(
        "notes",
        launch,
        decoder,
        reads_output=False,
        interactive=is_ui,
        cannot_stop="--no-files hides its cost" if launch.has("--no-files") else None,
    )

    def slow_reader():
        while "WAIT_FOR" in os.environ and not Path(os.environ["WAIT_FOR"]).exists():
            time.sleep(0.01)
        return made.reader()

    return made._replace(reader=slow_reader)


RUNTIME = plugin.Runtime("notes", commands=("notes",), plan=plan, files=files)
