"""Sends each OTLP endpoint an export that holds no data, and names the usual mistakes.

What a server or a library says can quote a secret, so a finding has only the kind of failure.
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

_TIMEOUT_SECONDS = 4.0
_PROTOCOLS = {"grpc": "grpc", "http": "http/protobuf"}
_USUAL_PORTS = {"grpc": 4317, "http": 4318}

# For each kind of failure: a pattern for its status, or else for the error's text; what happens;
# and the remedy, in which a name in capitals stands for that OTEL_* variable.
_FAILURES = {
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


class ProbeFailure(NamedTuple):
    kind: str
    status: str = ""


def check(endpoints: Sequence[Endpoint]) -> Iterator[Finding]:
    outcomes = list(zip(endpoints, probe(endpoints), strict=True))
    doubtful = (endpoint for endpoint, it in outcomes if _may_be_wrong_protocol(endpoint, it))
    variants = [variant for endpoint in doubtful for variant in _variants(endpoint)]
    answering = {
        variant.signal: variant
        for variant, failure in zip(variants, probe(variants), strict=True)
        if failure is None or failure.kind == "denied"
    }
    for endpoint, failure in outcomes:
        address, protocol = _host_and_port(endpoint), _protocol(endpoint)
        if failure is None:
            yield ok(endpoint.signal, f"{address} ({protocol}) accepts data")
        elif variant := answering.get(endpoint.signal):
            text = f"{address} speaks {_protocol(variant)}, but is sent {protocol}"
            yield problem(endpoint.signal, text, _advise_switch(endpoint, variant))
        else:
            what, remedy = _explain(endpoint, failure)
            yield problem(endpoint.signal, f"{address} ({protocol}) {what}", remedy)


def _may_be_wrong_protocol(endpoint: Endpoint, failure: ProbeFailure | None) -> bool:
    """Return whether the failure may mean that the port speaks another protocol."""
    kind = failure and failure.kind  # an HTTP 404 reaches gRPC as UNIMPLEMENTED
    return kind in ("other", "silent") or (kind == "path" and endpoint.protocol == "grpc")


def _protocol(endpoint: Endpoint) -> str:
    return _PROTOCOLS[endpoint.protocol] + (" with TLS" if _scheme_of(endpoint) == "https" else "")


def _variable(endpoint: Endpoint, name: str) -> str:
    return variable_for(endpoint.signal, name, os.environ)


def _advise_switch(endpoint: Endpoint, variant: Endpoint) -> str:
    steps = []
    if variant.protocol != endpoint.protocol:
        steps.append(f"Set {_variable(endpoint, 'PROTOCOL')}={_PROTOCOLS[variant.protocol]}.")
    if _scheme_of(variant) != urlsplit(endpoint.url).scheme:
        steps.append(f"Begin {_variable(endpoint, 'ENDPOINT')} with {_scheme_of(variant)}://.")
    elif _scheme_of(variant) != _scheme_of(endpoint):
        steps.append(f"Unset {_variable(endpoint, 'INSECURE')}.")
    return " ".join(steps)


def _explain(endpoint: Endpoint, failure: ProbeFailure) -> tuple[str, str]:
    names = {name: _variable(endpoint, name) for name in ("ENDPOINT", "HEADERS", "CERTIFICATE")}
    _, what, remedy = _FAILURES[failure.kind]
    advise = _advise_wrong_path if failure.kind == "path" else _advise_unreachable
    what = what.format(failure.status, signal=endpoint.signal)
    return what, remedy.format(**names) or advise(endpoint, names["ENDPOINT"])


def _advise_unreachable(endpoint: Endpoint, variable: str) -> str:
    if not os.environ.get(variable):
        return f"Set {variable} to your collector's address, or start one on this machine."
    address, usual = _host_and_port(endpoint), _USUAL_PORTS[endpoint.protocol]
    if address.endswith((":4317", ":4318")) and f":{usual}" not in address:
        return (
            f"The usual port for {_PROTOCOLS[endpoint.protocol]} is {usual}: change {variable} or"
            f" {_variable(endpoint, 'PROTOCOL')}, and check that the collector is running."
        )
    return f"Start the collector, or correct {variable}. Check any firewall or proxy on the way."


def _advise_wrong_path(endpoint: Endpoint, variable: str) -> str:
    path, signal = urlsplit(endpoint.url).path, endpoint.signal
    if endpoint.protocol == "http" and not path.endswith(f"/v1/{signal}"):
        return f"{variable} is used as it stands: end it with /v1/{signal}."
    if endpoint.protocol == "http" and re.search("/v1/(traces|metrics|logs)/v1/", path):
        return f"/v1/{signal} is added to {variable}: take /v1/ and what follows off its end."
    return (
        f"Check {variable}, and that the collector has a {signal} pipeline. Jaeger takes only"
        " traces and Prometheus only metrics; a Collector in front of them takes both."
    )


def probe(endpoints: Sequence[Endpoint]) -> list[ProbeFailure | None]:
    """Try all endpoints at once. This uses threads, because timeouts do not cover DNS lookups."""
    failures: list[ProbeFailure | None] = [ProbeFailure("silent")] * len(endpoints)

    @contextmanager
    def noting_errors(index: int) -> Iterator[None]:
        try:
            yield
        except (OSError, ValueError) as error:
            failures[index] = _classify(type(error).__name__, str(error))

    def ask(index: int, exporter: Any) -> None:
        with noting_errors(index):
            failures[index] = _export_nothing(endpoints[index], exporter)

    threads = []
    for index, endpoint in enumerate(endpoints):
        with noting_errors(index):  # before the clock starts, since a library can load slowly
            brief = endpoint._replace(timeout=min(endpoint.timeout, _TIMEOUT_SECONDS))
            args = index, otlp.exporter(brief, retry=False)
            threads.append(threading.Thread(target=ask, args=args, daemon=True))
    for thread in threads:
        thread.start()
    deadline = time.monotonic() + _TIMEOUT_SECONDS + 1
    for thread in threads:
        thread.join(max(0, deadline - time.monotonic()))
    return list(failures)


def _variants(endpoint: Endpoint) -> Iterator[Endpoint]:
    """Yield the same port with the other protocol or TLS setting, and without credentials."""
    if endpoint.address == UNNAMED:
        return
    # If the headers were left out and not emptied, the exporter would read them from `OTEL_*`.
    anonymous = endpoint._replace(headers=dict.fromkeys(endpoint.headers, ""))
    for protocol, scheme in product(_PROTOCOLS, ("http", "https")):
        if (protocol, scheme) != (endpoint.protocol, _scheme_of(endpoint)):
            path = urlsplit(endpoint.url).path if protocol == endpoint.protocol == "http" else None
            url = f"{scheme}://{_host_and_port(endpoint)}{path or f'/v1/{endpoint.signal}'}"
            yield anonymous._replace(protocol=protocol, url=url, insecure=scheme == "http")


def _scheme_of(endpoint: Endpoint) -> str:
    return "https" if endpoint.uses_tls else "http"


def _host_and_port(endpoint: Endpoint) -> str:
    if endpoint.address == UNNAMED or ":" in endpoint.address.rpartition("]")[2]:
        return endpoint.address
    port = 80 if endpoint.protocol == _scheme_of(endpoint) == "http" else 443
    return f"{endpoint.address}:{port}"


def _export_nothing(endpoint: Endpoint, exporter: Any) -> ProbeFailure | None:
    no_metrics = MetricsData([ResourceMetrics(Resource({}), [], "")])
    with otlp.failures(quiet=True) as failure:
        result = exporter.export([] if endpoint.signal == "traces" else no_metrics)
        exporter.shutdown()
    return None if result.name == "SUCCESS" else _classify(failure.status, failure.detail)


def _classify(status: str, detail: str) -> ProbeFailure:
    for text in status, detail:
        for kind, (pattern, _, _) in _FAILURES.items():
            if re.search(pattern, text, re.IGNORECASE):
                return ProbeFailure(kind, status.partition(",")[0])
    return ProbeFailure("other", status.partition(",")[0])
