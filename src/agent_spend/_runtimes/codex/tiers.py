"""Codex leaves a service tier out of a request if its catalogue has no such tier for the model.

Its settings and rollouts still name the tier. Only a warning tells, and no rollout has that.
"""

import re
from collections.abc import Container, Iterable, Sequence

from agent_spend._base.wire import text
from agent_spend._model.events import Charge, Event, Unmetered

_UNKNOWN_MODEL = re.compile(r"Model metadata for `([^`]+)` not found")
_LEFT_OUT = re.compile(r"Configured service tier `([^`]+)` is not advertised .*? model `([^`]+)`")
_ALWAYS_SENT = (None, "default", "auto", "flex")
"""Apart from `flex` on Codex 0.147, which warns of that and leaves it out of the rollout too."""
_DEARER = "*"
_MAX_WARNINGS = 1000


class Tiers:
    def __init__(self, left_out: Iterable[Sequence[str]] = ()) -> None:
        self.left_out: set[tuple[str, ...]] = set(map(tuple, left_out))
        """Pairs of a model and a tier."""

    def take_warning(self, message: object) -> None:
        warning = text(message) if len(self.left_out) < _MAX_WARNINGS else None
        if match := _UNKNOWN_MODEL.match(warning or ""):
            self.left_out.add((match[1], _DEARER))
        elif match := _LEFT_OUT.match(warning or ""):
            self.left_out.add((match[2], match[1]))

    def as_sent(self, charge: Charge) -> Charge:
        unknown = (charge.model, _DEARER) in self.left_out and charge.tier not in _ALWAYS_SENT
        left_out = unknown or (charge.model, charge.tier) in self.left_out
        return charge._replace(tier=None) if left_out else charge


def as_recorded(
    charge: Charge, catalogued: Container[str | None], assumed: str | None
) -> list[Event]:
    """A recorded charge, for whoever hears no warnings. A tier in doubt makes it a lower bound.

    `assumed` is the tier that the settings suggest, in case the rollout names none.
    """
    tier = charge.tier or assumed
    offered = tier == "priority" and charge.model in catalogued
    if tier in (None, "default", "auto") or (charge.tier and (offered or tier == "flex")):
        return [charge]
    return [charge._replace(tier=tier if tier == "flex" else None), Unmetered("unpriced")]
