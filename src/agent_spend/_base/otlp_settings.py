"""Reads the `OTEL_*` variables of an export, alike for `run`, `configure()` and `doctor`.

No message quotes a variable that can hold a secret.
"""

import logging
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Literal, NamedTuple, Self
from urllib.parse import urlsplit

from opentelemetry.util.re import parse_env_headers

from agent_spend._base.guard import warn_once

Signal = Literal["traces", "metrics"]
PemFile = Literal["certificate", "client_certificate", "client_key"]

UNNAMED = "the endpoint"
PREFIX = "OTEL_EXPORTER_OTLP_"
INTERVAL = "OTEL_METRIC_EXPORT_INTERVAL"
OWN_INTERVAL_SECONDS = 5.0  # the SDK's minute would hide a runaway for that long

_COMPRESSIONS = ("none", "gzip", "deflate")
# What each protocol can carry as `name:value`. Its library refuses the rest, and quotes it.
_SENDABLE = {
    "grpc": re.compile(r"[0-9a-z_.-]+:[ -~]*"),
    "http": re.compile(r"[0-9a-z_.!#$%&'*+^`|~-]+:[\t -~\x80-\xff]*"),
}


class Ignored(NamedTuple):
    """A setting that the export goes ahead without."""

    text: str
    remedy: str
    is_header: bool = False


def exporter_names(signal: Signal, env: Mapping[str, str]) -> list[str]:
    """Return `otlp`, `console`, both or neither."""
    variable = f"OTEL_{signal.upper()}_EXPORTER"
    names = [name.strip().lower() for name in (env.get(variable) or "otlp").split(",")]
    if unknown := set(names) - {"otlp", "console", "none"}:
        raise ValueError(f"{variable} names {min(unknown)!r}; use otlp, console or none")
    disabled = env.get("OTEL_SDK_DISABLED", "").strip().lower() == "true"
    return [] if disabled or "none" in names else names


def is_wanted(signal: Signal, env: Mapping[str, str]) -> bool:
    """Say whether a command should use OTLP: an endpoint is set, or `otlp` is asked for by name."""
    asked = env.get(f"OTEL_{signal.upper()}_EXPORTER", "").lower()
    return bool(setting(signal, "ENDPOINT", env)) or "otlp" in asked


def protocol(signal: Signal, env: Mapping[str, str]) -> Literal["grpc", "http"]:
    """Return the protocol. The default is gRPC, as under `opentelemetry-instrument`."""
    chosen = setting(signal, "PROTOCOL", env).lower()
    if chosen not in ("", "grpc", "http/protobuf"):
        variable = variable_for(signal, "PROTOCOL", env)
        raise ValueError(f"{variable} is {chosen!r}; use grpc or http/protobuf")
    return "http" if chosen == "http/protobuf" else "grpc"


def variable_for(signal: Signal, name: str, env: Mapping[str, str]) -> str:
    """Name the variable that decides an OTLP setting: the signal's own, or else the shared one."""
    own = f"{PREFIX}{signal.upper()}_{name}"
    return own if env.get(own, "").strip() else PREFIX + name


def setting(signal: Signal, name: str, env: Mapping[str, str]) -> str:
    return env.get(variable_for(signal, name, env), "").strip()


def compression(signal: Signal, env: Mapping[str, str]) -> str:
    """Return the compression, or `none` in place of one that Python's exporters lack."""
    chosen = setting(signal, "COMPRESSION", env).lower()
    return chosen if chosen in _COMPRESSIONS else "none"


def headers(signal: Signal, env: Mapping[str, str]) -> Mapping[str, str]:
    """Return the well-formed headers. Raises `ValueError` if one cannot be sent."""
    found = _parse_headers(setting(signal, "HEADERS", env))
    chosen = protocol(signal, env)
    if not all(_SENDABLE[chosen].fullmatch(f"{name}:{value}") for name, value in found.items()):
        variable = variable_for(signal, "HEADERS", env)
        raise ValueError(f"{variable} holds a character that {chosen} does not allow in a header")
    return found


def _parse_headers(text: str) -> Mapping[str, str]:
    with malformed_headers_unlogged():
        return parse_env_headers(text, liberal=True)


@contextmanager
def malformed_headers_unlogged() -> Iterator[None]:
    """Keep the SDK's parser from logging a malformed header, which may hold a key."""

    def drop(_: logging.LogRecord) -> bool:
        return False

    parser = logging.getLogger("opentelemetry.util.re")
    parser.addFilter(drop)
    try:
        yield
    finally:
        parser.removeFilter(drop)


def metric_interval(env: Mapping[str, str]) -> float | None:
    """Return the seconds between metric exports, if they are set. Infinite is only at exit."""
    with suppress(ValueError):
        if (milliseconds := float(env.get(INTERVAL, ""))) > 0:
            return milliseconds / 1000
    return None


