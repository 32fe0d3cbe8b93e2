"""Runs the `agent-spend` command inside the test's process."""

import sys
from datetime import date, datetime
from importlib.metadata import entry_points

[_SCRIPT] = entry_points(group="console_scripts", name="agent-spend")

RUN_COMMAND = "import runpy; runpy.run_module('agent_spend', run_name='__main__')"
"""The last line of a program that prepares its process, and then acts as the command."""


def main(args):
    """Return the exit status. A mistake in the arguments raises `SystemExit`."""
    return _SCRIPT.load()(args)


def set_now(monkeypatch, moment):
    """Stop the calendar for the subcommands that have already run in this process."""
    now = datetime.fromisoformat(moment).timestamp()

    class Datetime(datetime):
        @classmethod
        def now(cls, tz=None):
            return datetime.fromtimestamp(now, tz)

    class Date(date):
        @classmethod
        def today(cls):
            return date.fromtimestamp(now)

    for module in [it for name, it in sys.modules.copy().items() if name.startswith("agent_spend")]:
        for name, real, stopped in ("datetime", datetime, Datetime), ("date", date, Date):
            if isinstance(found := vars(module).get(name), type) and issubclass(found, real):
                monkeypatch.setattr(module, name, stopped)
