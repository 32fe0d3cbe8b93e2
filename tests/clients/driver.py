"""Runs the apps one after another in one process, because their libraries are slow to import.

Each line of input is a JSON request, and each line of output is the answer to one.
"""

import json
import logging
import os
import sys
import traceback
from contextlib import nullcontext
from importlib import import_module
from unittest.mock import patch

from opentelemetry import trace

import agent_spend
from agent_spend.plugin import Request
from tests.exported import catch_up


class Warnings(logging.Handler):
    def __init__(self):
        super().__init__()
        self.messages = []

    def emit(self, record):
        self.messages.append(self.format(record))


def answer(app, mode, prompt, budget, env):
    try:
        with patch.dict(os.environ, env), agent_spend.budget(**budget) if budget else nullcontext():
            import_module(f"tests.clients.apps.{app}_app").run(prompt, mode)
    except agent_spend.BudgetExceeded as refusal:
        return {"refused": str(refusal)}
    except Exception:
        return {"error": traceback.format_exc()}
    return {}


def main():
    answers, sys.stdout = sys.stdout, sys.stderr  # some frameworks print
    logging.getLogger("agent_spend").addHandler(warnings := Warnings())
    for line in sys.stdin:
        with (
            patch.object(Request, "begin", wraps=Request.begin) as begin,
            patch.object(Request, "begin_async", wraps=Request.begin_async) as begin_async,
        ):
            found = answer(**json.loads(line))
        found["attempts"] = begin.call_count + begin_async.call_count
        catch_up()
        trace.get_tracer_provider().force_flush()
        print(json.dumps({**found, "warnings": warnings.messages}), file=answers, flush=True)
        warnings.messages.clear()


if __name__ == "__main__":
    main()
