"""Checks that the OTLP endpoints take an export, and names the usual mistakes."""

import os
import re
from collections.abc import Iterator, Sequence
from urllib.parse import urlsplit

from agent_spend._base.otlp_settings import Endpoint, variable_for
from agent_spend._cli.doctor.finding import Finding, ok, problem
from agent_spend._cli.doctor.probe import Fault, host_and_port, other_ways, probe, scheme_of

_PROTOCOLS = {"grpc": "grpc", "http": "http/protobuf"}
_USUAL_PORTS = {"grpc": 4317, "http": 4318}


def check(endpoints: Sequence[Endpoint]) -> Iterator[Finding]:
    outcomes = list(zip(endpoints, probe(endpoints), strict=True))
    ways = [way for to, fault in outcomes if _in_doubt(to, fault) for way in other_ways(to)]
    answering = {
        way.signal: way
        for way, fault in zip(ways, probe(ways), strict=True)
        if fault is None or fault.kind == "denied"
    }
    for to, fault in outcomes:
        where = f"{host_and_port(to)} ({_spoken(to)})"
        if fault is None:
            yield ok(to.signal, f"{where} accepts data")
        elif way := answering.get(to.signal):
            text = f"{host_and_port(to)} speaks {_spoken(way)}, but is sent {_spoken(to)}"
            yield problem(to.signal, text, _switch(to, way))
        else:
            what, remedy = _explain(to, fault)
            yield problem(to.signal, f"{where} {what}", remedy)


def _in_doubt(to: Endpoint, fault: Fault | None) -> bool:
    """Whether the port may speak something else. An HTTP 404 reaches gRPC as UNIMPLEMENTED."""
    kind = fault and fault.kind
    return kind in ("other", "silent") or (kind == "path" and to.protocol == "grpc")


def _spoken(to: Endpoint) -> str:
    return _PROTOCOLS[to.protocol] + (" with TLS" if scheme_of(to) == "https" else "")


def _variable(to: Endpoint, name: str) -> str:
    return variable_for(to.signal, name, os.environ)


def _switch(to: Endpoint, way: Endpoint) -> str:
    steps = []
    if way.protocol != to.protocol:
        steps.append(f"Set {_variable(to, 'PROTOCOL')}={_PROTOCOLS[way.protocol]}.")
    if scheme_of(way) != urlsplit(to.url).scheme:
        steps.append(f"Begin {_variable(to, 'ENDPOINT')} with {scheme_of(way)}://.")
    elif scheme_of(way) != scheme_of(to):
        steps.append(f"Unset {_variable(to, 'INSECURE')}.")
    return " ".join(steps)


def _explain(to: Endpoint, fault: Fault) -> tuple[str, str]:
    endpoint = _variable(to, "ENDPOINT")
    match fault.kind:
        case "refused":
            return "refuses the connection", _nobody_there(to, endpoint)
        case "silent":
            return "does not answer in time", _nobody_there(to, endpoint)
        case "host":
            return "is an unknown host", f"Check the name in {endpoint}."
        case "certificate":
            return (
                "fails on a certificate",
                f"Set {_variable(to, 'CERTIFICATE')} to the PEM file of the authority that signed"
                " the server's, and check the host's name and any client certificate.",
            )
        case "denied":
            return (
                f"denies access ({fault.status})",
                f"Put a valid key in {_variable(to, 'HEADERS')}, as name=value.",
            )
        case "path":
            return f"takes no {to.signal} ({fault.status})", _wrong_path(to, endpoint)
        case "page":
            return (
                "answers with a web page, and drops the data",
                f"Point {endpoint} at the OTLP receiver, not at a dashboard or a sign-in page.",
            )
        case "redirect":
            return (
                f"redirects ({fault.status}), which is not followed",
                f"Put the OTLP receiver's own address in {endpoint}. If a sign-in page is in the"
                f" way, put a valid key in {_variable(to, 'HEADERS')}.",
            )
        case "busy":
            return (
                f"cannot take data now ({fault.status})",
                "Look at the collector's log, its memory limit and any proxy in front of it.",
            )
    return (
        f"does not accept data ({fault.status})",
        f"Check that {endpoint} names an OTLP receiver, and look at the collector's log.",
    )


def _nobody_there(to: Endpoint, endpoint: str) -> str:
    if not os.environ.get(endpoint):
        return f"Set {endpoint} to your collector's address, or start one on this machine."
    usual = _USUAL_PORTS[to.protocol]
    if host_and_port(to).endswith((":4317", ":4318")) and f":{usual}" not in host_and_port(to):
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
