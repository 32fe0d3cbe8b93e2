"""The real PyPI client, against recordings of the server."""

import asyncio
import json
import random
import threading
import time
from contextlib import ExitStack, suppress
from functools import partial
from http.server import BaseHTTPRequestHandler
from socketserver import ThreadingTCPServer, ThreadingUnixStreamServer
from tempfile import TemporaryDirectory

import anyio
import httpx
import opencode_ai
import pytest
from opentelemetry import trace

import agent_spend
from agent_spend.plugin import Decoder, Ended, SendInfo, connect
from harness.ports import reserved_port
from harness.recordings import case
from tests.exported import TOLERANCE, restart, run_out_of_time
from tests.fuzz import mutate
from tests.opencode.stand_ins import Server, revealed_usd, write_database

MODEL = {"model_id": "gpt-5.5", "provider_id": "openai"}
PARTS = [{"type": "text", "text": "a secret"}]
REASONS = {
    "serve-chat": [None] * 5,
    "serve-client-timeout": [None, "no_result"],
    "serve-error-abort": [None, "cut_request", "cut_request", None],
    "serve-fork-summarize-revert": [None] * 4,
}


class Replay:
    """A recorded server, whose clock the process follows, `skew` milliseconds behind."""

    def __init__(self, monkeypatch, name, skew=0):
        self.server = Server(recorded := case("opencode", name))
        run = recorded.meta["invocations"][0]
        self.calls = [c for c in run["sends"] if c["call"].startswith(("chat", "summarize"))]
        self.bills = [
            revealed_usd(r for r in run["billed"] if r["n"] in call["requests"])
            for call in self.calls
        ]
        self.ends = [self._end(call) for call in self.calls]
        monkeypatch.setattr(time, "time_ns", lambda: (self.server.now - skew) * 10**6)
        monkeypatch.setattr(time, "time", lambda: (self.server.now - skew) / 1000)

    @staticmethod
    def _end(call):
        times = [call["session_after"]["time"]["updated"]]
        with suppress(TypeError, KeyError):
            times.append(call["outcome"]["body"]["info"]["time"]["completed"])
        return max(times) + 20

    def client(self, kind=opencode_ai.Opencode, handler=None, **options):
        http = httpx.Client if kind is opencode_ai.Opencode else httpx.AsyncClient
        transport = httpx.MockTransport(handler or self.server)
        options = {"base_url": "http://127.0.0.1", "max_retries": 0} | options
        return kind(http_client=http(transport=transport), **options)

    def async_client(self, post):
        """`post` is a coroutine function. Readings come from another thread, and cannot await."""

        def handler(request):
            return post(request) if request.method == "POST" else self.server(request)

        return self.client(opencode_ai.AsyncOpencode, handler)

    def answer(self, number, request):
        self.server.now = self.ends[number]
        outcome = self.calls[number]["outcome"]
        if outcome is not True and "raised" in outcome:
            raise httpx.ReadTimeout("timed out")
        body = json.dumps(True if outcome is True else outcome["body"]).encode()
        headers = {"content-type": "application/json"}
        return httpx.Response(200, stream=httpx.ByteStream(body), headers=headers)

    def call(self, number, sessions, **options):
        call = self.calls[number]
        self.server.now = max(self.server.now, self.ends[number - 1] if number else 0) + 1
        self.server.on_post = partial(self.answer, number)
        session_id = call["session_after"]["id"]
        if call["call"] == "summarize":
            return sessions.summarize(session_id, **MODEL, **options)
        return sessions.chat(session_id, parts=PARTS, **MODEL, **options)

    def store(self, home):
        server = self.server
        write_database(home, [(s, server.stored(key)) for key, s in server.sessions.items()])


@pytest.fixture
def chat(monkeypatch):
    return Replay(monkeypatch, "serve-chat")


def plain(replay, number):
    replay.call(number, replay.client().session)


def raw(replay, number):
    assert replay.call(number, replay.client().session.with_raw_response).json()


def streaming(replay, number):
    with replay.call(number, replay.client().with_streaming_response.session) as response:
        assert not response.is_closed
        assert json.loads(b"".join(response.iter_bytes()))


def on_loop(backend, replay, number):
    async def main():
        await replay.call(number, replay.client(opencode_ai.AsyncOpencode).session)

    anyio.run(main, backend=backend)


def async_streaming(replay, number):
    async def main():
        sessions = replay.client(opencode_ai.AsyncOpencode).session.with_streaming_response
        async with replay.call(number, sessions) as response:
            assert await response.json()

    asyncio.run(main())


WAYS = {
    "plain": plain,
    "raw": raw,
    "streaming": streaming,
    "asyncio": partial(on_loop, "asyncio"),
    "trio": partial(on_loop, "trio"),
    "async-streaming": async_streaming,
}


