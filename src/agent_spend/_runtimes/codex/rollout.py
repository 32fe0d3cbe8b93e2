"""Parses one rollout, Codex's session file for one thread, into that thread's turns.

A request is known by its `token_usage_record`. Releases such as 0.147 write none, so there it is
known by the growth of the thread's `token_count`, which follows once its tools have finished.
"""

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path

import msgspec

from agent_spend._runtimes.codex.messages import (
    NOTHING,
    Line,
    Payload,
    TokenCount,
    agent_name,
    billing_of_plan,
    created_ms,
    error_type,
    is_search,
    provider_name,
    tokens_of,
)
from agent_spend._runtimes.codex.usage import Baseline, ThreadTurn
from agent_spend.plugin import Billing, Outcome, SendInfo, Tokens, Unmetered
from agent_spend.plugin.tools import (
    Json,
    Tail,
    count,
    decode,
    obj,
    offset_before,
    read_backwards,
    text,
    time_ns,
)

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


@dataclass(slots=True, eq=False)
class RecordedTurn(ThreadTurn):
    """Holds a turn as far as its rollout shows it."""

    thread: str = ""
    names_root: bool = False
    started_ns: int = 0
    last_ns: int = 0
    trigger: str | None = None
    """`user` if it was typed into the UI, `exec`, or `goal`."""
    cwd: str | None = None
    branch: str | None = None
    is_spawned: bool = False
    """It is a subagent's turn. Unlike a reviewer's, the app-server reports it too."""
    billing: Billing | None = None
    catalogued: set[str | None] = field(default_factory=set)
    """Those of its models that Codex's own catalogue has."""
    is_damaged: bool = False
    outcome: Outcome | None = None
    """`died` if the thread has begun another turn without ending this one."""
    error_type: str | None = None
    total: Tokens | None = None
    """The thread's running total, as `codex exec` prints it."""
    running_sum: Tokens = NOTHING
    has_records: bool = False

    @property
    def is_complete(self) -> bool:
        return self.outcome in ("passed", "failed")

    def flags(self, *, was_cut: bool = False) -> Iterator[Unmetered]:
        """Say what is missing. With `was_cut`, a request without usage was probably cut off."""
        if self.is_damaged:
            yield Unmetered("invalid")
        if self.without_usage:
            yield Unmetered("cut_request" if was_cut else "no_usage")

    def baseline(self) -> SendInfo:
        return (
            Baseline(self.total, False, self.model, self.tier).saved() if self.total else SendInfo()
        )


def thread_of(path: Path) -> str:
    """Take the id from `rollout-<time>-<thread id>.jsonl`, or `...<thread id>_<file id>.jsonl`."""
    return path.stem.partition("_")[0][-36:]


def header(path: Path) -> Json | None:
    """Return the `session_meta`, or None until the first line is whole. This raises `OSError`."""
    first = next(Tail(path, whole=True).lines(), None)
    return None if first is None else obj((decode(first, dict) or {}).get("payload"))


