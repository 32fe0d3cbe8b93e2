"""Keeps a turn's requests, whichever source shows them, and what is needed to price them."""

import json
import re
from collections import Counter
from dataclasses import dataclass, field
from typing import NamedTuple

from agent_spend._runtimes.codex.command import NAME
from agent_spend._runtimes.codex.messages import NOTHING, STORED_COUNTS, tokens_of
from agent_spend.plugin import FREE, Host, OpenSend, Report, SendInfo, Tokens, Usage
from agent_spend.plugin.tools import Json, items, parse, request_key, text

NO_COST = FREE.replace(cost_source="estimated")
STANDARD_TIERS = (None, "default", "auto")

_UNKNOWN_MODEL = re.compile(r"Model metadata for `([^`]+)` not found")
_LEFT_OUT = re.compile(r"Configured service tier `([^`]+)` is not advertised .*? model `([^`]+)`")
_MAX_WARNINGS = 1000


def report_free(send: OpenSend, *then: Report) -> None:
    """Say that a send is free if it has no requests. With no report it would be unmetered."""
    send.report(*([] if send.has_evidence else [NO_COST]), *then)


@dataclass(slots=True, eq=False)
class ThreadTurn:
    """Holds one turn of one thread. A send is a user's turn and the subagents' turns under it."""

    id: str
    root: str
    """The user's turn that led to this one."""
    model: str | None = None
    agent: str | None = None
    tier: str | None = None
    provider: str | None = None
    """A subagent can have another provider than its send, such as a local one."""
    usages: list[Usage] = field(default_factory=list)
    """Its requests and its web searches."""
    reported: int = 0
    """How many of those have been passed on."""
    tokens: Tokens = NOTHING
    requests: int = 0
    without_usage: int = 0
    """The requests that began to answer and left no usage."""
    _alike: Counter[Tokens] = field(default_factory=Counter)

    def add(self, tokens: Tokens, model: str | None, at_ns: int) -> None:
        """Add a request or a search, under an id on which the stream and the rollouts agree.

        The stream has no response ids and lacks some requests. So the id is made of the counts,
        and of the request's number among those with the same counts.
        """
        self._alike[tokens] += 1
        self.requests += not tokens.web_searches
        self.tokens = self.tokens.plus(tokens)
        usage = Usage.of(
            tokens,
            request_id=request_key(NAME, self.id, *tokens, self._alike[tokens]),
            at_ns=at_ns,
            model=model,
            provider=self.provider,
            service_tier=None if tokens.web_searches else self.tier,
            subagent=self.agent,
        )
        self.usages.append(usage)

    def take_new(self) -> list[Usage]:
        new, self.reported = self.usages[self.reported :], len(self.usages)
        return new


@dataclass
class Tiers:
    """Remembers the service tiers that Codex has left out of its requests.

    It does so if its catalogue has no such tier for the model. Its settings and rollouts still
    name the tier, and only a warning in its output says that it was not sent.
    """

    left_out: set[tuple[str, str]] = field(default_factory=set)
    """Pairs of a model and a tier. `*` stands for every tier that costs more than standard."""

    def take_warning(self, message: object) -> None:
        warning = text(message) if len(self.left_out) < _MAX_WARNINGS else None
        if match := _UNKNOWN_MODEL.match(warning or ""):
            self.left_out.add((match[1], "*"))
        elif match := _LEFT_OUT.match(warning or ""):
            self.left_out.add((match[2], match[1]))

    def as_sent(self, usage: Usage, tier: str | None) -> Usage:
        """Return a request with the tier that was asked for, if Codex sent that."""
        unknown = (usage.model, "*") in self.left_out and tier not in (*STANDARD_TIERS, "flex")
        is_left_out = unknown or (usage.model, tier) in self.left_out
        return usage.replace(service_tier=None if is_left_out else tier)


class Baseline(NamedTuple):
    """Holds a thread's last token total in the ledger, for a run that cannot read the rollout."""

    total: Tokens
    stale: bool = False
    """A later turn has ended without a total, so the next total includes what it spent."""
    model: str | None = None
    """The last turn's model. A compaction that opens the next turn still runs on it."""
    tier: str | None = None
    """The service tier. A resumed thread keeps it, whatever the command line says."""

    def saved(self) -> SendInfo:
        """Return the report that stores it. This JSON is part of the ledger's format."""
        return SendInfo(saved_state=json.dumps(self._asdict() | {"total": self.total[:4]}))

    @classmethod
    def load(cls, host: Host, thread_id: str | None) -> "Baseline | None":
        session = host.stored_session(NAME, thread_id)
        saved: Json = parse((session and session.saved_state) or "") or {}
        total = tokens_of(dict(zip(STORED_COUNTS, items(saved.get("total")), strict=False)))
        stale = saved.get("stale") is True
        return total and cls(total, stale, text(saved.get("model")), text(saved.get("tier")))
