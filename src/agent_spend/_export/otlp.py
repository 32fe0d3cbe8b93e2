"""Builds OpenTelemetry's own OTLP exporters, and finds out why an export failed.

Only the library of the chosen protocol is loaded. What a server or a library says can quote a
secret, so only a `Failure`'s status is ever shown.
"""

import logging
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from importlib import import_module
from typing import Any

from agent_spend._base.otlp_settings import Endpoint, malformed_headers_unlogged

WEB_PAGE = "a web page answers"
_PACKAGE = "opentelemetry.exporter.otlp.proto"
_LOGGERS = "grpc.exporter", "http.trace_exporter", "http.metric_exporter"
_CREDENTIALS = re.compile(r"OTEL_PYTHON_EXPORTER_OTLP_\w*CREDENTIAL_PROVIDER")


@dataclass
class Failure:
    quiet: bool
    status: str = "the exporter failed"
    detail: str = ""


_failure: ContextVar[Failure | None] = ContextVar("agent_spend.export_failure", default=None)


@contextmanager
def failures(*, quiet: bool) -> Iterator[Failure]:
    """Record why an export in this block fails. If `quiet`, the exporter logs nothing."""
    token = _failure.set(failure := Failure(quiet))
    try:
        yield failure
    finally:
        _failure.reset(token)


def exporter(to: Endpoint, *, retry: bool) -> Any:
    """Build an exporter. Without `retry`, it tries again only if the collector is busy.

    Raises `ValueError` if gRPC's certificates cannot be read.
    """
    options: dict[str, Any] = {"headers": dict(to.headers), "timeout": to.timeout}
    has_credentials = any(map(_CREDENTIALS.fullmatch, os.environ))  # a plug-in of the user's
    if to.protocol == "grpc":
        if not retry:
            os.environ.setdefault("GRPC_VERBOSITY", "NONE")  # it would log to the child's stderr
        library = import_module("grpc")
        options["insecure"] = to.insecure
        if not (to.insecure or has_credentials):
            files = to.read("certificate"), to.read("client_key"), to.read("client_certificate")
            options["credentials"] = library.ssl_channel_credentials(*files)
        if not retry:
            options["retryable_error_codes"] = [library.StatusCode.RESOURCE_EXHAUSTED]
    else:
        library = import_module(f"{_PACKAGE}.http")
        options["session"] = None if has_credentials else _session(retry=retry)
    name = "NoCompression" if to.compression == "none" else to.compression.title()
    module, kind = ("trace", "Span") if to.signal == "traces" else ("metric", "Metric")
    make = getattr(
        import_module(f"{_PACKAGE}.{to.protocol}.{module}_exporter"), f"OTLP{kind}Exporter"
    )
    for logger in (logging.getLogger(f"{_PACKAGE}.{it}") for it in _LOGGERS):
        if _read_log not in logger.filters:
            logger.filters.insert(0, _read_log)  # ahead of the SDK's filter of repeats
    with malformed_headers_unlogged(), failures(quiet=not retry):
        return make(to.url, compression=library.Compression[name], **options)


def _session(*, retry: bool) -> Any:
    import requests

    class Session(requests.Session):
        def request(self, *args: Any, **options: Any) -> requests.Response:
            # Some servers refuse the empty body of doctor's export. This is one empty resource.
            options["data"] = options.get("data") or b"\x0a\x00"
            # Left on the session, our certificate would lose to REQUESTS_CA_BUNDLE.
            options.setdefault("verify", self.verify)
            try:
                return super().request(*args, **options)
            except (requests.ConnectionError, requests.Timeout) as error:
                _note(type(error).__name__, str(error))
                if retry:
                    raise
                raise requests.RequestException from None

    return secured(Session())


def secured(session: Any) -> Any:
    """Make an exporter's session keep its key, and fail on a redirect or a web page.

    The exporter would take both for success.
    """
    session.auth = session.auth or _log_in
    if _check_answer not in session.hooks["response"]:
        session.hooks["response"].append(_check_answer)
    return session


def _log_in(request: Any) -> Any:
    """Log in as `requests` does, except that ~/.netrc never replaces the header or the URL's."""
    from requests import auth, utils

    login = utils.get_auth_from_url(request.url)
    if not any(login) and "Authorization" not in request.headers:
        login = utils.get_netrc_auth(request.url) or login
    return auth.HTTPBasicAuth(*login)(request) if any(login) else request


def _check_answer(answer: Any, **_: Any) -> None:
    import requests

    if answer.status_code >= 400:
        _note(f"HTTP {answer.status_code}")
    elif answer.status_code >= 300:  # to follow it would hand our headers to whoever it names
        raise requests.RequestException(_note(_redirect(answer.status_code)))
    # Some frameworks label even an empty answer as HTML.
    elif "html" in answer.headers.get("Content-Type", "") and answer.content.lstrip()[:1] == b"<":
        raise requests.RequestException(_note(WEB_PAGE))


def _read_log(record: logging.LogRecord) -> bool:
    """Take a gRPC status from the exporter's log, the only place that has it."""
    if (failure := _failure.get()) is None:
        return True
    for argument in record.args or ():
        if type(argument).__name__ == "StatusCode":
            redirect = re.search(r"status: (3\d\d)\b", record.getMessage())  # from a proxy
            status = _redirect(redirect[1]) if redirect else getattr(argument, "name", "")
            _note(status, record.getMessage())
    return not failure.quiet


def _redirect(status: object) -> str:
    return f"HTTP {status}, a redirect, which is not followed"


def _note(status: str, detail: str = "") -> str:
    if (failure := _failure.get()) is not None:
        failure.status, failure.detail = status, detail
    return status
