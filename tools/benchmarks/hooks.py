"""What a budget hook and the status line add to an agent's step.

They are the commands that `setup hooks` installs for Claude Code, with three budgets and a session
that grows by a request in each round. Each figure is a median. The CPU time leaves out the
recorder, which runs in the background while the agent waits for its model.
"""

import argparse
import json
import shlex
import statistics
import sys
import time
from collections import defaultdict

from benchmarks.run_overhead import children_cpu
from harness.sandbox import Sandbox
from tests.claude.written import Session

BUDGETS = "total=100/day stop, session=5 stop, project=500/month"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=15)
    parser.add_argument("--pause", type=float, default=2, help="seconds that a request takes")
    args = parser.parse_args()
    samples: dict[str, list[tuple[float, float]]] = defaultdict(list)
    with Sandbox() as box:
        env = {"AGENT_SPEND_BUDGETS": BUDGETS, "AGENT_SPEND_LABELS": "project={project}"}
        box.run(["agent-spend", "setup", "hooks", "claude"], **env).check_returncode()
        settings = json.loads((box.home / ".claude/settings.json").read_text())
        commands = {
            "Python alone": f"{shlex.quote(sys.executable)} -c pass",
            "status line": settings["statusLine"]["command"],
            "hook": settings["hooks"]["PostToolBatch"][0]["hooks"][0]["command"],
        }
        session = Session(box.home / ".claude", str(box.cwd), entrypoint="cli")
        session.prompt()
        event = {"session_id": session.id, "cwd": str(box.cwd), "cost": {"total_cost_usd": 1}}
        for number in range(args.rounds):
            session.reply(1000 + number, "tool_use")
            session.tool_result()
            for name, command in commands.items():
                cpu, started = children_cpu(), time.perf_counter()
                done = box.run(["sh", "-c", command], input=json.dumps(event))
                samples[name].append((time.perf_counter() - started, children_cpu() - cpu))
                assert not done.stderr, done.stderr
            time.sleep(args.pause)
    print(f"{'':12}  time, ms  CPU, ms")
    for name, rows in samples.items():
        wall, cpu = (statistics.median(column) * 1000 for column in zip(*rows, strict=True))
        print(f"{name:12}  {wall:8.0f}  {cpu:7.0f}")


if __name__ == "__main__":
    main()
