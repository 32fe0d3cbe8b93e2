"""Reads steps back from OpenCode's server, and makes it stop. Every call here blocks."""

import time
from base64 import b64encode
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext, suppress
from email.utils import parsedate_to_datetime
from typing import Any
from urllib.parse import quote, urlencode, urlsplit

from agent_spend._runtimes.opencode.history import CLOCK_SLACK, History
from agent_spend._runtimes.opencode.messages import Step, read_message_1, time_of
from agent_spend.plugin import Launch
from agent_spend.plugin.tools import Json, obj, text, usd, warn_once

SECONDS = 3.0
_PAGE = 20

Ask = Callable[[str, str, Mapping[str, str | int]], Any]
"""Makes a request from a method, a path and a query. It raises unless the request succeeds."""
Server = Callable[[float], AbstractContextManager[Ask]]
"""Connects to one server. It is given the seconds that all the requests may take together."""


def update(server: Server, history: History, seconds: float) -> History:
    """Read what is new in a session and its descendants. A failure leaves what was read."""
    with suppress(Exception), server(seconds) as ask:
        response = ask("GET", _path(history.session_id), {})
        session = obj(response.json())
        if (date := response.headers.get("date")) is not None:
            skew = round((parsedate_to_datetime(date).timestamp() + 0.5 - time.time()) * 1000)
            history.skew = skew if abs(skew) > CLOCK_SLACK else 0
        history.created, history.total = time_of(session) or 0, usd(session.get("cost"))
        since, family = max([history.start, *history.latest.values()]), [history.session_id]
        for member in family:  # it grows
            _read_messages(ask, history, member)
            for child in _objects(ask("GET", f"{_path(member)}/children", {})):
                if (key := text(child.get("id"))) is None:
                    raise ValueError("a session without an id")
                is_due = key in history.running or (time_of(child, "updated") or since) >= since
                if is_due and key not in family:
                    family.append(key)
        history.mark_read()
    return history


def abort(server: Server, history: History) -> None:
    """Stop the work on a session, and that of the subagents which were last seen running."""
    try:
        with server(SECONDS) as ask:
            for session_id in {history.session_id: 0, **history.running}:
                ask("POST", f"{_path(session_id)}/abort", {})
    except Exception as error:
        message = "OpenCode's server did not take the abort (%s), and may go on spending"
        warn_once("opencode abort", message, type(error).__name__)


def abort_attached(launch: Launch, history: History) -> None:
    """Stop the work of `opencode run --attach` on its server, and log in as the CLI does."""
    from urllib.request import Request, urlopen

    url = (launch.value("--attach") or "").rstrip("/")
    query = f"?{urlencode({'directory': folder})}" if (folder := launch.value("--dir")) else ""
    user = launch.value("--username", "-u") or launch.env.get("OPENCODE_SERVER_USERNAME")
    password = launch.value("--password", "-p") or launch.env.get("OPENCODE_SERVER_PASSWORD")
    login = b64encode(f"{user or 'opencode'}:{password}".encode()).decode()

    def ask(method: str, path: str, _: object) -> None:
        if urlsplit(url).scheme not in ("http", "https"):
            raise ValueError("not a server's address")
        request = Request(f"{url}{path}{query}", method=method)
        if password:
            request.add_unredirected_header("Authorization", f"Basic {login}")
        urlopen(request, timeout=SECONDS).close()

    abort(lambda _: nullcontext(ask), history)


def _path(session_id: str) -> str:
    return f"/session/{quote(session_id, safe='')}"


def _read_messages(ask: Ask, history: History, session_id: str) -> None:
    """Read pages of messages, which come newest first."""
    params: dict[str, str | int] = {"limit": _PAGE}
    while True:
        response = ask("GET", f"{_path(session_id)}/message", params)
        page = [read_message_1(session_id, message) for message in _objects(response)]
        for message in page:
            history.add(message or Step.damaged("", session_id, history.start))
        cursor = response.headers.get("x-next-cursor")
        if not cursor or (page and page[0] and page[0].created < history.start_of(session_id)):
            return
        params = {"limit": _PAGE, "before": cursor}


def _objects(response: Any) -> list[Json]:
    if not isinstance(found := response.json(), list):
        raise ValueError("not a list")
    return list(map(obj, found))
