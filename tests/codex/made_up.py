"""Writes a made-up rollout, line by line."""

import json
import time
from datetime import UTC, datetime

import agent_spend
from tests.codex.replay import as_file, rollout_path
from tests.codex.wire import MODEL, USD_PER_TOKEN


def new_id():
    time.sleep(0.002)  # ids have their time, to the millisecond
    now = f"{time.time_ns() // 10**6:012x}"
    return f"{now[:8]}-{now[8:]}-7000-8000-000000000000"


def usage(output_tokens):
    return {"input_tokens": 0, "cached_input_tokens": 0, "output_tokens": output_tokens}


class Thread:
    """Every request has the same response id, as behind some gateways."""

    def __init__(self, home, **meta):
        self.id, self.total, self._home = new_id(), 0, home
        self.path = rollout_path(home, self.id)
        self.path.parent.mkdir(parents=True, exist_ok=True)
        self.write("session_meta", **{"session_id": self.id} | meta)

    def resume(self):
        command = ["codex", "exec", "--json", "resume", self.id]
        return agent_spend.LineReader(command, env={"CODEX_HOME": str(self._home)})

    def begin(self, reader=None):
        self._turn, self._sum = new_id(), 0
        self.write("event_msg", type="task_started", turn_id=self._turn)
        self.write("turn_context", model=MODEL)
        if reader:
            reader.feed(json.dumps({"type": "thread.started", "thread_id": self.id}))
            reader.feed(json.dumps({"type": "turn.started"}))

    def spend(self, tokens):
        self._sum += tokens
        self.total += tokens
        sums = {"usage": usage(tokens), "turn_token_usage": usage(self._sum)}
        self.write("token_usage_record", turn_id=self._turn, response_id="same", **sums)
        totals = {"last_token_usage": usage(tokens), "total_token_usage": usage(self.total)}
        self.write("event_msg", type="token_count", info=totals)
        return tokens * USD_PER_TOKEN

    def end(self):
        self.write("event_msg", type="task_complete")

    def whole_turn(self, tokens):
        self.begin()
        self.spend(tokens)
        self.end()

    def write(self, kind, **payload):
        now = datetime.now(UTC).isoformat()
        with self.path.open("ab") as file:
            file.write(as_file([{"timestamp": now, "type": kind, "payload": payload}]))
