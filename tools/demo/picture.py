"""Makes the README's picture: `agent-spend report --html` on made-up Claude Code sessions.

Run it with `.venv/bin/python -m demo.picture`. It needs Chromium.
"""

import json
import random
import uuid
from datetime import UTC, datetime, timedelta
from pathlib import Path

from harness.browser import open_page
from harness.sandbox import Sandbox

PICTURE = Path(__file__).parents[2] / "docs/chart.png"
PROJECTS = {"api": 6, "web": 4, "search": 2, "infra": 1}
MODELS = "claude-opus-4-5", "claude-sonnet-4-5", "claude-haiku-4-5"


def write_session(home: Path, start: datetime, chance: random.Random) -> None:
    session, model = str(uuid.uuid4()), chance.choice(MODELS)
    (project,) = chance.choices(list(PROJECTS), list(PROJECTS.values()))
    messages = [{"role": "user", "content": "Fix the build"}]
    for step in range(steps := chance.randint(5, 40)):
        usage = {
            "input_tokens": 50,
            "cache_read_input_tokens": 20_000 + 4000 * step,
            "cache_creation_input_tokens": 4000,
            "output_tokens": chance.randint(200, 3000),
        }
        reason = "end_turn" if step == steps - 1 else "tool_use"
        reply = {"role": "assistant", "id": f"msg_{uuid.uuid4().hex}", "content": []}
        messages.append(reply | {"model": model, "usage": usage, "stop_reason": reason})
    path = home / ".claude/projects" / project / f"{session}.jsonl"
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("w") as file:
        for step, message in enumerate(messages):
            line = {
                "type": message["role"],
                "uuid": str(uuid.uuid4()),
                "sessionId": session,
                "cwd": str(home / project),
                "timestamp": f"{start + timedelta(seconds=20 * step):%Y-%m-%dT%H:%M:%S}.000Z",
                "message": message,
            }
            print(json.dumps(line, separators=(",", ":")), file=file)


def main() -> None:
    chance, now = random.Random(4), datetime.now(UTC)
    with Sandbox() as box:
        for days in range(30):
            start = now - timedelta(days, hours=1)
            for _ in range(chance.randint(5, 14) if start.weekday() < 5 else chance.randint(0, 2)):
                write_session(box.home, start, chance)
        box.env["AGENT_SPEND_BUDGETS"] = "total=600/month"
        for args in [], ["report", "--by", "project", "--html", "spend.html"]:
            done = box.run(["agent-spend", *args])
            print(done.stdout, done.stderr, end="")
            done.check_returncode()
        open_page(box.cwd / "spend.html", PICTURE, height=535)


if __name__ == "__main__":
    main()
