"""Meters the child's streams and exports the spend. It is loaded once the child is running."""

import logging
import os
import threading
import time
from collections import Counter, deque
from logging.handlers import MemoryHandler
from math import inf
from pathlib import Path

from opentelemetry.context import attach
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from agent_spend._api.scopes import Phase, PhaseOutcome
from agent_spend._base.guard import attempt, warn_once
from agent_spend._base.notices import Notice
from agent_spend._cli import export
from agent_spend._cli.printing import escape_markdown, printable
from agent_spend._cli.run.child import print_message
from agent_spend._cli.run.supervisor import Supervisor
from agent_spend._engine import lifecycle
from agent_spend._engine.scope import BlockBudget, BlockLimits, scope_of, with_scope
from agent_spend._model.budgets import money
from agent_spend._model.record import Record
from agent_spend._pricing import price_file
from agent_spend._sources.lines import Feed, Splitter, give_hint
from agent_spend._sources.recovery import recover_in_background
from agent_spend._sources.registry import MAX_LINE

_STEP_SUMMARY = "GITHUB_STEP_SUMMARY"
_CHECKS_TO_FIND_A_TURN = 8  # session files are read once a second


def meter(supervisor: Supervisor) -> None:
    warnings: logging.Handler = logging.StreamHandler()
    if supervisor.holds_warnings:
        warnings = MemoryHandler(1000, logging.CRITICAL, warnings)
    logging.getLogger().addHandler(warnings)
    try:
        _meter(supervisor)
    finally:
        warnings.flush()


def _meter(supervisor: Supervisor) -> None:
    options = supervisor.options
    if options.ci == {}:
        warn_once("ci", "--ci adds nothing: neither GITHUB_ACTIONS nor GITLAB_CI is true")
    ci, labels = options.ci or {}, options.labels
    attempt(export.set_up, {name: it for name, it in ci.items() if name not in labels})
    price_file.configured()  # warns at once if the file is broken
    recover_in_background()
    summary = Summary() if options.summary else None
    phase = _enter_scope(supervisor, summary)
    _read(supervisor)
    give_hint(supervisor.plan)  # only now, so that the child's UI cannot hide it
    if phase is not None:
        phase.set_outcome(_outcome(supervisor))
        phase.finish(None)
    lifecycle.end_open()
    if summary is not None:
        attempt(summary.publish, options.runtime.name, options.phase)
    export.finish(supervisor.exited_at)


def _enter_scope(supervisor: Supervisor, summary: "Summary | None") -> Phase | None:
    """Make the parent span, labels, limits and phase current. Return the phase, if any."""
    options = supervisor.options
    carrier = {name: os.environ.get(name.upper(), "") for name in ("traceparent", "tracestate")}
    context = TraceContextTextMapPropagator().extract(carrier)
    scope = scope_of(context).with_labels(options.labels)
    if options.limit is not None:
        scope = scope._replace(rules=(*scope.rules, options.limit))
    if summary is not None:
        scope = scope._replace(block_budgets=(summary,))
    attach(with_scope(context, scope))
    if options.phase is None:
        return None
    phase = Phase(options.phase, supervisor.launch.started_ns)
    attach(phase.context)
    return phase


def _read(supervisor: Supervisor) -> None:
    """Pass the child's streams to its runtime line by line, until the child has exited."""
    feed = Feed(supervisor.plan, supervisor.interrupter)
    if supervisor.notice is not None and supervisor.notice.interactive:
        threading.Thread(target=_keep_renewing, args=[supervisor.notice], daemon=True).start()
    elif supervisor.notice is not None:
        supervisor.notice.withdraw()  # from here on, each send leaves its own notice
    stdout, stdin = Splitter(), Splitter()
    for stream, data, at_ns, may_pass in supervisor.queue:
        if may_pass is not None:
            try:
                supervisor.refusal = _refusal(supervisor, feed, data or b"", at_ns)
            finally:
                may_pass.put(supervisor.refusal is None)
        elif data is None:
            stdout.lose()
        elif stream == "stdout":
            for line in stdout.feed(data):
                feed.output(line, at_ns)
            feed.wait()  # so that output waits in the queue, whose size is limited in bytes
        else:
            for line in stdin.feed(data):
                feed.input(line, at_ns)
    feed.output(stdout.rest(), supervisor.ended_ns)
    feed.close(supervisor.exit_code, supervisor.ended_ns)


