"""Lays out the demo's output."""

from collections.abc import Iterator

from harness.otlp import OtlpSink, Span

ROW = "{:<11}{:<14}{:>13}{:>13}{:>13}  {}"


def usd(amount: float | None) -> str:
    return "-" if amount is None else f"${amount:.8f}"


def note(span: Span) -> str:
    notes = []
    if budget := span.attributes.get("agent_spend.stopped_by"):
        notes.append(f"stopped by {budget}")
    if reason := span.attributes.get("agent_spend.unmetered.reason"):
        notes.append(f"unmetered ({reason})")
    return ", ".join(notes)


def lines(sink: OtlpSink, billed: list[tuple[str, float]]) -> Iterator[str]:
    yield ROW.format("phase", "send", "CLI's total", "exported", "billed", "note")
    reported = exported = 0.0
    for span, (name, bill) in zip(sink.sends, billed, strict=True):
        get = span.attributes.get
        total, cost = get("agent_spend.session.reported_cost.usd"), get("agent_spend.cost.usd")
        amounts = map(usd, (total, cost, bill))
        yield ROW.format(get("agent_spend.phase.name"), name, *amounts, note(span)).rstrip()
        reported += total or 0
        exported += cost or 0
    whole_bill = sum(bill for _, bill in billed)
    yield ROW.format("sum", "", usd(reported), usd(exported), usd(whole_bill), "").rstrip()
    yield ""
    counter, gauge = sink.total("agent_spend.cost"), sink.total("agent_spend.session.cost")
    yield f"The cost counter says {usd(counter)}, and the session's gauge {usd(gauge)}."


def framework_lines(sink: OtlpSink, bill: float) -> Iterator[str]:
    send = sink.sends[-1].attributes
    agent, session = send["gen_ai.agent.name"], send["gen_ai.conversation.id"]
    cost = send["agent_spend.cost.usd"]
    yield f"agent {agent}, session {session}: exported {usd(cost)}, billed {usd(bill)}"
    for span in sink.spans:
        if part := span.attributes.get("agent_spend.subagent.cost.usd"):
            yield f"  of which its subagent {span.attributes['gen_ai.agent.name']}: {usd(part)}"
