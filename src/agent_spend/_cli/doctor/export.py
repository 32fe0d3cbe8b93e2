"""Checks that the `OTEL_*` variables export something, and what waits to be delivered."""

import math
import os
from collections.abc import Iterator
from contextlib import closing, suppress
from importlib.metadata import entry_points
from typing import get_args

from agent_spend._base import otlp_settings as otlp
from agent_spend._base.otlp_settings import INTERVAL, PREFIX, Endpoint, Signal, is_wanted
from agent_spend._cli.doctor import Finding, endpoints, ok, problem, warning
from agent_spend._cli.printing import sends_of
from agent_spend._ledger import open_store
from agent_spend._ledger.entries import Undelivered
from agent_spend._ledger.store import StoreError

_SENT_AS_DELTAS = {"delta": "the cost and the histograms", "lowmemory": "the histograms"}
_SDK_INTERVAL_SECONDS = 60
# The delays that collector-config/ sets for a session's alert. Metrics are pushed, not scraped.
_RULES_SECONDS = 5
_GROUP_WAIT_SECONDS = 2


def check() -> Iterator[Finding]:
    signals: tuple[Signal, ...] = get_args(Signal)
    if not any(is_wanted(signal, os.environ) for signal in signals):
        text = f"none: spend stays in the ledger until {PREFIX}ENDPOINT is set"
        yield Finding("absent", "export", text)
    elif os.environ.get("OTEL_SDK_DISABLED", "").strip().lower() == "true":
        yield problem("export", "OTEL_SDK_DISABLED turns all export off", "Unset it.")
    else:
        found = [_endpoint(signal) for signal in signals]
        usable = [it for it in found if isinstance(it, Endpoint)]
        yield from (it for it in found if isinstance(it, Finding))
        yield from endpoints.check(usable)
        for it in dict.fromkeys(it for each in signals for it in otlp.ignored(each, os.environ)):
            yield (problem if it.is_header else warning)("export", it.text, it.remedy)
        yield from _misleading_settings()
        if any(endpoint.signal == "metrics" for endpoint in usable):
            yield _alert_delay()
    with closing(open_store()) as store, suppress(StoreError):  # the ledger's check reports it
        for waiting in store.outbox():
            yield from _undelivered(waiting)


def _undelivered(it: Undelivered) -> Iterator[Finding]:
    if it.orphaned_sends:
        sends = sends_of(it.orphaned_sends, it.orphaned_cost)
        remedy = "Run `agent-spend flush` with the OTEL_* variables of that endpoint."
        yield warning("outbox", f"ended processes left {sends} undelivered to {it.name}", remedy)
    elif it.sends:
        sends = sends_of(it.sends, it.cost)
        yield ok("outbox", f"running processes have yet to deliver {sends} to {it.name}")
    if it.given_up_sends:
        sends = sends_of(it.given_up_sends, it.given_up_cost)
        remedy = "Its charts are low by up to that much. `agent-spend report` has it all."
        yield warning("outbox", f"the delivery of {sends} to {it.name} was given up", remedy)


def _endpoint(signal: Signal) -> Endpoint | Finding:
    """Return where a signal goes, or why it goes nowhere."""
    variable = f"OTEL_{signal.upper()}_EXPORTER"
    remedy = f"Set {variable}=otlp."
    missing = problem if signal == "metrics" else warning  # charts and alerts are made of metrics
    try:
        if "otlp" not in otlp.exporter_names(signal, os.environ):
            text = f"{variable} is {os.environ[variable]!r}, so no {signal} reach a collector"
            return missing(signal, text, remedy)
    except ValueError as error:
        installed = entry_points(group=f"opentelemetry_{signal}_exporter").names
        if {name.strip() for name in os.environ[variable].split(",")} <= installed:
            text = f"{variable} names an exporter that only opentelemetry-instrument can use"
            return warning(signal, text, f"For `agent-spend run`, set {variable}=otlp.")
        return problem(signal, str(error), remedy)
    if not is_wanted(signal, os.environ):
        return missing(signal, f"no endpoint is set for {signal}", f"Set {PREFIX}ENDPOINT.")
    try:
        endpoint = Endpoint.of(signal, os.environ)
        for name in get_args(otlp.PemFile):
            endpoint.read(name)
    except ValueError as error:
        return problem(signal, str(error), "Correct that variable.")
    return endpoint


def _misleading_settings() -> Iterator[Finding]:
    """Find the settings with which data arrives, but the chart is empty or wrong."""
    variable = f"{PREFIX}METRICS_TEMPORALITY_PREFERENCE"
    preference = os.environ.get(variable, "").strip().lower()
    if lost := _SENT_AS_DELTAS.get(preference):
        yield warning(
            "metrics",
            f"{lost} are sent with delta temporality, which Prometheus drops by default",
            f"Unset {variable}, unless your backend asks for deltas.",
        )
    if "service.instance.id" in os.environ.get("OTEL_RESOURCE_ATTRIBUTES", ""):
        yield warning(
            "metrics",
            "programs that share a service.instance.id overwrite each other's totals",
            "Take it out of OTEL_RESOURCE_ATTRIBUTES, unless every process gets a new one.",
        )
    sampler = os.environ.get("OTEL_TRACES_SAMPLER", "").strip().lower()
    if sampler and not sampler.endswith("always_on"):
        yield warning(
            "traces",
            f"the sampler {sampler} can drop sends' spans, so their sum is less than the bill",
            "Unset OTEL_TRACES_SAMPLER, or add up the agent_spend.cost metric, which is whole.",
        )


def _alert_delay() -> Finding:
    """Report how late a session's alert can be, which the export interval mostly decides."""
    seconds = otlp.metric_interval(os.environ)
    if seconds == math.inf:
        text = f"{INTERVAL} is infinite, so none comes before the program exits"
        return warning("alerts", text, f"Set {INTERVAL}=5000.")
    interval, waits = seconds or _SDK_INTERVAL_SECONDS, _RULES_SECONDS + _GROUP_WAIT_SECONDS
    text = (
        f"up to {math.ceil(interval) + waits:,} s late for a session over its limit ({interval:g} s"
        f" between exports, {_RULES_SECONDS} s for the shipped rule, {_GROUP_WAIT_SECONDS} s in"
        " Alertmanager)"
    )
    own = otlp.OWN_INTERVAL_SECONDS
    ways = f"`agent-spend run`, configure() or {INTERVAL}={own * 1000:.0f}"
    return ok("alerts", text if seconds else f"{text}; up to {own + waits:g} s with {ways}")