class Rollout:
    """Follows one file. It skips the turns that were complete before `since_ns`."""

    def __init__(self, path: Path, since_ns: int, find_file: Callable[[str], Path | None]) -> None:
        self._meta, self._find_file = header(path) or {}, find_file
        self._thread = thread_of(path)
        self._born_ms = created_ms(self._thread)
        since_ns = max(0, since_ns - _CLOCK_SLACK_NS)
        self._offset = offset_before(
            path, since_ns, _MARKERS[_COMPLETE], lambda line: time_ns(line.get("timestamp"))
        )
        self.tail = Tail(path, self._offset, whole=True)
        version = re.match(r"0\.([1-9]\d*)\.", text(self._meta.get("cli_version")) or "")
        self._counts_rate_limits = bool(version and int(version[1]) <= _LAST_TO_COUNT_RATE_LIMITS)
        self._turns: dict[str, RecordedTurn] = {}
        self._turn = self._begin(path.stem[-36:], None, 0)  # for requests before any start
        self._turn.is_damaged = True
        self._is_copy = bool(self._meta.get("forked_from_id"))
        self._start = Payload()
        self._context: Payload | None = None
        self._settings: Json | None = None
        self._count: TokenCount | None = None
        self._repeats = 0  # of the count, since it last grew
        self._after_record = self._after_request = self._has_uncounted_record = False
        self._held: list[tuple[Tokens, int]] = []  # requests whose model is not known yet

    def read(self) -> list[RecordedTurn]:
        """Return all turns so far, apart from those that a fork has copied from its parent."""
        for raw in self.tail.lines(*_MARKERS.values()):
            if line := decode(raw, Line):
                self._take(line.kind, time_ns(line.timestamp), line.payload)
            else:
                self._turn.is_damaged = True
        return [
            turn
            for turn in self._turns.values()
            if turn.requests or (turn.started_ns and not self._is_inherited(turn.id))
        ]

    def _is_inherited(self, turn_id: str) -> bool:
        return 0 < created_ms(turn_id) < self._born_ms

    def _take(self, kind: str | None, at_ns: int, payload: Payload) -> None:
        turn = self._turn
        at_ns = at_ns or turn.last_ns
        if self._held and kind in (CONTEXT, _START, _COMPLETE, _ABORTED):
            self._release(payload if kind == CONTEXT else None)
        if kind == _START and (turn_id := text(payload.turn_id)):
            self._turn = self._turns.get(turn_id) or self._begin(turn_id, payload, at_ns)
            if turn is not self._turn:
                turn.outcome = turn.outcome or "died"
            self._start, self._is_copy = payload, self._is_inherited(turn_id)
            self._after_record, self._repeats = False, 0
        elif kind == _SETTINGS:
            self._settings = _settings_in(payload)
            return  # they may be for the next turn, so their time is not this turn's
        elif kind == CONTEXT:
            self._context, turn.model, turn.cwd = payload, text(payload.model), text(payload.cwd)
        elif kind == _RECORD:
            self._take_record(payload, at_ns)
        elif kind == _COUNT:
            self._take_count(TokenCount.of(payload), at_ns)
            turn.billing = (
                billing_of_plan(obj(payload.rate_limits).get("plan_type")) or turn.billing
            )
        elif kind == _SEARCH and is_search(payload.action) and not self._is_copy:
            turn.add(Tokens(web_searches=1), turn.model, at_ns)
        elif kind in (_COMPLETE, _ABORTED):
            turn.outcome = (
                "cancelled" if kind == _ABORTED else "failed" if payload.error else "passed"
            )
            turn.error_type = error_type(obj(payload.error).get("codex_error_info"))
        else:
            return
        self._turn.last_ns = max(self._turn.last_ns, at_ns)

    def _begin(self, turn_id: str, line: Payload | None, at_ns: int) -> RecordedTurn:
        meta, root = self._meta, text(line and line.root_turn_id)
        turn = self._turns[turn_id] = RecordedTurn(
            turn_id,
            root or turn_id,
            agent=agent_name(meta),
            thread=self._thread,
            names_root=root is not None,
            started_ns=at_ns,
            trigger=text(obj(line and line.turn_attribution).get("turn_trigger")),
            cwd=text(meta.get("cwd")),
            branch=text(obj(meta.get("git")).get("branch")),
            is_spawned="thread_spawn" in obj(obj(meta.get("source")).get("subagent")),
            provider=provider_name(meta.get("model_provider")),
        )
        return turn

    def _take_record(self, record: Payload, at_ns: int) -> None:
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

    def _take_count(self, new: TokenCount, at_ns: int) -> None:
        """Take the count that follows each request. It repeats the last if there was no usage.

        A compaction and an overflow each repeat the count once, and then give the context's size.
        """
        turn, after_record, after_request = self._turn, self._after_record, self._after_request
        before = self._count or (TokenCount() if after_record else self._earlier_count())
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
            is_unseen = by_server and not (after_request and turn.without_usage)
            turn.without_usage = max(int(is_unseen), turn.without_usage - (not is_unseen))
            self._repeats = 0
        elif has_grown and not is_recorded:
            turn.without_usage -= self._repeats * self._counts_rate_limits
            self._repeats = 0
            self._take_growth(before, new, at_ns)
        else:
            turn.without_usage += 1
            self._repeats += 1

    def _take_growth(self, before: TokenCount, new: TokenCount, at_ns: int) -> None:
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
        self._context = self._context or next(self._earlier(CONTEXT), Line("", Payload())).payload
        if self._settings is None:  # a thread's first turn on Codex 0.147 has none, so no tier
            found = next(self._earlier(_SETTINGS), None)
            self._settings = _settings_in(found.payload) if found else {}
        turn.tier, turn.started_ns = self._settings.get("service_tier"), turn.started_ns or at_ns
        turn.provider = provider_name(self._settings.get("model_provider_id")) or turn.provider
        turn.running_sum = turn.running_sum.plus(tokens)
        is_opening = turn is self._turn and turn.model is None
        if is_opening and self._settings.get("model") not in (None, self._context.model):
            self._held.append((tokens, at_ns))
        else:
            _add(turn, tokens, self._context, at_ns)

    def _release(self, new: Payload | None) -> None:
        """Add the compaction that opened a turn after a change of model.

        The earlier model ran it if the new one could not take over its context, because it is of
        another family or has a smaller window.
        """
        earlier, start = self._context or Payload(), self._start
        if new is None:
            new, self._turn.is_damaged = Payload(model=obj(self._settings).get("model")), True
        is_asked_for = start.root_turn_id and not start.turn_attribution
        is_foreign = earlier.comp_hash and new.comp_hash and earlier.comp_hash != new.comp_hash
        is_smaller = (self._count or TokenCount()).window != start.model_context_window
        context = earlier if (is_foreign or is_smaller) and not is_asked_for else new
        for tokens, at_ns in self._held:
            _add(self._turn, tokens, context, at_ns)
        self._held.clear()

    def _earlier(self, *kinds: str) -> Iterator[Line]:
        """Go back from where the reading began, and on through the files that this one follows."""
        path: Path | None = self.tail.path
        end: int | None = self._offset
        for _ in range(_MAX_FORKS):
            if path is None:
                return
            yield from last_lines(path, *kinds, end=end)
            base = obj(obj(header(path)).get("history_base"))
            path = self._find_file(text(base.get("thread_id")) or "")
            end = count(base.get("end_byte_offset"))

    def _earlier_count(self) -> TokenCount:
        for line in self._earlier(_COUNT, _RECORD):
            if line.kind == _RECORD:
                self._has_uncounted_record = True
            elif (found := TokenCount.of(line.payload)).total:
                return found
        return TokenCount()


def last_lines(path: Path, *kinds: str, end: int | None = None) -> Iterator[Line]:
    """Yield a rollout's lines of these kinds, the last one first."""
    for message in read_backwards(path, *map(_MARKERS.__getitem__, kinds), end=end):
        try:
            line = msgspec.convert(message, Line)
        except msgspec.ValidationError:
            continue
        if line.kind in kinds:
            yield line


def _settings_in(payload: Payload) -> Json:
    given = {name: value for name, value in obj(payload.thread_settings).items() if text(value)}
    return {"service_tier": "default"} | given


def _add(turn: RecordedTurn, tokens: Tokens, context: Payload, at_ns: int) -> None:
    if context.comp_hash:
        turn.catalogued.add(text(context.model))
    turn.add(tokens, text(context.model), at_ns)
