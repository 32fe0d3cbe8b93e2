"""A loopback server in the place of Slack."""

import json
import threading
from contextlib import contextmanager
from http.server import ThreadingHTTPServer

from harness.providers.base import JsonHandler

SECRET = "T0-secret"


class Handler(JsonHandler):
    def do_POST(self):
        text = json.loads(self.rfile.read(int(self.headers["Content-Length"])))["text"]
        self.server.answering.wait(30)
        status = self.server.statuses.pop(0) if self.server.statuses else 200
        if status == 200:
            self.server.texts.append(text)
        self.send_response(status)
        self.send_header("Location", "/elsewhere")
        self.send_header("Content-Length", "0")
        self.end_headers()


@contextmanager
def slack_server():
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.texts, server.statuses, server.answering = [], [], threading.Event()
        server.answering.set()
        server.url = f"http://127.0.0.1:{server.server_port}/{SECRET}"
        threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
        yield server
        server.shutdown()
