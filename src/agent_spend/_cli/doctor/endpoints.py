"""Sends each OTLP endpoint an export that holds no data, and names the usual mistakes.

What a server or a library says can quote a secret, so a finding has only the kind of fault.
"""

import os
import re
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import product
from typing import Any, NamedTuple
from urllib.parse import urlsplit

from opentelemetry.sdk.metrics.export import MetricsData, ResourceMetrics
from opentelemetry.sdk.resources import Resource

from agent_spend._base.otlp_settings import UNNAMED, Endpoint, variable_for
from agent_spend._cli.doctor import Finding, ok, problem
from agent_spend._export import otlp

_PATIENCE_SECONDS = 4.0
_PROTOCOLS = {"grpc": "grpc", "http": "http/protobuf"}
_USUAL_PORTS = {"grpc": 4317, "http": 4318}

# For each kind of fault: a pattern for its status, or else for the error's text; what happens;
# and the remedy, in which a name in capitals stands for that OTEL_* variable.
_FAULTS = {
    "denied": (
        "^(HTTP 40[13]|UNAUTHENTICATED|PERMISSION_DENIED)$",
        "denies access ({})",
        "Put a valid key in {HEADERS}, as name=value.",
    ),
    "path": ("^(HTTP 40[45]|UNIMPLEMENTED|NOT_FOUND)$", "takes no {signal} ({})", ""),
    "busy": (
        "^(HTTP (429|50[234])|RESOURCE_EXHAUSTED)$",
        "cannot take data now ({})",
        "Look at the collector's log, its memory limit and any proxy in front of it.",
    ),
    "page": (
        f"^{re.escape(otlp.WEB_PAGE)}$",
        "answers with a web page, and drops the data",
        "Point {ENDPOINT} at the OTLP receiver, not at a dashboard or a sign-in page.",
    ),
    "redirect": (
        "^HTTP 3..,",
        "redirects ({}), which is not followed",
        "Put the OTLP receiver's own address in {ENDPOINT}. If a sign-in page is in the way, put a"
        " valid key in {HEADERS}.",
    ),
    "refused": ("refused", "refuses the connection", ""),
    "host": (
        "nameresolutionerror|dns resolution|errors resolving",
        "is an unknown host",
        "Check the name in {ENDPOINT}.",
    ),
    "certificate": (
        "certificate|peer name|hostname verification",
        "fails on a certificate",
        "Set {CERTIFICATE} to the PEM file of the authority that signed the server's, and check"
        " the host's name and any client certificate.",
    ),
    "silent": ("^DEADLINE_EXCEEDED$|timed out", "does not answer in time", ""),
    "other": (
        "(?!)",
        "does not accept data ({})",
        "Check that {ENDPOINT} names an OTLP receiver, and look at the collector's log.",
    ),
}


class Fault(NamedTuple):
    kind: str
    status: str = ""


def check(endpoints: Sequence[Endpoint]) -> Iterator[Finding]:
    outcomes = list(zip(endpoints, probe(endpoints), strict=True))
    ways = [way for to, fault in outcomes if _is_unclear(to, fault) for way in _other_ways(to)]
    answering = {
        way.signal: way
        for way, fault in zip(ways, probe(ways), strict=True)
        if fault is None or fault.kind == "denied"
    }
    for to, fault in outcomes:
        where = f"{_host_and_port(to)} ({_protocol(to)})"
        if fault is None:
            yield ok(to.signal, f"{where} accepts data")
        elif way := answering.get(to.signal):
            text = f"{_host_and_port(to)} speaks {_protocol(way)}, but is sent {_protocol(to)}"
            yield problem(to.signal, text, _switch(to, way))
        else:
            what, remedy = _explain(to, fault)
            yield problem(to.signal, f"{where} {what}", remedy)


def _is_unclear(to: Endpoint, fault: Fault | None) -> bool:
    """Say whether the port may speak another protocol."""
    kind = fault and fault.kind  # an HTTP 404 reaches gRPC as UNIMPLEMENTED
    return kind in ("other", "silent") or (kind == "path" and to.protocol == "grpc")


def _protocol(to: Endpoint) -> str:
    return _PROTOCOLS[to.protocol] + (" with TLS" if _scheme_of(to) == "https" else "")


def _variable(to: Endpoint, name: str) -> str:
    return variable_for(to.signal, name, os.environ)


def _switch(to: Endpoint, way: Endpoint) -> str:
    steps = []
    if way.protocol != to.protocol:
        steps.append(f"Set {_variable(to, 'PROTOCOL')}={_PROTOCOLS[way.protocol]}.")
    if _scheme_of(way) != urlsplit(to.url).scheme:
        steps.append(f"Begin {_variable(to, 'ENDPOINT')} with {_scheme_of(way)}://.")
    elif _scheme_of(way) != _scheme_of(to):
        steps.append(f"Unset {_variable(to, 'INSECURE')}.")
    return " ".join(steps)