def _keep_renewing(notice: Notice) -> None:
    """Keep telling `watch` up to what time this UI's turns are in the ledger.

    Any other turn from before then is not this UI's, so `watch` may record it. The delay is counted
    in checks and not in seconds, so that time in which this process was suspended does not count.
    """
    checks: deque[int] = deque(maxlen=_CHECKS_TO_FIND_A_TURN)
    while notice.is_posted:
        checks.append(time.time_ns())
        time.sleep(0.5)
        if (engine := lifecycle.running()) is not None:
            engine.catch_up()
            if engine.writer.is_open and engine.writer.ledger.is_behind:
                checks.clear()
        if len(checks) == _CHECKS_TO_FIND_A_TURN:
            notice.renew(checks[0])


def _refusal(supervisor: Supervisor, feed: Feed, line: bytes, at_ns: int) -> str | None:
    if len(line) > MAX_LINE:  # it cannot be read, and may be a prompt
        return supervisor.options.refusal(supervisor.plan)
    refusal = feed.input(line, at_ns)
    return None if refusal is None else str(refusal)


def _outcome(supervisor: Supervisor) -> PhaseOutcome:
    if supervisor.refusal is not None:
        return "ceiling"
    code = supervisor.exit_code
    return "passed" if code == 0 else "failed" if code > 0 else "died"


class Summary(BlockBudget):
    """Adds up this run's sends for `--summary`, which needs no collector and no ledger.

    It is a budget with no limits, so it sees each send in its scope, and no recovered one.
    """

    def __init__(self) -> None:
        super().__init__(BlockLimits(inf, inf, inf, warn_only=True, assumed=0, stop=False))
        self._ended_sends = self._estimated = self._subscription = 0
        self._unmetered: Counter[str] = Counter()
        self._by_model: Counter[str] = Counter()

    def add(self, record: Record) -> None:
        super().add(record)
        cost = record.cost or 0
        self._ended_sends += not record.unprompted
        self._estimated += cost if record.estimated else 0
        self._subscription += cost if record.billing == "subscription" else 0
        self._by_model.update(record.cost_by_model)
        if record.reason is not None:
            self._unmetered[record.reason] += 1

    def publish(self, runtime: str, phase: str | None) -> None:
        name = runtime if phase is None else f"{phase} ({runtime})"
        print_message(f"{printable(name)} {self._sentences()}")
        if path := os.environ.get(_STEP_SUMMARY):
            try:
                with Path(path).open("a", encoding="utf-8") as file:
                    file.write(self._markdown(name))
            except OSError as error:
                print_message(f"cannot write to {_STEP_SUMMARY}: {error.strerror}")

    def _sentences(self) -> str:
        cost = money(self.cost)
        if "guessed_price" in self._unmetered:
            cost = f"about {cost}"
        elif self._unmetered:
            cost = f"at least {cost}" if self.cost else "an unknown amount"
        said = [f"cost {cost} in {self._ended_sends} send{'' if self._ended_sends == 1 else 's'}."]
        if self._unmetered:
            reasons = ", ".join(sorted(self._unmetered))
            said.append(f"Unmetered: {self._unmetered.total()} ({reasons}).")
        if self._estimated:
            said.append(f"Priced from tokens: {money(self._estimated)}.")
        if self._subscription:
            said.append(f"Covered by a subscription: {money(self._subscription)}.")
        return " ".join(said)

    def _markdown(self, name: str) -> str:
        """Format the summary, after an empty line because other steps also write to the file."""
        text = f"**agent-spend:** {escape_markdown(name)} {escape_markdown(self._sentences())}"
        lines = ["", "", text, ""]
        if self._by_model:
            lines += ["| Model | Cost |", "|---|--:|"]
        for model, cost in self._by_model.most_common():
            lines.append(f"| {escape_markdown(model)} | {escape_markdown(money(cost))} |")
        return "\n".join([*lines, ""])
