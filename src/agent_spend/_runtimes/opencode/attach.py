"""Stops the work of `opencode run --attach`, which a server does and no signal to the CLI ends."""

from base64 import b64encode
from urllib.parse import urlencode, urlsplit
from urllib.request import Request, urlopen

from agent_spend._contract.runtime import Launch
from agent_spend._runtimes.opencode.server import could_not_abort, path_of

_SECONDS = 3.0


def abort(launch: Launch, session_ids: list[str]) -> None:
    """It goes to the server that the command names, and logs in as the CLI does."""
    server = (launch.value("--attach") or "").rstrip("/")
    query = f"?{urlencode({'directory': folder})}" if (folder := launch.value("--dir")) else ""
    user = launch.value("--username", "-u") or launch.env.get("OPENCODE_SERVER_USERNAME")
    password = launch.value("--password", "-p") or launch.env.get("OPENCODE_SERVER_PASSWORD")
    login = b64encode(f"{user or 'opencode'}:{password}".encode()).decode()
    try:
        if urlsplit(server).scheme not in ("http", "https"):
            raise ValueError("not a server's address")
        for session_id in session_ids:
            request = Request(f"{server}{path_of(session_id)}/abort{query}", method="POST")
            if password:
                request.add_unredirected_header("Authorization", f"Basic {login}")
            urlopen(request, timeout=_SECONDS).close()
    except Exception as error:
        could_not_abort(error)
