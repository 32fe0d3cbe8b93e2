"""Decodes one connection to `codex app-server`, from the JSON-RPC messages in both directions."""

import os
from pathlib import Path
from typing import NamedTuple, Protocol

from opentelemetry.context import Context

from agent_spend._runtimes.codex.command import NAME, codex_home
from agent_spend._runtimes.codex.files import CodexFiles, Follower, TurnSelection
from agent_spend._runtimes.codex.messages import billing_of_plan, created_ms, error_type, is_search
from agent_spend._runtimes.codex.threads import Job, Thread
from agent_spend._runtimes.codex.usage import Baseline, Tiers, report_free
from agent_spend.plugin import (
    Billing,
    Decoder,
    Ended,
    Exit,
    Host,
    OpenSend,
    Outcome,
    SendInfo,
    Tokens,
    Unmetered,
)
from agent_spend.plugin.tools import Json, items, obj, text

SENDS = ("turn/start", "turn/steer", "thread/compact/start", "review/start")
"""The requests that make a model work."""

_OUTCOMES: dict[str | None, Outcome] = {"completed": "passed", "interrupted": "cancelled"}
_ITEMS = (
    "subAgentActivity",
    "collabAgentToolCall",
    "contextCompaction",
    "enteredReviewMode",
    "webSearch",
)
_ACCOUNT = "account/updated"
_MAX_THREADS = 10_000


class Server(Protocol):
    """Lets a budget stop the app-server. Both methods may block."""

    def request(self, method: str, params: Json) -> None: ...

    def kill(self) -> None: ...


class Call(NamedTuple):
    """Describes a request to the app-server."""

    id: str
    method: str
    thread_id: str | None
    tier: str | None
    context: Context
    send: OpenSend | None


def matters(message: Json) -> bool:
    """Return whether `Connection.received` needs a message. Most are only pieces of a reply."""
    method = message.get("method")
    if method in ("item/started", "item/completed"):
        return obj(obj(message.get("params")).get("item")).get("type") in _ITEMS
    return method in (None, _ACCOUNT) or (isinstance(method, str) and method in _HANDLERS)


def turn_named_in(reply: Json) -> str | None:
    """Return the turn that a send has started or joined."""
    result = obj(reply.get("result"))
    return text(obj(result.get("turn")).get("id") or result.get("turnId"))


