"""`agent-spend` with one made-up runtime, whose files a test can write line by line."""

import sys
from pathlib import Path

from agent_spend._base.json_lines import Tail
from agent_spend._cli.main import main
from agent_spend._contract.files import Folder, Turn
from agent_spend._model.events import Charge, Ended, request_key
from agent_spend._sources import registry


def charge(session, line):
    key = request_key("toy", session, line["request"])
    return Charge(key, line["at"], "toy-model", cost=round(line["usd"] * 1e9))


class Reader:
    def __init__(self, session, since_ns):
        self.session, self.tails, self.turns = session, {}, {}

    def read(self, paths):
        grown = {}
        for path in paths:
            for line in self.tails.setdefault(path, Tail(path, whole=True)).read(b"{"):
                if (turn := self.turns.get(line["turn"])) is None:
                    turn = Turn(line["turn"], self.session, line["at"], **line["about"])
                elif "request" in line:
                    turn.events.append(charge(self.session, line))
                else:
                    turn.events.append(Ended("passed", None, line["at"]))
                self.turns[turn.id] = grown[turn.id] = turn
        yield from grown.values()

    def is_at_work(self, turn):
        return False if (Path.home() / f"{self.session}.gone").exists() else None


if __name__ == "__main__":
    roots = [Path.home() / "toy", Path.home() / "archive"]
    folder = Folder(roots, lambda path: path.endswith(".jsonl"), lambda path: path.stem, Reader)
    registry.folders = lambda env: [("toy", folder)]
    sys.exit(main())
