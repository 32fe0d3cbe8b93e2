"""Reads the CLI's running totals, and works out how far one has grown.

A resumed total starts at the one that the session last saved, except on the oldest CLIs. If the
first result does not give its own cost, that baseline comes from the transcript or the ledger.
"""

import json
import re
from collections.abc import Iterable
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from agent_spend._runtimes.claude import messages, sessions
from agent_spend._runtimes.claude.messages import ApiUsage, Line, ModelUsage, among
from agent_spend._runtimes.claude.sessions import QUEUED, TIME, backwards
from agent_spend._runtimes.claude.start import SESSION_ID, StartOptions, newest_first
from agent_spend.plugin import Host, Tokens
from agent_spend.plugin.tools import (
    ROUNDING,
    Json,
    Tail,
    convert,
    obj,
    parse,
    read_backwards,
    size,
    text,
    usd,
)

_FIRST_TO_SAVE_TOTALS = (2, 1, 277)
_PROVIDERS = {"bedrock": messages.BEDROCK, "vertex": messages.VERTEX}
_PROVIDERS["foundry"] = "azure.ai.inference"
_MAX_MODELS = 64
_SIGKILL = (-9, 137)
_TOTAL, _REPLY = b'"cost-state"', b'"assistant"'
_PARENTS_TO_TRY = 20


class ModelSpend(NamedTuple):
    """One model's part of some spend."""

    cost: int
    tokens: Tokens
    guessed: bool = False
    """The CLI does not know the model, and made up a price."""
    negotiated: bool = False
    """It is at the rates of the organisation's `modelPricing` setting."""
    admits_guesses: bool = False
    """The CLI is new enough to say when it has guessed."""


class Spend(NamedTuple):
    """A running total, or the difference of two. `models` is empty if no breakdown adds up."""

    cost: int
    models: dict[str, ModelSpend]

    @property
    def tokens(self) -> Tokens:
        return Tokens.sum(share.tokens for share in self.models.values())

    @property
    def main_model(self) -> str:
        return max(self.models, key=lambda model: self.models[model].cost)

    def since(self, earlier: "Spend") -> "Spend | None":
        """Return the growth over an earlier total, or None if this one cannot come from it."""
        if not earlier.cost:
            return self
        if self.cost - earlier.cost < -ROUNDING:
            return None
        cost, grown = max(0, self.cost - earlier.cost), {}
        for model, share in self.models.items() if earlier.models else ():
            part, tokens = share.cost, share.tokens
            if (before := earlier.models.get(model)) is not None:
                part, tokens = part - before.cost, tokens.minus(before.tokens)
                if not tokens.consistent:  # only some versions count one-hour writes apart
                    tokens = tokens._replace(cache_write_1h=0)
                    if not tokens.consistent:
                        return None
            if part > 0 or any(tokens):
                grown[model] = ModelSpend(max(part, 0), tokens, *share[2:])
        return Spend(cost, grown if _adds_up(grown, cost) else {})

    def plus(self, model: str, cost: int, tokens: Tokens) -> "Spend":
        model = among(model, self.models) or model
        before = self.models.get(model, ModelSpend(0, Tokens()))
        share = ModelSpend(before.cost + cost, before.tokens.plus(tokens))
        models = self.models | {model: share} if _adds_up(self.models, self.cost) else {}
        return Spend(self.cost + cost, models)

    def minus(self, model: str, cost: int, tokens: Tokens) -> "Spend":
        """Take off one of its requests, whose reply may spell the model in another way."""
        if not self.models:
            return Spend(max(0, self.cost - cost), {})
        name = among(model, self.models) or self.main_model
        before = self.models[name]
        rest = before.tokens.minus(tokens)
        rest = rest._replace(cache_write_1h=max(0, rest.cache_write_1h))
        left = before.cost - cost if before.cost - cost > ROUNDING else 0
        share = before._replace(cost=left, tokens=rest if rest.consistent else Tokens())
        models = self.models | {name: share}
        return Spend(sum(share.cost for share in models.values()), models)

    def count_rest(self, counted: dict[str, Tokens]) -> dict[str, Tokens]:
        """Return its tokens that are not yet counted, by model, and count them.

        This compares the session's whole life. So a total that lacks something, as after a kill,
        can make the result too low, but nothing is ever counted twice.
        """
        rests: dict[str, Tokens] = {}
        for asked, share in self.models.items():
            name = among(asked, rests) or messages.without_context(asked)
            rests[name] = rests.get(name, Tokens()).plus(share.tokens)
        if not rests:
            return {}
        main = priced_as = among(self.main_model, rests) or ""
        for model, tokens in counted.items():
            if (own := among(model, rests)) is None and messages.is_foreign(model):
                priced_as = model  # a gateway answered with another model
            rests[own or main] = rests[own or main].minus(tokens)
        found = {}
        for name, rest in rests.items():
            name = priced_as if name == main else name
            counted[name] = counted.get(name, Tokens()).plus(Tokens._make(max(0, n) for n in rest))
            # Only some versions count one-hour writes apart.
            found[name] = rest._replace(cache_write_1h=max(0, rest.cache_write_1h))
        is_sound = all(tokens.consistent for tokens in found.values())
        return {name: tokens for name, tokens in found.items() if is_sound and any(tokens)}

    def to_state(self) -> str:
        """Write it as a session's `saved_state`. The form is part of the ledger's format."""
        models = {name: [share.cost, *share.tokens] for name, share in self.models.items()}
        return json.dumps({"cost": self.cost, "models": models}, separators=(",", ":"))

    @staticmethod
    def from_state(state: str | None) -> "Spend | None":
        saved = parse(state or "") or {}
        try:
            rows = saved["models"].items()
            models = {name: ModelSpend(row[0], Tokens(*row[1:])) for name, row in rows}
            return Spend(int(saved["cost"]), models)
        except (KeyError, TypeError, AttributeError):
            return None


