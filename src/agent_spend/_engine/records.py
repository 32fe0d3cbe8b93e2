"""Turns a send's tally into the row that the ledger takes, and the record that exporters take."""

from functools import reduce

from agent_spend._ledger.entries import Row
from agent_spend._model.events import Ended, Started
from agent_spend._model.parts import parts_of
from agent_spend._model.record import Record, Tokens, split
from agent_spend._model.tally import Tally
from agent_spend._model.totals import Settlement


def row_of(send_id: str, started: Started, found: Tally, now_ns: int) -> Row:
    """Returns a send's row. One that is still open is described as if it had died now."""
    ended_ns = found.ended.at_ns if found.ended else now_ns
    return Row(
        ended_ns=ended_ns,
        runtime=started.runtime,
        session_id=found.about.session_id,
        phase=started.phase,
        labels=started.labels,
        weights=found.weights,
        outcome=found.ended.outcome if found.ended else "died",
        unprompted=started.unprompted,
        reason=found.reason or (None if found.ended else "no_result"),
        estimated=found.estimated,
        send_id=send_id,
        billing=found.about.billing or started.billing,
        provider=found.about.provider,
        parts=parts_of(found, started.started_ns, ended_ns),
        project=found.about.project,
        branch=found.about.branch or None,
    )


def record_of(started: Started, found: Tally, row: Row, settlement: Settlement) -> Record:
    row, ended = row.settled(settlement), found.ended or Ended("died")
    spent = None if row.session_id is None or settlement.in_doubt else settlement.session.spent
    failed = row.outcome in ("failed", "died")
    return Record(
        runtime=row.runtime,
        session_id=row.session_id,
        model=found.about.model,
        provider=found.about.provider,
        outcome=row.outcome,
        error_type=ended.error_type or (row.outcome if failed else None),
        reason=row.reason,
        cost=row.cost,
        estimated=row.estimated or (settlement.no_baseline and found.fallback_estimated),
        cost_by_model={} if row.cost is None else split(row.cost, row.weights),
        tokens_by_model=found.tokens,
        tokens=reduce(Tokens.plus, found.tokens.values()) if found.tokens else None,
        session_cost=spent if spent or row.cost is not None else None,
        reported_total=found.claim.last,
        unprompted=row.unprompted,
        phase=row.phase,
        labels=row.labels,
        started_ns=started.started_ns,
        ended_ns=row.ended_ns,
        stopped_by=ended.stopped_by,
        traced_elsewhere=bool(found.about.traced_elsewhere),
        billing=row.billing,
    )