def _explain(to: Endpoint, fault: Fault) -> tuple[str, str]:
    names = {name: _variable(to, name) for name in ("ENDPOINT", "HEADERS", "CERTIFICATE")}
    _, what, remedy = _FAULTS[fault.kind]
    advise = _wrong_path if fault.kind == "path" else _unreachable
    what = what.format(fault.status, signal=to.signal)
    return what, remedy.format(**names) or advise(to, names["ENDPOINT"])


def _unreachable(to: Endpoint, endpoint: str) -> str:
    if not os.environ.get(endpoint):
        return f"Set {endpoint} to your collector's address, or start one on this machine."
    usual = _USUAL_PORTS[to.protocol]
    if _host_and_port(to).endswith((":4317", ":4318")) and f":{usual}" not in _host_and_port(to):
        return (
            f"The usual port for {_PROTOCOLS[to.protocol]} is {usual}: change {endpoint} or"
            f" {_variable(to, 'PROTOCOL')}, and check that the collector is running."
        )
    return f"Start the collector, or correct {endpoint}. Check any firewall or proxy on the way."


def _wrong_path(to: Endpoint, endpoint: str) -> str:
    path = urlsplit(to.url).path
    if to.protocol == "http" and not path.endswith(f"/v1/{to.signal}"):
        return f"{endpoint} is used as it stands: end it with /v1/{to.signal}."
    if to.protocol == "http" and re.search("/v1/(traces|metrics|logs)/v1/", path):
        return f"/v1/{to.signal} is added to {endpoint}: take /v1/ and what follows off its end."
    return (
        f"Check {endpoint}, and that the collector has a {to.signal} pipeline. Jaeger takes only"
        " traces and Prometheus only metrics; a Collector in front of them takes both."
    )


def probe(endpoints: Sequence[Endpoint]) -> list[Fault | None]:
    """Ask all endpoints at once. Threads limit the wait, since a timeout leaves out DNS."""
    faults: list[Fault | None] = [Fault("silent")] * len(endpoints)

    @contextmanager
    def noting_errors(index: int) -> Iterator[None]:
        try:
            yield
        except (OSError, ValueError) as error:
            faults[index] = _fault(type(error).__name__, str(error))

    def ask(index: int, exporter: Any) -> None:
        with noting_errors(index):
            faults[index] = _ask(endpoints[index], exporter)

    threads = []
    for index, to in enumerate(endpoints):
        with noting_errors(index):  # before the clock starts, since a library can load slowly
            brief = to._replace(timeout=min(to.timeout, _PATIENCE_SECONDS))
            args = index, otlp.exporter(brief, retry=False)
            threads.append(threading.Thread(target=ask, args=args, daemon=True))
    for thread in threads:
        thread.start()
    deadline = time.monotonic() + _PATIENCE_SECONDS + 1
    for thread in threads:
        thread.join(max(0, deadline - time.monotonic()))
    return list(faults)


def _other_ways(to: Endpoint) -> Iterator[Endpoint]:
    """Yield the same port with the other protocol or TLS setting, and without credentials."""
    for protocol, scheme in product(_PROTOCOLS, ("http", "https")):
        if (protocol, scheme) != (to.protocol, _scheme_of(to)) and to.address != UNNAMED:
            path = urlsplit(to.url).path if protocol == to.protocol == "http" else None
            url = f"{scheme}://{_host_and_port(to)}{path or f'/v1/{to.signal}'}"
            # The exporters would read a header that is left out from the variable.
            way = to._replace(protocol=protocol, headers=dict.fromkeys(to.headers, ""))
            yield way._replace(url=url, insecure=scheme == "http")


def _scheme_of(to: Endpoint) -> str:
    return "https" if to.uses_tls else "http"


def _host_and_port(to: Endpoint) -> str:
    if to.address == UNNAMED or ":" in to.address.rpartition("]")[2]:
        return to.address
    return f"{to.address}:{80 if to.protocol == _scheme_of(to) == 'http' else 443}"


def _ask(to: Endpoint, exporter: Any) -> Fault | None:
    no_metrics = MetricsData([ResourceMetrics(Resource({}), [], "")])
    with otlp.failures(quiet=True) as failure:
        result = exporter.export([] if to.signal == "traces" else no_metrics)
        exporter.shutdown()
    return None if result.name == "SUCCESS" else _fault(failure.status, failure.detail)


def _fault(status: str, detail: str) -> Fault:
    kinds = (k for it in (status, detail) for k in _FAULTS if re.search(_FAULTS[k][0], it, re.I))
    return Fault(next(kinds, "other"), status.partition(",")[0])