NOTHING = Spend(0, {})


class Result:
    """Holds the figures of a `result` line. With no line, it stands for the total saved at exit."""

    def __init__(self, line: Json) -> None:
        self.line = line
        self.tokens = usage.tokens if (usage := convert(line.get("usage"), ApiUsage)) else None
        """Those of the main loop, in this turn."""
        self.breakdown = _by_model(line.get("modelUsage"))
        self.total = _running_total(line.get("total_cost_usd"), self.breakdown)
        self.spend: Spend | None = None
        """How far the total has grown. It stays None if the total or its baseline is unknown."""
        self.is_certain = True

    @property
    def provider(self) -> str | None:
        model, entry = next(iter(obj(self.line.get("modelUsage")).items()), ("", None))
        name = text(obj(entry).get("provider"))
        return _PROVIDERS.get(name, "anthropic") if name else messages.cloud_of(model)

    @property
    def lacks_usage(self) -> bool:
        """Whether a model has answered, and all of its counts are zero."""
        if any(self.tokens or ()) or not self.line.get("num_turns") or self.line.get("is_error"):
            return False
        shares = self.total.models.values() if self.total else ()
        return any(not share.cost and not any(share.tokens) for share in shares)


class RunningTotal:
    """Keeps one process's running total. A command may resume a session without showing it."""

    def __init__(self, host: Host, start: StartOptions) -> None:
        self._host, self._start = host, start
        self.version: str | None = None
        self._last: Spend | None = None
        self._is_first, self._cleared = True, False

    @property
    def are_saved(self) -> bool:
        return saves_totals(self.version)

    def clear(self) -> None:
        """Start at zero, as the new session does after `/clear`."""
        self._last, self._is_first, self._cleared = NOTHING, False, True

    async def find_spend(self, result: Result, session_id: str) -> None:
        """Set a result's `spend`."""
        total = result.total
        spend = total.since(self._last) if total and self._last else None
        # Within a process the totals agree with the result's own figure, and cannot repeat.
        if spend is None or self._cleared:
            spend = _by_model(result.line.get("model_usage_since_last_result")) or spend
        if spend is None and self._is_first and total is not None:
            spend, result.is_certain = await self._first_growth(total, result.tokens, session_id)
        if total and not total.models and result.breakdown and result.breakdown.models:
            result.is_certain = False  # the breakdown does not add up to the total
        result.spend, self._last, self._is_first, self._cleared = spend, total, False, False

    async def _first_growth(
        self, total: Spend, turn: Tokens | None, session_id: str
    ) -> tuple[Spend | None, bool]:
        if not self.are_saved or _explains(turn, total):
            return total, True
        saved = await self._host.in_thread(_restored_total, self._start, session_id)
        if saved and (spend := _growth(total, saved, turn)):
            return spend, True
        # The CLI restored the last total that we saw, unless a process was killed, ran beside
        # another, or spent after its last result. Tokens that match rule that out.
        last = self._stored(session_id)
        if last and (spend := _growth(total, last, turn)):
            return spend, turn is None or not spend.models or _explains(turn, spend)
        if self._start.resumed or last:
            return None, True
        # The tokens beyond the turn's are a subagent's, unless a wrapper has resumed a session.
        is_new = not self._start.args or self._start.new_id == session_id
        return total, is_new or turn is None or not total.models

    async def at_exit(self, session_id: str, exit_code: int | None) -> Result:
        """Read the total that the process saved as it exited."""
        result = Result({})
        if self._is_first:
            restored = await self._host.in_thread(_restored_total, self._start, session_id)
            self._last = restored or (None if self._start.resumed else NOTHING)
        if self._last is not None and self._saves(exit_code):
            total = await self._host.in_thread(_total_at_exit, self._start, session_id)
            if total and (spend := total.since(self._last)):
                result.total, result.spend, self._last, self._is_first = total, spend, total, False
        return result

    def estimate_saved(
        self, session_id: str, exit_code: int | None, paid: Iterable[tuple[str, int, Tokens]]
    ) -> Spend | None:
        """Stand in for a saved total that is out of reach, so that no later send pays again."""
        if not self._saves(exit_code):
            return None
        total = self._last or self._stored(session_id)
        for request in paid:
            total = total and total.plus(*request)
        return total

    def _saves(self, exit_code: int | None) -> bool:
        return self.are_saved and exit_code not in _SIGKILL

    def _stored(self, session_id: str) -> Spend | None:
        parent_id = self._start.resume_id if self._start.fork else None
        session = self._host.stored_session("claude", parent_id or session_id)
        return Spend.from_state(session.saved_state if session else None)


