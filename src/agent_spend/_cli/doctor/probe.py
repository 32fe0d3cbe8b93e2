"""Sends an endpoint an export that holds no span and no data point, and names what went wrong.

What a server or a library says can quote a secret, so only a `Fault` leaves this module.
"""

import threading
import time
from collections.abc import Sequence
from typing import Literal, NamedTuple
from urllib.parse import urlsplit

from opentelemetry.sdk.metrics.export import MetricsData, ResourceMetrics
from opentelemetry.sdk.resources import Resource

from agent_spend._base.otlp_settings import UNNAMED, Endpoint
from agent_spend._export import otlp

PATIENCE_SECONDS = 4.0

Kind = Literal[
    "refused",
    "host",
    "certificate",
    "silent",
    "denied",
    "path",
    "page",
    "redirect",
    "busy",
    "other",
]

_SIGNS: dict[Kind, tuple[str, ...]] = {
    "refused": ("refused",),
    "host": ("nameresolutionerror", "dns resolution", "errors resolving"),
    "certificate": ("certificate", "peer name", "hostname verification"),
    "silent": ("timed out",),
}
_STATUSES: dict[str, Kind] = {
    **dict.fromkeys(("HTTP 401", "HTTP 403", "UNAUTHENTICATED", "PERMISSION_DENIED"), "denied"),
    **dict.fromkeys(("HTTP 404", "HTTP 405", "UNIMPLEMENTED", "NOT_FOUND"), "path"),
    **dict.fromkeys(("HTTP 429", "HTTP 502", "HTTP 503", "HTTP 504"), "busy"),
    "RESOURCE_EXHAUSTED": "busy",
    "DEADLINE_EXCEEDED": "silent",
}


class Fault(NamedTuple):
    kind: Kind
    status: str | None = None


def probe(endpoints: Sequence[Endpoint]) -> list[Fault | None]:
    """Ask them all at once. Threads bound the wait: a library's timeout leaves out DNS."""
    faults: list[Fault | None] = [Fault("silent")] * len(endpoints)

    def ask(index: int, to: Endpoint) -> None:
        quick = to._replace(timeout=min(to.timeout, PATIENCE_SECONDS))
        try:
            faults[index] = _ask(quick)
        except (OSError, ValueError) as error:
            faults[index] = Fault(_kind(str(error)), type(error).__name__)

    threads = [threading.Thread(target=ask, args=it, daemon=True) for it in enumerate(endpoints)]
    for thread in threads:
        thread.start()
    deadline = time.monotonic() + PATIENCE_SECONDS + 1
    for thread in threads:
        thread.join(max(0, deadline - time.monotonic()))
    return list(faults)


def other_ways(to: Endpoint) -> list[Endpoint]:
    """Return the same port with the other protocol or TLS setting, and without credentials."""
    ways: list[Endpoint] = []
    if to.address == UNNAMED:
        return ways
    for protocol in ("grpc", "http"):
        for scheme in ("http", "https"):
            if (protocol, scheme) != (to.protocol, scheme_of(to)):
                path = urlsplit(to.url).path if protocol == to.protocol == "http" else None
                url = f"{scheme}://{host_and_port(to)}{path or f'/v1/{to.signal}'}"
                way = to._replace(protocol=protocol, url=url, insecure=scheme == "http")
                # The exporters would read a header that is left out from the variable.
                ways.append(way._replace(headers=dict.fromkeys(to.headers, "")))
    return ways


def scheme_of(to: Endpoint) -> str:
    return "https" if to.uses_tls else "http"


def host_and_port(to: Endpoint) -> str:
    if to.address == UNNAMED or ":" in to.address.rpartition("]")[2]:
        return to.address
    return f"{to.address}:{80 if to.protocol == scheme_of(to) == 'http' else 443}"


def _ask(to: Endpoint) -> Fault | None:
    exporter = otlp.exporter(to, retry=False)
    no_metrics = MetricsData([ResourceMetrics(Resource({}), [], "")])
    with otlp.failures(quiet=True) as failure:
        result = exporter.export([] if to.signal == "traces" else no_metrics)
        exporter.shutdown()
    if result.name == "SUCCESS":
        return None
    if failure.status == otlp.WEB_PAGE:
        return Fault("page")
    if "redirect" in failure.status:
        return Fault("redirect", failure.status.partition(",")[0])
    return Fault(_STATUSES.get(failure.status) or _kind(failure.detail), failure.status)


def _kind(message: str) -> Kind:
    said = message.lower()
    return next((kind for kind, signs in _SIGNS.items() if any(s in said for s in signs)), "other")
