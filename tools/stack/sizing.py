"""Times the rules and the dashboard on a made-up month of one-send processes."""

from __future__ import annotations

import argparse
import random
import shutil
import subprocess
import time
import uuid
from collections import defaultdict, deque
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from statistics import median
from timeit import timeit

from stack import build
from stack.panels import Dashboard
from stack.servers import Stack
from stack.web import get_data, wait_for

DAY = 86400
ROUNDS = 5
TOKEN_TYPES = ["input", "output", "cache_read", "cache_write"]
BUCKETS = {"send_cost": 15, "send_duration_seconds": 13}


class History:
    """What the processes of four services and four teams export, and the rules record of it."""

    def __init__(self) -> None:
        self.rng = random.Random(0)
        self.bill = 0.0
        self.recent: dict[str, deque[tuple[float, float]]] = defaultdict(deque)

    def process(self, at: float) -> Iterator[str]:
        """One process's samples, in OpenMetrics."""
        job = f'job="service-{self.rng.randrange(4)}"'
        service = f'{job},agent_spend_runtime="claude"'
        team = f'{service},team="team-{self.rng.randrange(4)}"'
        model = f'gen_ai_request_model="model-{self.rng.randrange(3)}"'
        instance = f'instance="{uuid.uuid4()}"'
        session = f'{team},gen_ai_conversation_id="{uuid.uuid4()}"'
        usd = self.rng.lognormvariate(-2, 1)
        self.bill += usd
        phase = 'agent_spend_phase_name="lint"'
        ended = f'{job},{phase},agent_spend_phase_outcome="passed"'
        totals = [("cost", f"{team},{phase},{model}", usd), ("sends", f"{team},{phase}", 1)]
        totals += [("phases", ended, 1), ("phase_cost", ended, usd)]
        totals += [("tokens", f'{service},{model},gen_ai_token_type="{t}"', 9) for t in TOKEN_TYPES]
        recorded = [*totals, ("send_cost", service, usd)]
        for measure, labels, value in [*recorded, ("session_cost", session, usd)]:
            seen = f'{{agent_spend_seen="{measure}",{labels},{instance}}} {value} {at}'
            yield from (f"agent_spend:unbooked{seen}", f"agent_spend:books{seen}")
        for measure, labels, value in totals:
            yield f"agent_spend_{measure}_total{{{labels},{instance}}} {value} {at}"
        for measure, labels, value in recorded:
            yield f'agent_spend:books{{agent_spend_added="{measure}",{labels}}} {value} {at}'
        yield f"agent_spend_session_cost{{{session},{instance}}} {usd} {at}"
        yield f"target_info{{{job},{instance}}} 1 {at}"
        if self._among_dearest(team, at, usd):
            yield f"agent_spend:session_cost:dearest{{{session}}} {usd} {at}"
        for name, buckets in BUCKETS.items():
            for le in [*range(1, buckets), "+Inf"]:
                yield f'agent_spend_{name}_bucket{{{service},{instance},le="{le}"}} 1 {at}'
            for part, value in {"sum": usd, "count": 1}.items():
                yield f"agent_spend_{name}_{part}{{{service},{instance}}} {value} {at}"

    def _among_dearest(self, group: str, at: float, usd: float) -> bool:
        recent = self.recent[group]
        recent.append((at, usd))
        while recent[0][0] < at - 3600:
            recent.popleft()
        return sum(other > usd for _, other in recent) < 10


def backfill(data: Path, days: int, per_day: int) -> float:
    """Writes the history as Prometheus's blocks, and returns its bill."""
    history, file = History(), data / "day.txt"
    first = int(time.time()) - days * DAY
    for start in range(first, first + days * DAY, DAY):
        with file.open("w") as out:
            for n in range(per_day):
                at = round(start + n * DAY / per_day, 3)
                out.writelines(f"{line}\n" for line in history.process(at))
            out.write("# EOF\n")
        create = ["tsdb", "create-blocks-from", "--max-block-duration=54h", "-q", "openmetrics"]
        subprocess.run([build.program("promtool"), *create, file, data], check=True)
    file.unlink()
    return history.bill


def wait_for_compaction(stack: Stack) -> None:
    """Prometheus merges the blocks a minute after it starts, which would slow what is timed."""
    passes = "prometheus_tsdb_compactions_triggered_total"
    wait_for("its second pass", lambda: stack.prometheus.metrics()[passes] > 1, 3600)


def idle_load(stack: Stack) -> float:
    """The share of one core that Prometheus uses when it only runs its rules."""
    stack.wait_for_books()
    used, began = stack.prometheus.metrics()["process_cpu_seconds_total"], time.monotonic()
    for _ in range(ROUNDS):
        stack.wait_for_books()
    used = stack.prometheus.metrics()["process_cpu_seconds_total"] - used
    return used / (time.monotonic() - began)


def report(stack: Stack, days: int, bill: float) -> None:
    print(f"{idle_load(stack):8.0%}     of one core for the rules")
    board = Dashboard(stack.prometheus.url, (days + 1) * DAY)
    seconds = defaultdict(list)
    for _ in range(ROUNDS):
        stack.wait_for_books()
        for group in get_data(f"{stack.prometheus.url}/api/v1/rules")["groups"]:
            seconds[f"one evaluation of {group['name']}"].append(group["evaluationTime"])
        for title in board.panels:
            seconds[title].append(timeit(partial(board.series, title), number=1))
    for what, times in seconds.items():
        print(f"{median(times):8.3f} s   {what}")
    own = stack.prometheus.metrics()
    print(f"{own['prometheus_tsdb_storage_blocks_bytes'] / 1e6:8.0f} MB  on disk")
    print(f"{own['process_resident_memory_bytes'] / 1e6:8.0f} MB  resident, with mapped files")
    print(f"The dashboard shows ${board.total('Spend'):.6f} of ${bill:.6f}.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--days", type=int, default=30)
    parser.add_argument("--per-day", type=int, default=5000, help="processes a day")
    options = parser.parse_args()
    with Stack() as stack:
        stack.prometheus.stop()
        data = stack.folder / "prometheus-data"
        shutil.rmtree(data)
        data.mkdir()
        bill = backfill(data, options.days, options.per_day)
        stack.prometheus.start()
        wait_for_compaction(stack)
        report(stack, options.days, bill)


if __name__ == "__main__":
    main()