def saves_totals(version: object) -> bool:
    """Return whether a CLI saves its total in the transcript as it exits, for a resume to use."""
    numbers = re.match(r"(\d+)\.(\d+)\.(\d+)", text(version) or "")
    return not numbers or tuple(map(int, numbers.groups())) >= _FIRST_TO_SAVE_TOTALS


def _restored_total(start: StartOptions, session_id: str) -> Spend | None:
    """Return the total that a process started from, whatever its command says."""
    path = sessions.find(start, session_id)
    if start.fork and start.resume_id and SESSION_ID.fullmatch(start.resume_id):
        path = sessions.find(start, start.resume_id)
    elif path is not None:
        path = _forked_from(start, path)
    if path is None:
        return None
    # A total has no time, so take the last one before any line that is newer than the start.
    end, passed, newer = size(path), 0, 0
    for line in backwards(path, _TOTAL, TIME, end=end):
        if line.type == "cost-state":
            passed += 1
        elif line.at_ns >= start.started_ns:
            newer = passed
        elif line.at_ns:
            break
    # The total can be far back, so this second search does not parse the lines in between.
    totals = (saved_total(it) for it in backwards(path, _TOTAL, end=end) if it.type == "cost-state")
    return next(islice(totals, newer, None), NOTHING)


def _forked_from(start: StartOptions, path: Path) -> Path | None:
    """Return the parent's transcript, or the given one if this process did not fork a session."""
    if next(Tail(path).read_as(Line, TIME), Line()).at_ns < start.started_ns and not start.fork:
        return path
    older = (line for line in backwards(path, _REPLY) if 0 < line.at_ns < start.started_ns)
    if (copied := next((line for line in older if line.type == "assistant"), None)) is None:
        return path
    if parent_id := text(copied.request_session_id):
        return sessions.find(start, parent_id)
    # Older CLIs do not name the parent. `--continue` takes the folder's newest session.
    uuid = (text(copied.uuid) or "\0").encode()
    near = [other for other in newest_first([path.parent], "*.jsonl") if other != path]
    return next((it for it in near[:_PARENTS_TO_TRY] if any(read_backwards(it, uuid))), None)


