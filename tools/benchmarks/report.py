"""Times the whole `agent-spend report` command on a year of sends. Allow 15 minutes."""

import argparse
import os
import random
import resource
import statistics
import subprocess
import sys
import sysconfig
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, closing
from itertools import islice
from pathlib import Path

from agent_spend._ledger import open_store, retention
from agent_spend._ledger.entries import Closing, Row
from agent_spend._ledger.posting import Changes
from agent_spend._ledger.store import NUMBERS, writes_for
from agent_spend._model.tally import Part
from agent_spend._model.totals import UnsettledCost
from tests.ledger.servers import Redis
from tests.ledger.support import fill

CASES = (
    "--by month --by label:team",
    "--by month --by label:customer --csv",
    "--by day --by label:team",
    "--by month --by model",
    "--by agent --where label:team=team-1",
)
WHOLE_SENDS = 10_000
YEAR_NS = 365 * 86_400 * 10**9


def closings(sends: int, customers: int) -> Iterator[Closing]:
    """Yields a year of sends. A third have a subagent, and 2% are unmetered."""
    chance, start = random.Random(1), time.time_ns() - YEAR_NS
    for number in range(sends):
        cost, session = chance.randrange(10**6, 10**9), number // 5
        tokens = cost // 10**5, cost // 10**3, cost // 10**4, cost // 10**5
        parts = [Part(10**8, "gpt-5.5", "main", cost, *tokens)]
        if not number % 3:
            parts.append(Part(10**9, "claude-haiku-4-5", "explore", cost // 9, *tokens))
        customer = chance.randrange(customers)
        row = Row(
            ended_ns=start + YEAR_NS * number // sends,
            runtime=("claude", "codex", "copilot")[session % 3],
            session_id=f"{session:07x}{0:029}",
            phase=chance.choice(("plan", "implement", "review", None)),
            labels=(("customer", f"c-{customer}"), ("team", f"team-{customer % 12}")),
            weights={part.model: part.cost for part in parts} if parts[1:] else {"gpt-5.5": 1},
            outcome="passed",
            unprompted=False,
            reason="no_result" if chance.random() < 0.02 else None,
            estimated=False,
            send_id=(send_id := f"{number:024x}"),
            billing="api",
            provider="openai",
            parts=tuple(parts),
        )
        yield Closing(send_id, row, UnsettledCost(own=sum(part.cost for part in parts)))


def write(sends: Iterator[Closing], count: int, setting: str) -> None:
    """Writes the latest sends whole. Of the others it writes what retention leaves: the totals."""
    old = islice(sends, max(0, count - WHOLE_SENDS))
    with closing(open_store(setting)) as store:
        while batch := list(islice(old, 2000)):
            changes = Changes()
            for send in batch:
                changes.totals.add_closed(send.row._replace(cost=send.unsettled.own))
            store.transact((), lambda _, changes=changes: writes_for(changes, {}))
        store.put(NUMBERS, retention.PRUNED_UNTIL, time.time_ns())
    fill(sends, setting)


def timed(case: str, setting: str) -> tuple[float, float]:
    """Wall and CPU seconds, from the start of the process to its exit. Redis's CPU is not in it."""
    command = [str(Path(sysconfig.get_path("scripts"), "agent-spend")), "report", *case.split()]
    command += "--since", "366d"
    env = os.environ | {"AGENT_SPEND_LEDGER": setting}
    before, started = resource.getrusage(resource.RUSAGE_CHILDREN), time.perf_counter()
    subprocess.run(command, env=env, stdout=subprocess.PIPE, check=True)
    wall, after = time.perf_counter() - started, resource.getrusage(resource.RUSAGE_CHILDREN)
    return wall, after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sends", type=int, default=5_000_000)
    parser.add_argument("--customers", type=int, default=1000)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--redis", action="store_true", help="use Redis instead of SQLite")
    args = parser.parse_args()
    print(f"{args.sends:,} sends, Python {sys.version.split()[0]}, median of {args.rounds} rounds")
    with tempfile.TemporaryDirectory() as folder, ExitStack() as servers:
        setting = f"{folder}/ledger.sqlite3"
        if args.redis:
            setting = servers.enter_context(Redis(Path(folder, "redis"))).url
        write(closings(args.sends, args.customers), args.sends, setting)
        rounds = [[timed(case, setting) for case in CASES] for _ in range(args.rounds)]
        print(f"{'':40}{'wall s':>8}{'CPU s':>8}")
        for case, times in zip(CASES, zip(*rounds, strict=True), strict=True):
            wall, cpu = map(statistics.median, zip(*times, strict=True))
            print(f"{case:40}{wall:8.2f}{cpu:8.2f}")


if __name__ == "__main__":
    main()