def check_all_calls(exported, replay, way, name):
    for number in range(len(replay.calls)):
        with suppress(opencode_ai.APITimeoutError):
            way(replay, number)
    assert exported.reasons == REASONS[name]
    for cost, reason, bill in zip(exported.costs, exported.reasons, replay.bills, strict=True):
        assert (cost or 0) <= bill + TOLERANCE if reason else cost == pytest.approx(bill)


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("name", REASONS)
def test_each_send_equals_its_bill_or_says_why_not(exported, monkeypatch, name, way):
    check_all_calls(exported, Replay(monkeypatch, name), WAYS[way], name)


@pytest.mark.parametrize("skew", [-3_600_000, -1500, -40, 40, 1500, 3_600_000])
def test_the_servers_clock_may_differ_and_the_ledger_be_empty(exported, monkeypatch, skew):
    monkeypatch.setenv("AGENT_SPEND_LEDGER", "memory")

    def afresh(replay, number):
        restart()
        plain(replay, number)

    check_all_calls(exported, Replay(monkeypatch, "serve-chat", skew), afresh, "serve-chat")


def test_errors_and_aborts_come_as_http_200(exported, monkeypatch):
    check_all_calls(exported, Replay(monkeypatch, "serve-error-abort"), plain, "serve-error-abort")
    assert exported.outcomes == ["failed", "cancelled", "cancelled", "passed"]
    assert exported.costs == [0.007243, 0.015759, None, 0.028608]
    assert not any(word in span.to_json() for span in exported.sends for word in ("secret", "scri"))


@pytest.mark.parametrize("skew", [0, -1000])
def test_steps_before_an_automatic_compaction_count(exported, monkeypatch, skew):
    replay = Replay(monkeypatch, "serve-chat", skew - 500 * bool(skew))
    export, server = case("opencode", "run-auto-compaction").json("export-1.json"), replay.server
    server.sessions = {export["info"]["id"]: export["info"]}
    server.messages = {
        m["info"]["id"]: {"info": m["info"], "parts": dict(enumerate(m["parts"]))}
        for m in export["messages"]
    }
    server.now = export["info"]["time"]["created"]
    replay.calls = [
        {
            "call": "chat",
            "session_after": export["info"],
            "outcome": {"body": export["messages"][-1]},
        }
    ]
    replay.ends = [export["info"]["time"]["updated"]]
    plain(replay, 0)
    assert (exported.costs, exported.reasons) == ([9.180036], [None])


def test_work_after_a_timeout_is_recorded_once_and_not_on_the_next_send(exported, monkeypatch):
    replay = Replay(monkeypatch, "serve-client-timeout")
    plain(replay, 0)
    with agent_spend.labels(team="a"), pytest.raises(opencode_ai.APITimeoutError):
        plain(replay, 1)
    restart()
    replay.server.now += 60_000
    replay.server.on_post = lambda request: httpx.Response(200, json=True)
    for _ in range(2):
        replay.client().session.summarize(replay.calls[0]["session_after"]["id"], **MODEL)
    late = [
        span.attributes for span in exported.sends if "agent_spend.unprompted" in span.attributes
    ]
    assert [(found["agent_spend.cost.usd"], found["team"]) for found in late] == [(0.047287, "a")]
    assert exported.total("agent_spend.cost") == pytest.approx(0.05453)


def test_late_work_is_recorded_once_if_sigterm_cuts_short_the_next_send(exported, monkeypatch):
    def cut_short(request):
        if request.method == "POST":
            run_out_of_time()
        return replay.server(request)

    replay = Replay(monkeypatch, "serve-client-timeout")
    plain(replay, 0)
    with pytest.raises(opencode_ai.APITimeoutError):
        plain(replay, 1)
    replay.server.now += 60_000
    replay.server.on_post = lambda request: httpx.Response(200, json=True)
    for client in replay.client(handler=cut_short), replay.client():
        client.session.summarize(replay.calls[0]["session_after"]["id"], **MODEL)
    assert "process_exit" in exported.values("error.type")
    assert exported.total("agent_spend.cost") == pytest.approx(0.05453)


def test_overlapping_prompts_share_one_turn(exported, chat):
    async def main():
        both = asyncio.Barrier(2)

        async def post(request):
            await both.wait()
            return chat.answer(1, request)

        sessions = chat.async_client(post).session
        await asyncio.gather(chat.call(0, sessions), chat.call(0, sessions))

    asyncio.run(main())
    assert sorted(exported.costs) == [0, 0.071602]
    assert exported.reasons == [None, None]


