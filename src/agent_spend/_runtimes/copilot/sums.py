"""The session's sums, which the journal has at each exit, against the requests that are known.

They are the last resort for CLI 1.0.80, which journals no requests, and a check on later releases.
"""

from collections.abc import Iterator, Sequence

from agent_spend._base.wire import Json, count, obj, text
from agent_spend._model.events import request_key
from agent_spend._runtimes.copilot import wire
from agent_spend._runtimes.copilot.wire import Usage

_ROUNDING = 1000  # nanodollars


def unlisted(run_id: str, before: Json, after: Json, listed: Sequence[Usage]) -> list[Usage]:
    """By model, what the sums grew by beyond the requests that are known one by one."""
    if "modelMetrics" not in before:
        return []
    requests = [usage for usage in listed if not usage.aside]
    old, new = obj(before["modelMetrics"]), obj(after.get("modelMetrics"))
    if any(usage.model not in new for usage in requests):
        return []
    return list(_growth(run_id, old, new, requests))


def unlisted_credits(
    run_id: str, before: Json, after: Json, listed: Sequence[Usage]
) -> list[Usage]:
    """What GitHub's total grew by beyond the requests' own credits, if they all have theirs."""
    old, new = (wire.money(sums.get("totalNanoAiu")) for sums in (before, after))
    if old is None or new is None or not all(usage.is_settled for usage in listed):
        return []
    rest = new - old - sum(usage.cost or 0 for usage in listed)
    key = request_key("copilot", run_id, "credits")
    return [Usage(None, None, rest, aside=True, hosted=True, key=key)] if rest > _ROUNDING else []


def _growth(run_id: str, before: Json, after: Json, listed: Sequence[Usage]) -> Iterator[Usage]:
    for model, metrics in after.items():
        new, old = obj(metrics), obj(before.get(model))
        known = [usage for usage in listed if usage.model == model]
        requests = _grown(old, new, "requests", "count") - len(known)
        if requests > 0:
            counts = {
                field: _grown(old, new, "usage", field)
                - sum(usage.tokens[place] for usage in known if usage.tokens)
                for place, field in enumerate(wire.TOKEN_FIELDS)
            }
            paid, paid_before = (wire.money(sums.get("totalNanoAiu")) or 0 for sums in (new, old))
            rest = paid - paid_before - sum(usage.cost or 0 for usage in known)
            key = request_key("copilot", run_id, "sums", text(model))
            cost = rest if rest > 0 else None
            yield Usage(text(model), wire.tokens(counts), cost, requests=requests, key=key)


def _grown(old: Json, new: Json, group: str, field: str) -> int:
    before, after = (count(obj(sums.get(group)).get(field)) or 0 for sums in (old, new))
    return after - before
