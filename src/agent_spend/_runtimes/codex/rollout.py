"""Parses one rollout, Codex's session file for one thread, into that thread's turns.

A request is known by its `token_usage_record`. Releases such as 0.147 write none, so there it is
known by the growth of the thread's `token_count`, which follows once its tools have finished.
"""

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import msgspec

from agent_spend._runtimes.codex import usage
from agent_spend._runtimes.codex.usage import NOTHING, ThreadTurn, created_ms, tokens_of
from agent_spend.plugin import Billing, Outcome, Tokens, tools
from agent_spend.plugin.tools import Json, Tail, decode, obj, text, time_ns

CONTEXT, _SETTINGS = "turn_context", "thread_settings_applied"
_RECORD, _COUNT, _SEARCH = "token_usage_record", "token_count", "web_search_call"
_START, _COMPLETE, _ABORTED = "task_started", "task_complete", "turn_aborted"
_MARKERS = {
    kind: f'"{kind}"'.encode()
    for kind in (CONTEXT, _SETTINGS, _RECORD, _COUNT, _SEARCH, _START, _COMPLETE, _ABORTED)
}
_CLOCK_SLACK_NS = 10**9
_MAX_FORKS = 64
_LAST_TO_COUNT_RATE_LIMITS = 130
"""Up to 0.130, Codex also repeats its count as each reply begins, to record the rate limits."""


class _Payload(msgspec.Struct):
    """Has the fields that we use, of all kinds of line. The others are never parsed.

    Most are checked where they are used, so that one odd field does not lose a line's usage.
    """

    type: str | None = None
    turn_id: str | None = None
    root_turn_id: str | None = None
    turn_attribution: Any = None
    model_context_window: Any = None
    model: Any = None
    cwd: Any = None
    comp_hash: Any = None
    """The same for models that can share a context. None if Codex's catalogue lacks the model."""
    thread_settings: Any = None
    usage: Any = None
    turn_token_usage: Any = None
    info: Any = None
    rate_limits: Any = None
    action: Any = None
    error: Any = None


class _Line(msgspec.Struct):
    type: str
    payload: _Payload
    timestamp: Any = None

    @property
    def kind(self) -> str | None:
        return self.payload.type if self.type in ("event_msg", "response_item") else self.type


class _Count(NamedTuple):
    """Holds a `token_count` line: the thread's running total, and its last request."""

    total: Tokens | None = None
    last: Tokens | None = None
    context_size: object = None
    """Set if the line is about a compaction or an overflow, and not about a request."""
    window: object = None

    @classmethod
    def of(cls, payload: _Payload) -> "_Count":
        info = obj(payload.info)
        usages = obj(info.get("total_token_usage")), obj(info.get("last_token_usage"))
        total, last = map(tokens_of, usages)
        sizes = (it.get("total_tokens") for it in usages if last == NOTHING == tokens_of(it))
        return cls(total, last, next(filter(None, sizes), None), info.get("model_context_window"))


@dataclass(slots=True, eq=False)
class RecordedTurn(ThreadTurn):
    """Holds a turn as far as its rollout shows it."""

    send_id: str | None = None
    """The send that it is part of, once that is known."""
    names_root: bool = False
    started_ns: int = 0
    last_ns: int = 0
    trigger: str | None = None
    """`user` if it was typed into the UI, `exec`, or `goal`."""
    cwd: str | None = None
    branch: str | None = None
    billing: Billing | None = None
    catalogued: set[str | None] = field(default_factory=set)
    """Those of its models that Codex's own catalogue has."""
    outcome: Outcome | None = None
    """`died` if the thread has begun another turn without ending this one."""
    error_type: str | None = None
    total: Tokens | None = None
    """The thread's running total, as `codex exec` prints it."""
    running_sum: Tokens = NOTHING
    has_records: bool = False

    def add_request(self, tokens: Tokens, context: _Payload, at_ns: int) -> None:
        if context.comp_hash:
            self.catalogued.add(text(context.model))
        self.add(tokens, text(context.model), at_ns)


def thread_of(path: Path) -> str:
    """Take the id from `rollout-<time>-<thread id>.jsonl`, or `...<thread id>_<file id>.jsonl`."""
    return path.stem.partition("_")[0][-36:]


def header(path: Path) -> Json | None:
    """Return the `session_meta`, or None until the first line is whole. This raises `OSError`."""
    first = next(Tail(path, strict=True).lines(), None)
    return None if first is None else obj((decode(first, dict) or {}).get("payload"))


def agent_name(meta: Json) -> str | None:
    """Return a subagent's role, or its kind: `review`, or `guardian` for the approval reviewer."""
    kind = obj(meta.get("source")).get("subagent")
    name = text(meta.get("agent_role")) or text(kind) or text(obj(kind).get("other"))
    return (name or usage.SUBAGENT) if kind or meta.get("parent_thread_id") else None


