"""Reads steps back from OpenCode's server, and makes it stop. Every call here blocks."""

import time
from base64 import b64encode
from collections.abc import Callable, Iterable, Mapping
from contextlib import AbstractContextManager, nullcontext
from email.utils import parsedate_to_datetime
from typing import Any, NamedTuple
from urllib.parse import quote, urlencode, urlsplit

from agent_spend._runtimes.opencode.history import CLOCK_SLACK, History, Window
from agent_spend._runtimes.opencode.messages import time_of
from agent_spend.plugin import Launch
from agent_spend.plugin.tools import Json, items, obj, text, usd, warn_once

_PAGE = 20
_ABORT_SECONDS = 3.0

Ask = Callable[[str, str, Mapping[str, str | int]], Any]
"""Makes a request from a method, a path and a query. It raises unless the request succeeds."""


class Server(NamedTuple):
    """Reaches one server, on connections that the caller knows how to open."""

    connect: Callable[[float], AbstractContextManager[Ask]]
    """It is given the seconds that all the requests may take together."""

    def read(self, session_id: str, window: Callable[[int], Window], seconds: float) -> History:
        """Read a session. `window` is given the clock's skew. A failure leaves what was read."""
        history = History(session_id, whole=True)
        try:
            with self.connect(seconds) as ask:
                _read(ask, history, window)
        except Exception:
            history.whole = False
        return history

    def abort(self, session_ids: Iterable[str]) -> None:
        try:
            with self.connect(_ABORT_SECONDS) as ask:
                for session_id in session_ids:
                    ask("POST", f"{_path(session_id)}/abort", {})
        except Exception as error:
            message = "OpenCode's server did not take the abort (%s), and may go on spending"
            warn_once("opencode abort", message, type(error).__name__)


def abort_attached(launch: Launch, session_ids: list[str]) -> None:
    """Stop the work of `opencode run --attach` on its server, and log in as the CLI does."""
    from urllib.request import Request, urlopen

    server = (launch.value("--attach") or "").rstrip("/")
    query = f"?{urlencode({'directory': folder})}" if (folder := launch.value("--dir")) else ""
    user = launch.value("--username", "-u") or launch.env.get("OPENCODE_SERVER_USERNAME")
    password = launch.value("--password", "-p") or launch.env.get("OPENCODE_SERVER_PASSWORD")
    login = b64encode(f"{user or 'opencode'}:{password}".encode()).decode()

    def ask(method: str, path: str, _: object) -> None:
        if urlsplit(server).scheme not in ("http", "https"):
            raise ValueError("not a server's address")
        request = Request(f"{server}{path}{query}", method=method)
        if password:
            request.add_unredirected_header("Authorization", f"Basic {login}")
        urlopen(request, timeout=_ABORT_SECONDS).close()

    Server(lambda _: nullcontext(ask)).abort(session_ids)


def _path(session_id: str) -> str:
    return f"/session/{quote(session_id, safe='')}"


def _read(ask: Ask, history: History, window_by_skew: Callable[[int], Window]) -> None:
    response = ask("GET", _path(history.session_id), {})
    session = obj(response.json())
    if (date := response.headers.get("date")) is not None:
        skew = round((parsedate_to_datetime(date).timestamp() + 0.5 - time.time()) * 1000)
        history.skew = skew if abs(skew) > CLOCK_SLACK else 0
    history.created, history.total = time_of(session) or 0, usd(session.get("cost"))
    window, queue = window_by_skew(history.skew), [history.session_id]
    while queue:
        if (member := queue.pop()) not in history.sessions:
            history.sessions.add(member)
            _read_messages(ask, history, member, window.of(member))
            for child in _objects(ask("GET", f"{_path(member)}/children", {})):
                if (child_id := text(child.get("id"))) is None:
                    raise ValueError("a session without an id")
                updated = time_of(child, "updated") or window.since
                if child_id in window.running or updated >= window.since:
                    queue.append(child_id)


def _read_messages(ask: Ask, history: History, session_id: str, since: int) -> None:
    """Read pages of messages, which come newest first."""
    params: dict[str, str | int] = {"limit": _PAGE}
    while True:
        response, oldest = ask("GET", f"{_path(session_id)}/message", params), None
        for message in reversed(_objects(response)):
            oldest = time_of(info := obj(message.get("info")))
            history.add_message(session_id, info, items(message.get("parts")))
        cursor = response.headers.get("x-next-cursor")
        if not cursor or (oldest is not None and oldest < since):
            return
        params = {"limit": _PAGE, "before": cursor}


def _objects(response: Any) -> list[Json]:
    if not isinstance(found := response.json(), list):
        raise ValueError("not a list")
    return list(map(obj, found))