def ignored(signal: Signal, env: Mapping[str, str]) -> Iterator[Ignored]:
    """Yield the settings for this signal that are not followed."""
    if env.get("OTEL_CONFIG_FILE"):
        yield Ignored(
            "OTEL_CONFIG_FILE is not read by agent-spend, which follows the other OTEL_* variables",
            "Set those too, or start a Python program with opentelemetry-instrument.",
        )
    if signal == "metrics" and env.get(INTERVAL, "").strip() and not metric_interval(env):
        text = f"{INTERVAL} is {env[INTERVAL]!r}, and is ignored"
        yield Ignored(text, "Give a number of milliseconds, such as 5000.")
    if (chosen := setting(signal, "COMPRESSION", env).lower()) not in ("", *_COMPRESSIONS):
        variable = variable_for(signal, "COMPRESSION", env)
        text = f"{variable} is {chosen!r}, which is not supported, so exports are not compressed"
        yield Ignored(text, "Use gzip, deflate or none.")
    if setting(signal, "TIMEOUT", env) and not _timeout(signal, env):
        variable = variable_for(signal, "TIMEOUT", env)
        yield Ignored(
            f"{variable} is {env[variable]!r}, and is ignored", "Give a number of seconds."
        )
    entries = filter(str.strip, setting(signal, "HEADERS", env).split(","))
    if not all(map(_parse_headers, entries)):
        text = f"a malformed header in {variable_for(signal, 'HEADERS', env)} is left out"
        yield Ignored(text, "Write it as name=value,name=value, with no colon.", is_header=True)


def warn_of_ignored(signal: Signal, env: Mapping[str, str]) -> None:
    for text, remedy, _ in ignored(signal, env):
        warn_once(text, "%s. %s", text, remedy)


class Endpoint(NamedTuple):
    """Where one signal goes and how, by the `OTEL_EXPORTER_OTLP_*` variables."""

    signal: Signal
    protocol: str
    url: str
    headers: Mapping[str, str]
    timeout: float
    compression: str
    insecure: bool
    certificate: str | None
    client_certificate: str | None
    client_key: str | None

    @classmethod
    def of(cls, signal: Signal, env: Mapping[str, str]) -> Self:
        """Read a signal's variables as the SDK does, or raise a `ValueError` that names one."""
        read = partial(setting, signal, env=env)
        chosen = protocol(signal, env)
        endpoint = read("ENDPOINT") or f"http://localhost:{4317 if chosen == 'grpc' else 4318}"
        variable = variable_for(signal, "ENDPOINT", env)
        scheme = _scheme(endpoint, variable)
        if chosen == "http" and scheme not in ("http", "https"):
            raise ValueError(f"{variable} must begin with http:// or https://")
        if chosen == "http" and variable == f"{PREFIX}ENDPOINT":
            endpoint = f"{endpoint.removesuffix('/')}/v1/{signal}"
        insecure = read("INSECURE").lower() or str(scheme == "http").lower()
        return cls(
            signal,
            chosen,
            endpoint,
            headers(signal, env),
            _timeout(signal, env) or 10.0,
            compression(signal, env),
            insecure == "true" and scheme != "https",
            read("CERTIFICATE") or None,
            read("CLIENT_CERTIFICATE") or None,
            read("CLIENT_KEY") or None,
        )

    @property
    def uses_tls(self) -> bool:
        if self.protocol == "grpc":
            return not self.insecure
        return urlsplit(self.url).scheme == "https"

    @property
    def address(self) -> str:
        return address_of(self.url)

    def read(self, file: PemFile) -> bytes | None:
        """Read a file. The `ValueError` leaves out the path, where users sometimes put a key."""
        path: str | None = getattr(self, file)
        try:
            return Path(path).read_bytes() if path else None
        except OSError as error:
            variable = f"{PREFIX}{file.upper()}"
            raise ValueError(f"the file in {variable} cannot be read ({error.strerror})") from None


def _scheme(endpoint: str, variable: str) -> str:
    try:
        parts = urlsplit(endpoint)
        _ = parts.port  # no number, if a password holds a bare / ? or #
    except ValueError:  # the parser's message quotes the password
        raise ValueError(f"{variable} is not a URL") from None
    return parts.scheme


def _timeout(signal: Signal, env: Mapping[str, str]) -> float | None:
    with suppress(ValueError):
        if (seconds := float(setting(signal, "TIMEOUT", env))) > 0:
            return min(seconds, 3600)
    return None


def address_of(url: str) -> str:
    """Return an endpoint for a message, without the parts that can hold a secret."""
    if url.startswith("unix:"):
        return url
    authority, *rest = re.split("[/?#]", re.sub(r"^\w+://+", "", url), maxsplit=1)
    # A later @ may end a password that holds a bare slash, or be part of a key in the query.
    return UNNAMED if "@" in "".join(rest) else authority.rpartition("@")[2]