def test_reading_back_uses_the_callers_settings_and_only_reads(exported, chat):
    client = chat.client(default_headers={"authorization": "Basic x"}, max_retries=2)
    options = {"extra_query": {"directory": "/p"}, "extra_headers": {"x-team": "a"}}
    reply = chat.call(0, client.session, **options)
    assert reply.info["cost"] == 0.011496
    readings = [request for request in chat.server.requests if request.method == "GET"]
    assert len(readings) == len(chat.server.requests) - 1 > 0
    for request in readings:
        assert (request.headers["authorization"], request.headers["x-team"]) == ("Basic x", "a")
        assert request.url.params["directory"] == "/p"
        assert request.extensions["timeout"]["read"] <= 3


@pytest.mark.parametrize("stored", [False, True])
def test_a_server_that_cannot_be_read_back(exported, chat, tmp_path, stored):
    def unreachable(request):
        raise httpx.ConnectError("gone")

    def handler(request):
        response = chat.server(request)
        if stored:
            chat.store(tmp_path)
        return response

    chat.server.on_get = unreachable
    chat.call(2, chat.client(handler=handler, max_retries=2).session)
    assert {r.headers.get("x-stainless-retry-count", "0") for r in chat.server.requests} == {"0"}
    expected = ([0.14029], [None]) if stored else ([0.041547], ["no_usage"])
    assert (exported.costs, exported.reasons) == expected


@pytest.mark.parametrize(
    ("status", "cost", "reason"), [(404, 0, None), (500, 0, None), (504, None, "no_result")]
)
def test_an_http_error(exported, chat, status, cost, reason):
    chat.server.on_post = lambda request: httpx.Response(status, json={"message": "a secret"})
    with pytest.raises(opencode_ai.APIStatusError):
        chat.client().session.chat(next(iter(chat.server.sessions)), parts=PARTS, **MODEL)
    assert (exported.costs, exported.reasons, exported.outcomes) == ([cost], [reason], ["failed"])


def test_a_cancelled_task_keeps_its_finished_steps(exported, chat, tmp_path):
    async def main():
        async def post(request):
            chat.server.now = 1798216742210  # in the third step
            chat.store(tmp_path)
            asyncio.current_task().cancel()
            await asyncio.Event().wait()

        with agent_spend.phase("work"):
            await chat.call(1, chat.async_client(post).session)

    with pytest.raises(asyncio.CancelledError):
        asyncio.run(main())
    assert (exported.costs, exported.outcomes) == ([0.035791], ["cancelled"])
    assert exported.phases[0].attributes["agent_spend.phase.cost.usd"] == 0.035791


@pytest.mark.parametrize("way", ["plain", "asyncio"])
def test_a_refused_send_never_reaches_the_server(exported, chat, way):
    with agent_spend.budget(max_sends=0), pytest.raises(agent_spend.BudgetExceeded):
        WAYS[way](chat, 0)
    assert not chat.server.requests
    with agent_spend.phase("work"):
        WAYS[way](chat, 0)
    assert [span.parent for span in exported.sends] == [exported.phases[0].context]
    assert not trace.get_current_span().is_recording()


def test_an_accessor_made_before_instrumenting_and_a_stop_mid_send(exported, chat):
    agent_spend.uninstrument()

    def handler(request):
        agent_spend.uninstrument()
        return chat.server(request)

    sessions = chat.client(handler=handler).session.with_raw_response
    agent_spend.instrument(tracer_provider=exported.tracer_provider)
    chat.call(1, sessions)
    chat.call(2, sessions)
    assert exported.costs == [0.060106]


def test_an_old_copy_of_the_session_does_not_stand_in_for_its_server(exported, chat, tmp_path):
    chat.store(tmp_path)
    chat.server.on_get = lambda request: httpx.Response(403)
    plain(chat, 2)
    assert (exported.costs, exported.reasons) == ([0.041547], ["no_usage"])


def test_a_missing_private_name_warns_once_and_the_program_goes_on(
    exported, chat, caplog, monkeypatch
):
    agent_spend.uninstrument()
    monkeypatch.delattr("opencode_ai._base_client.AsyncAPIClient.request")
    for _ in range(2):
        agent_spend.instrument(tracer_provider=exported.tracer_provider)
    assert chat.call(0, chat.client().session).info["cost"] == 0.011496
    [warning] = [r.getMessage() for r in caplog.records if r.name == "agent_spend"]
    assert "opencode is not metered: opencode-ai 0." in warning
    assert exported.sends == []


def test_a_client_with_other_request_options_is_left_alone(exported, chat, caplog):
    with pytest.raises(AttributeError, match="headers"):  # the client's own complaint
        chat.client().request(object, object())
    assert "opencode-ai 0.1.0a36 has no request option 'method'" in caplog.text


