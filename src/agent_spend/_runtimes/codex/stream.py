"""Decodes one connection to `codex app-server`, from the JSON-RPC messages in both directions."""

import os
from pathlib import Path
from typing import NamedTuple, Protocol

from opentelemetry.context import Context

from agent_spend import plugin
from agent_spend._runtimes.codex import usage
from agent_spend._runtimes.codex.command import NAME, codex_home
from agent_spend._runtimes.codex.files import CodexFiles, LiveLog, SendSoFar
from agent_spend._runtimes.codex.threads import Thread, TurnGroup
from agent_spend.plugin import Ended, Exit, Host, OpenSend, Outcome, SendInfo, Tokens, Unmetered
from agent_spend.plugin.tools import Json, Recent, items, obj, text

SENDS = ("turn/start", "turn/steer", "thread/compact/start", "review/start")
"""The requests that make a model work."""
VITAL = (None, "turn/started", "turn/completed", "thread/closed")
"""The methods of the messages without which a send might never end. A reply has none."""

_USAGE, _SETTINGS = "thread/tokenUsage/updated", "thread/settings/updated"
_ACCOUNT, _APPROVAL = "account/updated", "item/autoApprovalReview/started"
_SUBAGENT_ITEMS = ("subAgentActivity", "collabAgentToolCall", "enteredReviewMode")
_OUTCOMES: dict[str | None, Outcome] = {"completed": "passed", "interrupted": "cancelled"}
_MAX_THREADS = 10_000


class Server(Protocol):
    """Lets a budget stop a turn, or the app-server. `request` and `kill` may block."""

    def accepted(self, turn_id: str, send: OpenSend) -> None:
        """Note the turn that a send has started or joined, so that its caller hears of a stop."""

    def request(self, method: str, params: Json) -> None: ...

    def kill(self) -> None: ...


class Call(NamedTuple):
    """Describes a request to the app-server."""

    id: str
    method: str
    thread_id: str | None
    tier: str | None
    """A service tier for its turn alone."""
    context: Context
    send: OpenSend | None


def matters(message: Json) -> bool:
    """Return whether `ServerDecoder.received` needs a message. Most are only pieces of a reply."""
    method = message.get("method")
    if method in ("item/started", "item/completed"):
        kind = obj(obj(message.get("params")).get("item")).get("type")
        return kind in (*_SUBAGENT_ITEMS, "contextCompaction", "webSearch")
    return method in (*VITAL, _USAGE, _SETTINGS, _ACCOUNT, _APPROVAL, "error", "warning")


