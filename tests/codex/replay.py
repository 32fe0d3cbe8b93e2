"""Plays recorded runs: `exec` through its line reader, the app-server through the real SDK."""

import io
import json
import os
import signal
from contextlib import suppress
from datetime import datetime
from types import SimpleNamespace

from openai_codex.client import CodexClient
from openai_codex.errors import TransportClosedError

from agent_spend.plugin import Launch, find_runtime
from tests.exported import catch_up

START_UP_MS = 60


def written_ms(line):
    return round(datetime.fromisoformat(line["timestamp"]).timestamp() * 1000)


def made_ms(identifier):
    return int(identifier[:13].replace("-", ""), 16)


def as_file(lines):
    return "".join(json.dumps(line, separators=(",", ":")) + "\n" for line in lines).encode()


def rollout_path(home, thread_id):
    made = datetime.fromtimestamp(made_ms(thread_id) / 1000)
    return home / f"sessions/{made:%Y/%m/%d/rollout-%Y-%m-%dT%H-%M-%S}-{thread_id}.jsonl"


class Wire:
    """A client of the real SDK, whose app-server is the test."""

    def __init__(self):
        self.client = CodexClient()
        self.written = io.StringIO()
        self._process = SimpleNamespace(stdin=self.written, terminate=int, wait=lambda timeout: 0)
        self.client._proc = self._process

    def write(self, message):
        self.client._write_message(message)

    def read(self, message):
        self._process.stdout = io.StringIO(json.dumps(message))
        return self.client._read_message()

    def die(self):
        self._process.stdout = io.StringIO()
        with suppress(TransportClosedError):
            self.client._read_message()
        catch_up()


class Replay:
    """`save` turns a rollout's lines into its bytes; None leaves the rollouts out of reach."""

    def __init__(self, case, home, *, save=as_file, spoil=list):
        self._case, self._home, self._save, self._spoil = case, home, save, spoil
        self._rollouts = [case.lines(name) for name in case.meta["rollout_excerpts"]]
        self._turns = sorted(
            line["payload"]["turn_id"]
            for lines in self._rollouts
            for line in lines
            if line["payload"].get("type") == "task_started"
            and not lines[0]["payload"].get("parent_thread_id")
        )
        home.mkdir(exist_ok=True)
        model, provider = (
            case.meta["configured_model"],
            self._rollouts[0][0]["payload"]["model_provider"],
        )
        (home / "config.toml").write_text(f'model = "{model}"\nmodel_provider = "{provider}"')

    def play(self, after_each=lambda: None):
        for run in self._case.meta["invocations"]:
            count = len(self._own_turns(run)) if run["stdin"] else 1
            started_ms, self._turns = made_ms(self._turns[0]) - START_UP_MS, self._turns[count:]
            ended_ms = made_ms(self._turns[0]) - START_UP_MS if self._turns else float("inf")
            if run["stdin"]:
                self._app_server(run, ended_ms)
            else:
                self._exec(run, started_ms, ended_ms)
            after_each()

    def _own_turns(self, run):
        lines = self._case.lines(run["stdout"])
        started = [line for line in lines if line.get("method") == "turn/started"]
        return {line["params"]["turn"]["id"] for line in started} & {*self._turns}

    def write_rollout(self, path, lines):
        path.write_bytes(self._save(lines))

    def _write_rollouts(self, until_ms):
        for lines in self._rollouts if self._save else ():
            if so_far := [line for line in lines if written_ms(line) <= until_ms]:
                path = rollout_path(self._home, lines[0]["payload"]["id"])
                path.parent.mkdir(parents=True, exist_ok=True)
                draft = path.with_suffix(".draft")  # the worker may be following the file
                self.write_rollout(draft, so_far)
                os.utime(draft, (written_ms(so_far[-1]) / 1000,) * 2)
                draft.replace(path)

    def _exec(self, run, started_ms, ended_ms):
        env = {"CODEX_HOME": str(self._home)}
        launch = Launch(["codex", *run["args"]], env, "/", started_ms * 10**6)
        reader = find_runtime("codex").plan(launch).reader()
        for line in self._spoil(self._case.lines(run["stdout"])):
            if isinstance(line, dict):
                reader.received(line, started_ms * 10**6)
        self._write_rollouts(ended_ms)
        code = -signal.Signals[run["signal"]] if run["signal"] else run["exit_code"]
        reader.close(code, (started_ms + 1) * 10**6)
        catch_up()

    def _app_server(self, run, ended_ms):
        wire, output = Wire(), list(map(self._at_home, self._case.lines(run["stdout"])))
        requests = {m["id"]: m for m in self._case.lines(run["stdin"]) if "id" in m}
        causes = {
            line["result"]["turn"]["id"]: line["id"]
            for line in reversed(output)
            if "turn" in line.get("result", ())
        }
        for line in output:
            turn_id = line.get("params", {}).get("turn", {}).get("id")
            if request := requests.pop(causes.get(turn_id, line.get("id")), None):
                wire.write(request)
            if completed := line.get("method") == "turn/completed":
                self._write_rollouts(line["emittedAtMs"])
            for message in self._spoil([line]):
                wire.read(message)
            if completed:
                catch_up()
        self._write_rollouts(ended_ms)
        wire.die() if run["signal"] else wire.client.close()

    def _at_home(self, line):
        if "codexHome" in line.get("result", ()):
            line["result"]["codexHome"] = str(self._home)
        if (thread := line.get("result", {}).get("thread")) and thread["path"]:
            thread["path"] = str(rollout_path(self._home, thread["id"]))
        return line