def last_lines(path: Path, *kinds: str, end: int | None = None) -> Iterator[_Line]:
    """Yield a rollout's lines of these kinds, the last one first."""
    for message in tools.read_backwards(path, *(_MARKERS[kind] for kind in kinds), end=end):
        if (line := tools.convert(message, _Line)) and line.kind in kinds:
            yield line


class Rollout:
    """Follows one file. It skips the turns that were complete before `since_ns`."""

    def __init__(self, path: Path, since_ns: int, find_file: Callable[[str], Path | None]) -> None:
        self._meta, self._find_file = header(path) or {}, find_file
        self._thread = thread_of(path)
        since_ns = max(0, since_ns - _CLOCK_SLACK_NS)
        self._offset = tools.offset_before(
            path, since_ns, _MARKERS[_COMPLETE], lambda line: time_ns(line.get("timestamp"))
        )
        self.tail = Tail(path, self._offset, strict=True)
        version = re.match(r"0\.([1-9]\d*)\.", text(self._meta.get("cli_version")) or "")
        self._counts_rate_limits = bool(version and int(version[1]) <= _LAST_TO_COUNT_RATE_LIMITS)
        self._turns: dict[str, RecordedTurn] = {}
        self._start = _Payload()  # the line that began the current turn
        self._turn = self._begin(path.stem[-36:], self._start, 0)  # for requests before any start
        self._turn.is_damaged = True
        self._is_copy = bool(self._meta.get("forked_from_id"))
        self._count: _Count | None = None
        self._repeats = 0  # of the count, since it last grew
        self._after_record = self._after_request = self._has_uncounted_record = False
        self._held: list[tuple[Tokens, int]] = []  # requests whose model is not known yet

    def read(self) -> list[RecordedTurn]:
        """Return all turns so far, apart from those that a fork has copied from its parent."""
        for raw in self.tail.lines(*_MARKERS.values()):
            if line := decode(raw, _Line):
                self._take(line.kind, time_ns(line.timestamp), line.payload)
            else:
                self._turn.is_damaged = True
        turns = self._turns.values()
        return [it for it in turns if it.requests or (it.started_ns and not self._inherits(it.id))]

    @cached_property
    def _context(self) -> _Payload:
        """The latest `turn_context`. Until one is read, it is looked up when needed."""
        return next((line.payload for line in self._earlier(CONTEXT)), _Payload())

    @cached_property
    def _settings(self) -> Json:
        """The thread's latest settings. A first turn on Codex 0.147 has none, and so no tier."""
        return next((_settings_in(line.payload) for line in self._earlier(_SETTINGS)), {})

    def _inherits(self, turn_id: str) -> bool:
        return 0 < created_ms(turn_id) < created_ms(self._thread)

    def _take(self, kind: str | None, at_ns: int, payload: _Payload) -> None:
        turn = self._turn
        at_ns = at_ns or turn.last_ns
        if self._held and kind in (CONTEXT, _START, _COMPLETE, _ABORTED):
            self._add_held(payload if kind == CONTEXT else None)
        if kind == _START and (turn_id := text(payload.turn_id)):
            self._turn = self._turns.get(turn_id) or self._begin(turn_id, payload, at_ns)
            if turn is not self._turn:
                turn.outcome = turn.outcome or "died"
            self._start, self._is_copy = payload, self._inherits(turn_id)
            self._after_record, self._repeats = False, 0
        elif kind == _SETTINGS:
            self._settings = _settings_in(payload)
            return  # they may be for the next turn, so their time is not this turn's
        elif kind == CONTEXT:
            self._context, turn.model, turn.cwd = payload, text(payload.model), text(payload.cwd)
        elif kind == _RECORD:
            self._take_record(payload, at_ns)
        elif kind == _COUNT:
            self._take_count(_Count.of(payload), at_ns)
            plan = obj(payload.rate_limits).get("plan_type")
            turn.billing = usage.billing_of_plan(plan) or turn.billing
        elif kind == _SEARCH and usage.is_search(payload.action) and not self._is_copy:
            turn.add(Tokens(web_searches=1), turn.model, at_ns)
        elif kind in (_COMPLETE, _ABORTED):
            ending: Outcome = "failed" if payload.error else "passed"
            turn.outcome = "cancelled" if kind == _ABORTED else ending
            turn.error_type = usage.error_type(obj(payload.error).get("codex_error_info"))
        else:
            return
        self._turn.last_ns = max(self._turn.last_ns, at_ns)

    def _begin(self, turn_id: str, line: _Payload, at_ns: int) -> RecordedTurn:
        meta, root = self._meta, text(line.root_turn_id)
        turn = self._turns[turn_id] = RecordedTurn(
            turn_id,
            root or turn_id,
            self._thread,
            agent=agent_name(meta),
            provider=usage.provider_name(meta.get("model_provider")),
            names_root=root is not None,
            started_ns=at_ns,
            trigger=text(obj(line.turn_attribution).get("turn_trigger")),
            cwd=text(meta.get("cwd")),
            branch=text(obj(meta.get("git")).get("branch")),
        )
        return turn

    def _take_record(self, record: _Payload, at_ns: int) -> None:
        turn_id = text(record.turn_id)
        if turn_id and turn_id not in self._turns:
            self._begin(turn_id, record, at_ns).is_damaged = True
        turn = self._turns.get(turn_id or "", self._turn)
        turn.has_records = self._after_record = self._has_uncounted_record = True
        if (tokens := tokens_of(record.usage)) is None:
            turn.is_damaged = True
            return
        # Each record has the turn's sum so far, which shows a line that is lost or repeated.
        expected = turn.running_sum.plus(tokens)
        running_sum = tokens_of(record.turn_token_usage) or expected
        turn.is_damaged |= running_sum != expected
        if tokens == NOTHING:  # a gateway may say this of any request
            turn.without_usage += 1
        elif running_sum.since(expected):
            self._add_request(turn, tokens, at_ns)
        turn.running_sum = running_sum

    def _take_count(self, new: _Count, at_ns: int) -> None:
        """Take the count that follows each request. It repeats the last if there was no usage.

        A compaction and an overflow each repeat the count once, and then give the context's size.
        """
        turn, after_record, after_request = self._turn, self._after_record, self._after_request
        before = self._count or (_Count() if after_record else self._earlier_count())
        turn.total = new.total or turn.total
        self._count = new if new.total else before
        has_grown = new.total not in (None, before.total)
        self._after_record, self._after_request = False, after_record
        is_recorded = self._has_uncounted_record or turn.has_records
        self._has_uncounted_record &= not has_grown
        if after_record or self._is_copy:
            return
        if new.context_size and new[:3] != before[:3]:
            by_server = not turn.has_records and new.total != NOTHING
            if by_server and not (after_request and turn.without_usage):  # its usage is unseen
                turn.without_usage = max(1, turn.without_usage)
            else:  # the repeat was no request
                turn.without_usage = max(0, turn.without_usage - 1)
            self._repeats = 0
        elif has_grown and not is_recorded:
            turn.without_usage -= self._repeats * self._counts_rate_limits
            self._repeats = 0
            self._take_growth(before, new, at_ns)
        else:
            turn.without_usage += 1
            self._repeats += 1

    def _take_growth(self, before: _Count, new: _Count, at_ns: int) -> None:
        """Add the last request. Any further growth is from an earlier, interrupted turn."""
        total, last = new.total or NOTHING, new.last or NOTHING
        growth = total if total == last else total.minus(before.total or total)
        # A reply that is cut at the output limit adds to the total, and leaves `last` as it was.
        known = growth if last == before.last else last
        if known != NOTHING and known.consistent and growth.since(known):
            self._add_request(self._turn, known, at_ns)
            self._after_request = True
        self._turn.without_usage += last == NOTHING or growth != last

    def _add_request(self, turn: RecordedTurn, tokens: Tokens, at_ns: int) -> None:
        settings = self._settings
        turn.tier, turn.started_ns = settings.get("service_tier"), turn.started_ns or at_ns
        turn.provider = usage.provider_name(settings.get("model_provider_id")) or turn.provider
        turn.running_sum = turn.running_sum.plus(tokens)
        is_opening = turn is self._turn and turn.model is None
        if is_opening and settings.get("model") not in (None, self._context.model):
            self._held.append((tokens, at_ns))
        else:
            turn.add_request(tokens, self._context, at_ns)

    def _add_held(self, new: _Payload | None) -> None:
        """Add the compaction that opened a turn after a change of model.

        The earlier model ran it if the new one could not take over its context, because it is of
        another family or has a smaller window.
        """
        earlier, start = self._context, self._start
        if new is None:
            new, self._turn.is_damaged = _Payload(model=self._settings.get("model")), True
        is_asked_for = start.root_turn_id and not start.turn_attribution
        is_foreign = earlier.comp_hash and new.comp_hash and earlier.comp_hash != new.comp_hash
        is_smaller = (self._count or _Count()).window != start.model_context_window
        context = earlier if (is_foreign or is_smaller) and not is_asked_for else new
        for tokens, at_ns in self._held:
            self._turn.add_request(tokens, context, at_ns)
        self._held.clear()

    def _earlier(self, *kinds: str) -> Iterator[_Line]:
        """Go back from where the reading began, and on through the files that this one follows."""
        path: Path | None = self.tail.path
        end: int | None = self._offset
        for _ in range(_MAX_FORKS):
            if path is None:
                return
            yield from last_lines(path, *kinds, end=end)
            base = obj(obj(header(path)).get("history_base"))
            path = self._find_file(text(base.get("thread_id")) or "")
            end = tools.count(base.get("end_byte_offset"))

    def _earlier_count(self) -> _Count:
        for line in self._earlier(_COUNT, _RECORD):
            if line.kind == _RECORD:
                self._has_uncounted_record = True
            elif (found := _Count.of(line.payload)).total:
                return found
        return _Count()


def _settings_in(payload: _Payload) -> Json:
    given = {name: value for name, value in obj(payload.thread_settings).items() if text(value)}
    return {"service_tier": "default"} | given