class Connection(Decoder):
    """Gives each message of one app-server to the send whose turn it belongs to."""

    def __init__(self, host: Host, server: Server) -> None:
        self._host, self._server = host, server
        self._files = CodexFiles(codex_home(os.environ).absolute())
        self._tiers = Tiers()
        self._billing: Billing | None = None  # of the sign-in, which only OpenAI's provider uses
        self._calls: dict[str, Call] = {}  # waiting for a reply, or a compaction for its turn
        self._threads: dict[str, Thread] = {}  # the most recently used last
        self._jobs: dict[str, Job] = {}  # by the id of the user's turn

    def called(self, call: Call) -> None:
        self._calls[call.id] = call
        if call.thread_id and (call.send or call.method == "thread/goal/set"):
            thread = self._thread(call.thread_id)
            thread.caller = call.context
            thread.has_goal |= call.send is None

    def rejected(self, call_id: str, at_ns: int) -> None:
        """End the send of a request that did not reach Codex, or that Codex refused."""
        call = self._calls.pop(call_id, None)
        if call and call.send:
            report_free(call.send, Ended("failed", at_ns=at_ns))

    async def received(self, message: Json, at_ns: int) -> None:
        if "method" not in message:
            self._reply(message, at_ns)
            return
        params = obj(message.get("params"))
        if message["method"] == _ACCOUNT:
            has_key = params.get("authMode") == "apikey"
            self._billing = "api" if has_key else billing_of_plan(params.get("planType"))
        handler = _HANDLERS.get(text(message["method"]) or "")
        if handler and (thread_id := text(params.get("threadId"))):
            handler(self, self._thread(thread_id), params, at_ns)
        for job in [job for job in self._jobs.values() if not job.running]:
            del self._jobs[job.root]
            await job.finish(Exit("died", at_ns=at_ns))

    async def poll(self) -> None:
        for job in self._jobs.values():
            await self._interrupt(job)  # a turn can begin after its send was stopped
            await job.poll()

    async def stop(self, send: OpenSend, attempt: int) -> None:
        """Interrupt, and then kill. A kill ends other sends too, so it waits longer for them."""
        job = next((job for job in self._jobs.values() if send in job.sends), None)
        alone = all(other is job for other in self._jobs.values())
        if send.ended:
            return
        if attempt and job is not None and all(map(job.awaits, job.running)):
            del self._jobs[job.root]  # its subagents never began, so there is nothing to force
            await job.finish(Exit("cancelled"))
        elif attempt > 1 or (attempt == 1 and alone):
            await self._host.in_thread(self._server.kill)
        elif job is not None:
            await self._interrupt(job, again=attempt > 0)

    async def close(self, how: Exit) -> None:
        """End the running turns. The channel ends the sends that Codex never answered."""
        jobs = self._jobs
        self._jobs, self._calls, self._threads = {}, {}, {}
        for job in jobs.values():
            await job.finish(how)

    async def _interrupt(self, job: Job, *, again: bool = False) -> None:
        """Interrupt each turn, because a subagent goes on when its parent is interrupted."""
        if not any(send.refusal for send in job.sends):
            return
        for thread in filter(None, map(self._threads.get, job.running)):
            turn = thread.turn
            if turn and turn.root == job.root and (again or turn.id not in job.interrupted):
                job.interrupted.add(turn.id)
                if thread.has_goal:  # or it would start the next turn
                    pause = {"threadId": thread.id, "status": "paused"}
                    await self._host.in_thread(self._server.request, "thread/goal/set", pause)
                ids = {"threadId": thread.id, "turnId": turn.id}
                await self._host.in_thread(self._server.request, "turn/interrupt", ids)

    def _thread(self, thread_id: str) -> Thread:
        threads = self._threads
        thread = threads.pop(thread_id) if thread_id in threads else Thread(thread_id)
        threads[thread_id] = thread
        if len(threads) > _MAX_THREADS:
            idle = next(other for other in threads.values() if not other.turn or other is thread)
            if idle is not thread:
                del threads[idle.id]
        return thread

    def _reply(self, message: Json, at_ns: int) -> None:
        call = self._calls.get(text(message.get("id")) or "")
        if call is None:
            return
        if "error" in message:
            self.rejected(call.id, at_ns)
            return
        result, turn_id = obj(message.get("result")), turn_named_in(message)
        if call.send and turn_id is None:
            return  # a compaction: the next turn of its thread will be it
        del self._calls[call.id]
        if call.send and turn_id:
            self._accepted(call, call.send, turn_id, at_ns)
        elif call.method == "initialize" and (home := text(result.get("codexHome"))):
            self._files = CodexFiles(Path(home).absolute())
        elif call.method in ("thread/start", "thread/resume", "thread/fork"):
            self._opened(call, result)

    def _accepted(self, call: Call, send: OpenSend, turn_id: str, at_ns: int) -> None:
        thread = self._thread(call.thread_id or "")
        joins = thread.turn.root if thread.turn and thread.turn.id == turn_id else turn_id
        if job := self._jobs.get(joins):
            job.sends.append(send)
        elif turn_id == thread.last_turn_id:  # it joined a turn that has ended since
            report_free(send, Ended("passed", at_ns=at_ns))
        else:
            self._open_job(turn_id, thread, send, call.tier)

    def _opened(self, call: Call, result: Json) -> None:
        described = obj(result.get("thread"))
        if (thread_id := text(described.get("id"))) is None:
            return
        thread = self._thread(thread_id)
        thread.configure(result)
        thread.caller = call.context
        thread.is_ephemeral = described.get("ephemeral") is True
        if call.method == "thread/start":
            thread.total_is_guess = False
        elif thread.total_is_guess:  # until Codex replays the inherited total, if it does
            source = self._threads.get(call.thread_id or "")
            if source and not source.total_is_guess:
                thread.total, thread.last_model = source.total, source.last_model
            else:
                known = Baseline.load(self._host, call.thread_id)
                thread.total, thread.last_model = known and known.total, known and known.model

    def _turn_started(self, thread: Thread, params: Json, at_ns: int) -> None:
        turn = obj(params.get("turn"))
        turn_id = text(turn.get("id"))
        if turn_id is None or turn_id == thread.last_turn_id:
            return
        if thread.turn:
            if thread.turn.id == turn_id:
                return
            self._thread_stopped(thread, params, at_ns)
        # Codex 0.147 names no root, but a subagent's job is waiting for it.
        waiting = (
            it.root for it in self._jobs.values() if thread.session_id and it.awaits(thread.id)
        )
        root = text(turn.get("rootTurnId")) or next(waiting, turn_id)
        job = self._jobs.get(root) or self._job_for(root, thread, at_ns)
        job.begin_turn(thread, turn_id)

    def _job_for(self, root: str, thread: Thread, at_ns: int) -> Job:
        """Open the job of a turn that starts before the reply that names it, or unasked."""
        for call in self._calls.values():
            if call.send and call.thread_id == thread.id and call.method != "turn/steer":
                del self._calls[call.id]
                return self._open_job(root, thread, call.send, call.tier)
        session_id = thread.session_id or thread.id
        send = self._host.unprompted(NAME, session_id, after=thread.caller, started_ns=at_ns)
        return self._open_job(root, thread, send, None)

    def _open_job(self, root: str, thread: Thread, send: OpenSend, tier: str | None) -> Job:
        selection = TurnSelection(thread.id, created_ms(root), self._tiers, [root])
        follower = Follower(self._host, send, self._files, selection)
        job = self._jobs[root] = Job(thread, send, tier, follower)
        billing = self._billing if thread.provider == "openai" else None
        send.report(SendInfo(provider=thread.provider, billing=billing))
        return job

    def _turn_completed(self, thread: Thread, params: Json, at_ns: int) -> None:
        turn = obj(params.get("turn"))
        turn_id, running = text(turn.get("id")) or "", thread.turn
        # A review completes under the id of its root, and a turn can fail before it starts.
        is_running = running is not None and turn_id in (running.id, running.root)
        job = self._jobs.get(running.root if running and is_running else turn_id)
        if job is None or thread.id not in job.running:
            return
        outcome = _OUTCOMES.get(text(turn.get("status")), "failed")
        if outcome == "cancelled":
            job.send.report(Unmetered("cut_request"))
            thread.total_may_lag = True
        if thread is job.thread:
            job.outcome = outcome
            job.error_type = error_type(obj(turn.get("error")).get("codexErrorInfo"))
        if running and is_running:
            if outcome == "passed" and not running.requests:
                running.gap = running.gap or "no_usage"
            thread.turn = None
        thread.last_turn_id = turn_id
        job.running.discard(thread.id)

    def _thread_stopped(self, thread: Thread, params: Json, at_ns: int) -> None:
        """Give up the thread's turn, which will never report its end."""
        job, thread.turn = self._job_of(thread), None
        if job:
            job.send.report(Unmetered("no_result"))
            job.running.discard(thread.id)

    def _job_of(self, thread: Thread) -> Job | None:
        return self._jobs.get(thread.turn.root) if thread.turn else None

    def _item_started(self, thread: Thread, params: Json, at_ns: int) -> None:
        item = obj(params.get("item"))
        job = self._job_of(thread) or self._jobs.get(text(params.get("turnId")) or "")
        if item.get("type") == "contextCompaction" and thread.turn:
            thread.turn.compacting_from = thread.turn.requests
        elif item.get("type") == "enteredReviewMode" and job:
            job.has_subagents = True
        elif job and (child_id := text(item.get("agentThreadId"))):
            if item.get("kind") == "started":
                job.add_subagent(thread, self._thread(child_id), text(item.get("model")))
            elif item.get("kind") in ("completed", "interrupted") and job.awaits(child_id):
                job.send.report(Unmetered("no_usage"))
                job.running.discard(child_id)

    def _item_completed(self, thread: Thread, params: Json, at_ns: int) -> None:
        item, job, turn = obj(params.get("item")), self._job_of(thread), thread.turn
        if turn is None or job is None:
            return
        if item.get("type") == "contextCompaction":
            if turn.compacting_from == turn.requests:  # the server did it, outside the totals
                turn.gap = turn.gap or "no_usage"
            turn.compacting_from = None
        elif item.get("type") == "webSearch" and is_search(item.get("action")):
            turn.add(Tokens(web_searches=1), turn.model, at_ns)
        elif item.get("tool") == "spawnAgent":  # as models up to gpt-5.5 start a subagent
            for child_id in filter(None, map(text, items(item.get("receiverThreadIds")))):
                job.add_subagent(thread, self._thread(child_id), text(item.get("model")))

    def _review_started(self, thread: Thread, params: Json, at_ns: int) -> None:
        if job := self._job_of(thread):
            job.reviews += 1

    def _error(self, thread: Thread, params: Json, at_ns: int) -> None:
        if job := self._job_of(thread):
            job.has_retried |= params.get("willRetry") is True

    def _warning(self, thread: Thread, params: Json, at_ns: int) -> None:
        self._tiers.take_warning(params.get("message"))

    def _usage(self, thread: Thread, params: Json, at_ns: int) -> None:
        thread.take_usage(params.get("turnId"), obj(params.get("tokenUsage")), at_ns)

    def _settings(self, thread: Thread, params: Json, at_ns: int) -> None:
        thread.configure(obj(params.get("threadSettings")))


_HANDLERS = {
    "turn/started": Connection._turn_started,
    "turn/completed": Connection._turn_completed,
    "thread/closed": Connection._thread_stopped,
    "thread/tokenUsage/updated": Connection._usage,
    "thread/settings/updated": Connection._settings,
    "item/started": Connection._item_started,
    "item/completed": Connection._item_completed,
    "item/autoApprovalReview/started": Connection._review_started,
    "error": Connection._error,
    "warning": Connection._warning,
}