class ServerDecoder(plugin.Decoder):
    """Gives each message of one app-server to the send whose turn it belongs to."""

    def __init__(self, host: Host, server: Server) -> None:
        self._host, self._server = host, server
        self._files = CodexFiles(codex_home(os.environ).absolute())
        self._tiers = usage.Tiers()
        self._billing: plugin.Billing | None = None  # of the sign-in, for OpenAI's provider alone
        self._calls: dict[str, Call] = {}  # waiting for a reply, or a compaction for its turn
        self._threads: Recent[str, Thread] = Recent(_MAX_THREADS)
        self._groups: dict[str, TurnGroup] = {}  # by the id of the user's turn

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
            call.send.report(usage.NO_COST, Ended("failed", at_ns=at_ns))

    async def received(self, message: Json, at_ns: int) -> None:
        method, params = message.get("method"), obj(message.get("params"))
        if "method" not in message:
            self._reply(message, at_ns)
        elif method == _ACCOUNT:
            has_key = params.get("authMode") == "apikey"
            self._billing = "api" if has_key else usage.billing_of_plan(params.get("planType"))
        elif thread_id := text(params.get("threadId")):
            self._notified(method, self._thread(thread_id), params, at_ns)
        for group in [group for group in self._groups.values() if not group.running]:
            await self._groups.pop(group.root).finish(Exit("died", at_ns=at_ns))

    async def poll(self) -> None:
        for group in self._groups.values():
            await self._interrupt(group)  # a turn can begin after its send was stopped
            await group.poll()

    async def stop(self, send: OpenSend, attempt: int) -> None:
        """Interrupt, and then kill. A kill ends other sends too, so it waits longer for them."""
        group = next((group for group in self._groups.values() if send in group.sends), None)
        alone = all(other is group for other in self._groups.values())
        if send.ended:
            return
        if attempt and group and all(map(group.awaits, group.running)):
            # Its subagents never began, so there is nothing to force.
            await self._groups.pop(group.root).finish(Exit("cancelled"))
        elif attempt > 1 or (attempt == 1 and alone):
            await self._host.in_thread(self._server.kill)
        elif group:
            await self._interrupt(group, again=attempt > 0)

    async def close(self, how: Exit) -> None:
        """End the running turns. The channel ends the sends that Codex never answered."""
        groups, self._groups, self._calls = self._groups, {}, {}
        self._threads.clear()
        for group in groups.values():
            await group.finish(how)

    async def _interrupt(self, group: TurnGroup, *, again: bool = False) -> None:
        """Interrupt each turn, because a subagent goes on when its parent is interrupted."""
        if not any(send.refusal for send in group.sends):
            return
        for thread in group.running.values():
            turn = thread.turn
            if turn and turn.root == group.root and (again or not turn.is_interrupted):
                turn.is_interrupted = True
                if thread.has_goal:  # or it would start the next turn
                    pause = {"threadId": thread.id, "status": "paused"}
                    await self._host.in_thread(self._server.request, "thread/goal/set", pause)
                ids = {"threadId": thread.id, "turnId": turn.id}
                await self._host.in_thread(self._server.request, "turn/interrupt", ids)

    def _thread(self, thread_id: str) -> Thread:
        busy = (
            group.running[thread_id]
            for group in self._groups.values()
            if thread_id in group.running
        )
        thread = self._threads.get(thread_id) or next(busy, None) or Thread(thread_id)
        self._threads.put(thread_id, thread)
        return thread

    def _reply(self, message: Json, at_ns: int) -> None:
        call = self._calls.get(text(message.get("id")) or "")
        result = obj(message.get("result"))
        turn_id = text(obj(result.get("turn")).get("id") or result.get("turnId"))
        if call and "error" in message:
            self.rejected(call.id, at_ns)
        elif call and not call.send:
            del self._calls[call.id]
            if call.method == "initialize" and (home := text(result.get("codexHome"))):
                self._files = CodexFiles(Path(home).absolute())
            elif call.method in ("thread/start", "thread/resume", "thread/fork"):
                self._opened(call, result)
        elif call and call.send and turn_id:  # a compaction names none: its thread's next is it
            del self._calls[call.id]
            self._server.accepted(turn_id, call.send)
            thread = self._thread(call.thread_id or "")
            joins = thread.turn.root if thread.turn and thread.turn.id == turn_id else turn_id
            if group := self._groups.get(joins):
                group.sends.append(call.send)
            elif turn_id == thread.last_turn_id:  # it joined a turn that has ended since
                call.send.report(usage.NO_COST, Ended("passed", at_ns=at_ns))
            else:
                self._open_group(turn_id, thread, call.send, call.tier)

    def _opened(self, call: Call, result: Json) -> None:
        described = obj(result.get("thread"))
        if (thread_id := text(described.get("id"))) is None:
            return
        thread = self._thread(thread_id)
        thread.configure(result)
        thread.caller, thread.is_ephemeral = call.context, described.get("ephemeral") is True
        if call.method == "thread/start":
            thread.total_is_guess = False
        elif thread.total_is_guess:  # until Codex replays the inherited total, if it does
            source = self._threads.get(call.thread_id or "")
            if source and not source.total_is_guess:
                thread.total, thread.last_model = source.total, source.last_model
            else:
                known = usage.Baseline.load(self._host, call.thread_id)
                thread.total, thread.last_model = known and known.total, known and known.model

    def _notified(self, method: object, thread: Thread, params: Json, at_ns: int) -> None:
        group = self._groups.get(thread.turn.root) if thread.turn else None
        if method == "turn/started":
            self._turn_started(thread, obj(params.get("turn")), at_ns)
        elif method == "turn/completed":
            self._turn_completed(thread, obj(params.get("turn")))
        elif method == "thread/closed":
            self._give_up_turn(thread)
        elif method == _USAGE:
            thread.take_usage(params.get("turnId"), obj(params.get("tokenUsage")), at_ns)
        elif method == _SETTINGS:
            thread.configure(obj(params.get("threadSettings")))
        elif method == "warning":
            self._tiers.take_warning(params.get("message"))
        elif method == "item/started":
            if group := group or self._groups.get(text(params.get("turnId")) or ""):
                self._item_started(group, thread, obj(params.get("item")))
        elif group and method == "item/completed":
            self._item_completed(group, thread, obj(params.get("item")), at_ns)
        elif group and method == _APPROVAL:
            group.reviews += 1
        elif group and method == "error":
            group.has_retried |= params.get("willRetry") is True

    def _turn_started(self, thread: Thread, turn: Json, at_ns: int) -> None:
        turn_id = text(turn.get("id"))
        if turn_id is None or turn_id in (thread.last_turn_id, thread.turn and thread.turn.id):
            return
        self._give_up_turn(thread)
        # Codex 0.147 names no root, but a subagent's group is waiting for it.
        waiting = (root for root, group in self._groups.items() if group.awaits(thread.id))
        root = text(turn.get("rootTurnId")) or next(waiting, turn_id)
        group = self._groups.get(root) or self._group_for(root, thread, at_ns)
        group.begin_turn(thread, turn_id)

    def _group_for(self, root: str, thread: Thread, at_ns: int) -> TurnGroup:
        """Open the group of a turn that starts before the reply that names it, or unasked."""
        for call in self._calls.values():
            if call.send and call.thread_id == thread.id and call.method != "turn/steer":
                del self._calls[call.id]
                self._server.accepted(root, call.send)
                return self._open_group(root, thread, call.send, call.tier)
        session_id = thread.session_id or thread.id
        send = self._host.unprompted(NAME, session_id, after=thread.caller, started_ns=at_ns)
        return self._open_group(root, thread, send, None)

    def _open_group(self, root: str, thread: Thread, send: OpenSend, tier: str | None) -> TurnGroup:
        live = SendSoFar(thread.id, usage.created_ms(root), self._tiers, [root], tier=thread.tier)
        live.turn_tiers = {root: tier} if tier else {}
        self._groups[root] = TurnGroup(self._host, thread, send, LiveLog(self._files, live))
        billing = self._billing if thread.provider == "openai" else None
        send.report(SendInfo(provider=thread.provider, billing=billing))
        return self._groups[root]

    def _turn_completed(self, thread: Thread, turn: Json) -> None:
        turn_id, running = text(turn.get("id")) or "", thread.turn
        # A review completes under the id of its root, and a turn can fail before it starts.
        running = running if running and turn_id in (running.id, running.root) else None
        group = self._groups.get(running.root if running else turn_id)
        if group is None or not group.running.pop(thread.id, None):
            return
        outcome = _OUTCOMES.get(text(turn.get("status")), "failed")
        if outcome == "cancelled":
            group.send.report(Unmetered("cut_request"))
            thread.total_may_lag = True
        if thread is group.thread:
            kind = obj(turn.get("error")).get("codexErrorInfo")
            group.ended = Ended(outcome, usage.error_type(kind))
        if running:
            if outcome == "passed" and not running.requests:
                running.gap = running.gap or "no_usage"
            thread.turn = None
        thread.last_turn_id = turn_id

    def _give_up_turn(self, thread: Thread) -> None:
        """Drop the thread's turn, if it has one, since that will never report its end."""
        turn, thread.turn = thread.turn, None
        if turn and (group := self._groups.get(turn.root)):
            group.send.report(Unmetered("no_result"))
            group.running.pop(thread.id, None)

    def _item_started(self, group: TurnGroup, thread: Thread, item: Json) -> None:
        if item.get("type") == "contextCompaction" and thread.turn:
            thread.turn.compacting_from = thread.turn.requests
        elif item.get("type") == "enteredReviewMode":
            group.has_subagents = True
        elif child_id := text(item.get("agentThreadId")):
            if item.get("kind") == "started":
                group.add_subagent(thread, self._thread(child_id), text(item.get("model")))
            elif item.get("kind") in ("completed", "interrupted") and group.awaits(child_id):
                group.send.report(Unmetered("no_usage"))
                del group.running[child_id]

    def _item_completed(self, group: TurnGroup, thread: Thread, item: Json, at_ns: int) -> None:
        if (turn := thread.turn) and item.get("type") == "contextCompaction":
            if turn.compacting_from == turn.requests:  # the server did it, outside the totals
                turn.gap = turn.gap or "no_usage"
            turn.compacting_from = None
        elif turn and item.get("type") == "webSearch" and usage.is_search(item.get("action")):
            turn.add(Tokens(web_searches=1), turn.model, at_ns)
        elif item.get("tool") == "spawnAgent":  # as models up to gpt-5.5 start a subagent
            for child_id in filter(None, map(text, items(item.get("receiverThreadIds")))):
                group.add_subagent(thread, self._thread(child_id), text(item.get("model")))