def _total_at_exit(start: StartOptions, session_id: str) -> Spend | None:
    path = sessions.find(start, session_id)
    for line in backwards(path, _TOTAL, _REPLY, QUEUED) if path else ():
        if line.type in ("cost-state", "assistant", "queue-operation"):
            return saved_total(line) if line.type == "cost-state" else None
    return None


def saved_total(line: Line) -> Spend | None:
    """Read a `cost-state` line. It says that some price was guessed, but not which."""
    total = _running_total(line.total_cost_usd, _by_model(line.model_usage))
    if total is None or line.has_unknown_model_cost is None:
        return total
    guessed, shares = bool(line.has_unknown_model_cost), total.models.items()
    models = {name: it._replace(guessed=guessed, admits_guesses=True) for name, it in shares}
    return Spend(total.cost, models)


def _explains(turn: Tokens | None, spend: Spend) -> bool:
    """Return whether the main loop's tokens in this turn account for all of the spend."""
    if turn is None or not any(turn):
        return spend.cost == 0
    return bool(spend.models) and spend.tokens[:4] == turn[:4]


def _growth(total: Spend, baseline: Spend, turn: Tokens | None) -> Spend | None:
    """Return the growth only if it includes the turn's tokens, as any true growth does."""
    growth = total.since(baseline)
    if not (growth and turn and total.models) or (baseline.cost and not baseline.models):
        return growth
    return growth if min(growth.tokens.minus(turn)[:4]) >= 0 else None


def _adds_up(models: dict[str, ModelSpend], cost: int) -> bool:
    return abs(sum(share.cost for share in models.values()) - cost) <= ROUNDING


def _by_model(model_usage: object) -> Spend | None:
    """Read a `modelUsage`, or return None if any of it is malformed."""
    if not isinstance(model_usage, dict) or len(model_usage) > _MAX_MODELS:
        return None
    models = {}
    for model, given in model_usage.items():
        it = convert(given, ModelUsage)
        if it is None or (cost := usd(it.cost_usd)) is None or text(model) is None:
            return None
        basis = it.cost_basis
        guessed = basis == "unknown" if basis else messages.is_foreign(model)
        models[model] = ModelSpend(cost, it.tokens, guessed, basis == "managed", bool(basis))
    return Spend(sum(share.cost for share in models.values()), models)


def _running_total(dollars: object, breakdown: Spend | None) -> Spend | None:
    """Read a result's running total.

    On a result that an old CLI held back, the breakdown is newer than the total.
    """
    if (cost := usd(dollars)) is None:
        return breakdown if breakdown and breakdown.models else None
    if breakdown is None:
        return Spend(cost, {})
    is_old = not any(share.admits_guesses for share in breakdown.models.values())
    if breakdown.cost == cost or (is_old and breakdown.cost > cost):
        return breakdown
    return Spend(cost, breakdown.models if abs(breakdown.cost - cost) <= ROUNDING else {})
