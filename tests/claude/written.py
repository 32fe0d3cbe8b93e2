"""Makes up session files, in the forms that the real CLI writes."""

import json
import re
import time
import uuid
from collections import Counter
from datetime import UTC, datetime, timedelta

HAIKU = "claude-haiku-4-5"  # $1 for a million input tokens, and $5 for output
SECRET = "a secret"


def usd(tokens_in, tokens_out=100):
    return (tokens_in + 5 * tokens_out) / 1e6


class Session:
    """Each line is written at once, with a later time than the last."""

    def __init__(self, config, cwd="/workspace", folder="any", entrypoint="sdk-cli"):
        self.id = str(uuid.uuid4())
        self.path = config / "projects" / folder / f"{self.id}.jsonl"
        self.log = []
        self.total = Counter()
        self._common = {"sessionId": self.id, "cwd": cwd, "entrypoint": entrypoint}
        self._prompt_id = None
        self._parents = {}

    def write(self, line, agent=None):
        path = self.path.with_suffix("") / f"subagents/agent-{agent}.jsonl" if agent else self.path
        path.parent.mkdir(parents=True, exist_ok=True)
        self._parents[agent] = line.get("uuid", self._parents.get(agent))
        self.log.append((path, json.dumps(line) + "\n"))
        with path.open("a") as file:
            file.write(self.log[-1][1])

    def message(self, kind, agent=None, **fields):
        line = {"type": kind, "uuid": str(uuid.uuid4()), "timestamp": _now()}
        line |= {"parentUuid": self._parents.get(agent), "isSidechain": bool(agent)}
        self.write(line | self._common | fields, agent)

    def user(self, content, agent=None, **fields):
        self.message(
            "user", agent, promptId=self._prompt_id, message={"content": content}, **fields
        )

    def enqueue(self, content):
        line = {"type": "queue-operation", "operation": "enqueue", "timestamp": _now()}
        self.write(line | {"content": content})

    def prompt(self, text=SECRET, **fields):
        self._prompt_id = str(uuid.uuid4())
        self.enqueue(text)
        self.user(text, promptSource="sdk", **fields)

    def type(self):
        """Add a prompt as the terminal UI does."""
        self._prompt_id, name = str(uuid.uuid4()), str(uuid.uuid4())
        snapshot = {"messageId": name, "snapshot": {"timestamp": _now()}}
        self.write({"type": "file-history-snapshot"} | snapshot)
        self.user(SECRET, promptSource="typed", uuid=name)

    def copy(self, original, agent=None, **fields):
        """Repeat a session's lines so far, with nothing to show that they are copies."""
        for line in [json.loads(text) for _, text in original.log]:
            self.write(line | self._common | fields if "uuid" in line else line, agent)

    def delay_first_lines(self, count):
        """Move them behind the next reply, as the CLI does if it is slow to create the file."""
        self.log[: count + 2] = self.log[count : count + 2] + self.log[:count]
        self.path.write_text("".join(text for _, text in self.log))

    def age(self, hours):
        """Move the times in the transcript back."""

        def earlier(found):
            then = datetime.fromisoformat(found[0]) - timedelta(hours=hours)
            return then.isoformat(timespec="milliseconds")

        self.path.write_text(re.sub(r'(?<="timestamp": ")[^"]+', earlier, self.path.read_text()))

    def reply(self, tokens_in, stop="end_turn", agent=None, model=HAIKU, id=None, **more_usage):
        usage = {"input_tokens": tokens_in, "output_tokens": 100 if stop else 1} | more_usage
        self.hide(tokens_in)
        body = {"id": id or f"msg_{tokens_in}", "model": model, "stop_reason": stop, "usage": usage}
        for _block in range(2):
            self.message("assistant", agent, message=body | {"content": [{"text": SECRET}]})

    def tool_result(self, agent=None, **result):
        self.user([{"type": "tool_result"}], agent, toolUseResult=result)

    def finish(self, agent):
        notice = f"<task-notification>\n<task-id>{agent}</task-id>\n<status>completed</status>"
        self.prompt(f"{notice}\n<summary>Agent finished", origin={"kind": "task-notification"})

    def hide(self, tokens_in):
        """A request that only the total has."""
        self.total.update(inputTokens=tokens_in, outputTokens=100)

    def by_model(self, model=HAIKU, **fields):
        return {model: {**self.total, "costUSD": usd(*self.total.values())} | fields}

    def save(self, model=HAIKU):
        total = {"totalCostUSD": usd(*self.total.values()), "modelUsage": self.by_model(model)}
        self.write({"type": "cost-state", "hasUnknownModelCost": False} | total)

    def result(self, model=HAIKU, **fields):
        """What `--output-format json` prints."""
        models = self.by_model(model, **{"costBasis": "list"} | fields)
        total = {"total_cost_usd": models[model]["costUSD"], "modelUsage": models}
        usage = {
            "input_tokens": self.total["inputTokens"],
            "output_tokens": self.total["outputTokens"],
        }
        return {"type": "result", "session_id": self.id, "usage": usage} | total


def _now():
    time.sleep(0.002)  # a timestamp has only milliseconds
    return datetime.now(UTC).isoformat(timespec="milliseconds")