@pytest.mark.slow
@pytest.mark.parametrize("name", REASONS)
def test_damaged_answers(exported, monkeypatch, name):
    rng, made = random.Random(name), 0

    def damaged(request):
        response = replay.server(request)
        body = json.dumps((mutate([json.loads(response.read())], rng, 2) or [None])[0])
        headers = {**response.headers, "content-length": str(len(body))}
        if request.method == "GET" and rng.random() < 0.1:
            body, headers["date"] = body[:-3], "soon"
        return httpx.Response(200, content=body, headers=headers)

    for _ in range(15):
        replay = Replay(monkeypatch, name)
        for number in range(len(replay.calls)):
            made += 1
            with suppress(opencode_ai.APITimeoutError):
                replay.call(number, replay.client(handler=damaged).session.with_raw_response)
    assert exported.values("agent_spend.unprompted").count(None) == made
    assert all(0 <= (cost or 0) < 1 for cost in exported.costs)


def test_nothing_is_read_on_the_callers_thread(exported, chat):
    readers = set()

    def handler(request):
        if request.method == "GET":
            readers.add(threading.current_thread())
        return chat.server(request)

    async def main():
        await chat.call(1, chat.client(opencode_ai.AsyncOpencode, handler).session)

    asyncio.run(main())
    assert exported.costs == [0.060106]
    assert threading.current_thread() not in readers


def test_a_session_whose_server_hangs_holds_up_no_other(exported, chat):
    hanging, released = threading.Event(), threading.Event()

    def hung(request):
        if request.method == "GET":
            hanging.set()
            released.wait()
        return httpx.Response(200, json=True)

    summarize = chat.client(handler=hung).session.summarize
    stuck = threading.Thread(target=summarize, args=["ses_other"], kwargs=MODEL)
    stuck.start()
    try:
        assert hanging.wait(60)
        plain(chat, 1)
        assert [s.attributes["agent_spend.cost.usd"] for s in exported.spans_so_far] == [0.060106]
    finally:
        released.set()
        stuck.join()


@pytest.mark.parametrize("kind", [opencode_ai.Opencode, opencode_ai.AsyncOpencode])
@pytest.mark.parametrize("route", ["socket", "proxy"])
def test_readings_take_the_clients_route_and_login(exported, chat, kind, route):
    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.rfile.read(int(self.headers.get("content-length", 0)))
            logins.add((self.headers["authorization"], self.headers["proxy-authorization"]))
            url = httpx.URL("http://127.0.0.1").join(self.path)
            answer = chat.server(httpx.Request(self.command, url))
            head = "".join(f"{name}: {value}\r\n" for name, value in answer.headers.items())
            self.wfile.write(f"HTTP/1.0 {answer.status_code} -\r\n{head}\r\n".encode())
            self.wfile.write(answer.read())

        do_POST = do_GET

    async def main():
        transport = httpx.AsyncHTTPTransport(**way)
        async with httpx.AsyncClient(transport=transport, auth=("a", "b")) as http:
            await chat.call(1, kind(base_url=url, http_client=http).session)

    logins = set()
    with ExitStack() as stack:
        url = f"http://127.0.0.1:{stack.enter_context(reserved_port())}"  # nothing listens there
        if route == "socket":
            path = f"{stack.enter_context(TemporaryDirectory())}/s"
            server, way = ThreadingUnixStreamServer(path, Handler), {"uds": path}
        else:
            server = ThreadingTCPServer(("127.0.0.1", 0), Handler)
            way = {"proxy": f"http://c:d@127.0.0.1:{server.server_address[1]}"}
        stack.enter_context(server)
        threading.Thread(target=server.serve_forever, args=[0.02]).start()
        stack.callback(server.shutdown)
        if kind is opencode_ai.AsyncOpencode:
            asyncio.run(main())
        else:
            with httpx.Client(transport=httpx.HTTPTransport(**way), auth=("a", "b")) as http:
                chat.call(1, kind(base_url=url, http_client=http).session)
    assert (exported.costs, exported.reasons) == ([0.060106], [None])
    assert logins == {("Basic YTpi", "Basic Yzpk" if route == "proxy" else None)}


def test_a_saved_state_without_keys_keeps_recorded_steps_out(exported, monkeypatch):
    """A ledger of format 1 has only that: a send began, and its first step was recorded."""
    replay = Replay(monkeypatch, "serve-chat")
    session_id = replay.calls[0]["session_after"]["id"]
    replay.server.now = replay.ends[1]
    prompt, first, *rest = (message["info"] for message in replay.server.stored(session_id)[2:])
    channel = connect(lambda host: Decoder())
    send = channel.begin("opencode", session_id)
    saved_state = f"{first['time']['completed']} {prompt['time']['created']}"
    channel.post(send.report, SendInfo(saved_state=saved_state), Ended("died"))
    channel.wait()
    plain(replay, 2)
    assert exported.costs == pytest.approx([None, 0.14029, sum(step["cost"] for step in rest)])
