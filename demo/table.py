"""The demo's output."""

from collections.abc import Iterator

from harness.otlp import OtlpSink

ROW = "{:<11}{:<14}{:>13}{:>13}{:>13}  {}"


def usd(amount: float | None) -> str:
    return "-" if amount is None else f"${amount:.8f}"


def lines(sink: OtlpSink, billed: list[tuple[str, float]]) -> Iterator[str]:
    yield ROW.format("phase", "send", "CLI's total", "exported", "billed", "unmetered")
    reported = exported = 0.0
    for span, (name, bill) in zip(sink.sends, billed, strict=True):
        get = span.attributes.get
        total, cost = get("agent_spend.session.reported_cost.usd"), get("agent_spend.cost.usd")
        flag = (
            f"yes ({get('agent_spend.unmetered.reason')})" if get("agent_spend.unmetered") else "no"
        )
        yield ROW.format(
            get("agent_spend.phase.name"), name, usd(total), usd(cost), usd(bill), flag
        )
        reported += total or 0
        exported += cost or 0
    whole_bill = sum(bill for _, bill in billed)
    yield ROW.format("sum", "", usd(reported), usd(exported), usd(whole_bill), "").rstrip()
    yield ""
    counter, gauge = sink.total("agent_spend.cost"), sink.total("agent_spend.session.cost")
    yield f"The cost counter says {usd(counter)}, and the session's gauge {usd(gauge)}."
