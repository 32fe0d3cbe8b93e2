"""Meters the child's streams and exports the spend. It is loaded once the child is running."""

import logging
import os
import threading
import time
from collections import deque
from logging.handlers import MemoryHandler

from opentelemetry.context import attach
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from agent_spend._api.scopes import Phase, PhaseOutcome
from agent_spend._base.guard import guarded, warn_once
from agent_spend._base.notices import Notice
from agent_spend._cli.export import Export
from agent_spend._cli.run.summary import Summary
from agent_spend._cli.run.supervisor import Supervisor
from agent_spend._engine import lifecycle
from agent_spend._engine.scope import scope_of, with_scope
from agent_spend._pricing import price_file
from agent_spend._sources.lines import Feed, Splitter, give_hint
from agent_spend._sources.recovery import recover_in_background
from agent_spend._sources.registry import MAX_LINE

_CHECKS_TO_FIND_A_TURN = 8  # session files are read once a second


def meter(job: Supervisor) -> None:
    warnings: logging.Handler = logging.StreamHandler()
    if job.quiet:
        warnings = MemoryHandler(1000, logging.CRITICAL, warnings)
    logging.getLogger().addHandler(warnings)
    try:
        _meter(job)
    finally:
        warnings.flush()


def _meter(job: Supervisor) -> None:
    if job.options.ci == {}:
        warn_once("ci", "--ci adds nothing: neither GITHUB_ACTIONS nor GITLAB_CI is true")
    ci, labels = job.options.ci or {}, job.options.labels
    export = guarded(Export)({name: it for name, it in ci.items() if name not in labels})
    price_file.configured()  # says now if the file is broken
    recover_in_background()
    summary = Summary() if job.options.summary else None
    phase = _enter_scope(job, summary)
    _read(job)
    give_hint(job.plan)  # now, when no screen of the child's covers it
    if phase is not None:
        phase.set_outcome(_outcome(job))
        phase.finish(None)
    lifecycle.end_open()
    if summary is not None:
        guarded(summary.publish)(job.options.runtime.name, job.options.phase)
    if export is not None:
        export.finish(job.exited_at)


def _enter_scope(job: Supervisor, summary: Summary | None) -> Phase | None:
    carrier = {name: os.environ.get(name.upper(), "") for name in ("traceparent", "tracestate")}
    context = TraceContextTextMapPropagator().extract(carrier)
    scope = scope_of(context).with_labels(job.options.labels)
    if job.options.limit is not None:
        scope = scope._replace(rules=(*scope.rules, job.options.limit))
    if summary is not None:
        scope = scope._replace(block_budgets=(summary,))
    attach(with_scope(context, scope))
    if job.options.phase is None:
        return None
    phase = Phase(job.options.phase, job.launch.started_ns)
    attach(phase.context)
    return phase


def _read(job: Supervisor) -> None:
    feed = Feed(job.plan, job.interrupter)
    if job.notice is not None and job.notice.interactive:
        threading.Thread(target=_keep_renewing, args=[job.notice], daemon=True).start()
    elif job.notice is not None:
        job.notice.withdraw()  # from here on, each send leaves its own
    stdout, stdin = Splitter(), Splitter()
    for stream, data, at_ns, verdict in job.inbox:
        if verdict is not None:
            try:
                job.refusal = _refusal(job, feed, data or b"", at_ns)
            finally:
                verdict.put(job.refusal is None)
        elif data is None:
            stdout.lose()
        elif stream == "stdout":
            for line in stdout.feed(data):
                feed.output(line, at_ns)
            feed.wait()  # so that output waits in the inbox, whose size is limited in bytes
        else:
            for line in stdin.feed(data):
                feed.input(line, at_ns)
    feed.output(stdout.rest(), job.ended_ns)
    feed.close(job.exit_code, job.ended_ns)


def _keep_renewing(notice: Notice) -> None:
    """Let watchers have the turns that we would have found by now, if they were this UI's.

    It counts checks and not seconds, so that the time during which we were paused does not count.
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


def _refusal(job: Supervisor, feed: Feed, line: bytes, at_ns: int) -> str | None:
    if len(line) > MAX_LINE:  # it cannot be read, and may be a prompt
        return job.options.refusal(job.plan)
    refusal = feed.input(line, at_ns)
    return None if refusal is None else str(refusal)


def _outcome(job: Supervisor) -> PhaseOutcome:
    if job.refusal is not None:
        return "ceiling"
    return "passed" if job.exit_code == 0 else "failed" if job.exit_code > 0 else "died"
