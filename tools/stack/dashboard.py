"""Generates the Grafana dashboard. After a change, run ``python -m stack.dashboard``."""

from __future__ import annotations

from typing import Any, TypeVar

from grafana_foundation_sdk.builders import (
    bargauge,
    common,
    dashboard,
    prometheus,
    stat,
    table,
    timeseries,
)
from grafana_foundation_sdk.cog.encoder import JSONEncoder
from grafana_foundation_sdk.models import common as style
from grafana_foundation_sdk.models import dashboard as model
from grafana_foundation_sdk.models.prometheus import PromQueryFormat

from stack.panels import DASHBOARD

SOURCE = style.DataSourceRef(type_val="prometheus", uid="${datasource}")
USD, SHARE = "currencyUSD", "percentunit"

SERVICE = 'job=~"$service"'
RUNTIME = 'agent_spend_runtime=~"$runtime"'
# Grafana puts in the name of the label that the viewer has chosen, which is `team` at first.
LABEL = "${label}"
VALUE = f'{LABEL}=~"$value"'
# A filter on a label that a metric lacks would empty its panel.
FILTERS = {
    "cost": [SERVICE, RUNTIME, VALUE],
    "cost_confirmed": [SERVICE, RUNTIME, VALUE],
    "sends": [SERVICE, RUNTIME, VALUE],
    "send_cost": [SERVICE, RUNTIME],
    "tokens": [SERVICE, RUNTIME],
    "phases": [SERVICE],
    "phase_cost": [SERVICE, VALUE],
}
CACHED, PROMPT = 'gen_ai_token_type="cache_read"', 'gen_ai_token_type!="output"'
# Grafana rounds a chart's end down to a step, so a point that looked back would miss the newest.
STEP = "[$__interval] offset -$__interval"
OPEN = f"agent_spend:sends_open:sum{{{SERVICE}, {RUNTIME}}}"
NO_LABEL = "The label's filter does not apply."
TRACES = (
    "${jaeger:raw}/search?service=${__data.fields.Service:percentencode}"
    "&tags=%7B%22gen_ai.conversation.id%22%3A%22${__data.fields.Session:percentencode}%22%7D"
    "&lookback=custom&start=${__from}000&end=${__to}000&limit=100"
)

Panel = TypeVar("Panel", stat.Panel, bargauge.Panel, timeseries.Panel, table.Panel)


def added(
    measure: str, *where: str, by: str = "", over: str = "[$__range]", filtered_as: str = ""
) -> str:
    """The sum of what the rules added to a measure."""
    filters = FILTERS[filtered_as or measure]
    matchers = ", ".join([f'agent_spend_added="{measure}"', *filters, *where])
    grouping = f" by ({by}) " if by else ""
    return f"sum{grouping}(sum_over_time(agent_spend:books{{{matchers}}}{over}))"


def share(measure: str, where: str) -> str:
    """Zero when none of the measure matches, but no value when there is none of it at all."""
    return f"({added(measure, where)} or vector(0)) / {added(measure)}"


def estimated_share() -> str:
    """A range can hold a confirmation without its estimate, which must not make it negative."""
    estimated = added("cost", 'agent_spend_cost_source="estimated"')
    unconfirmed = f"({estimated} or vector(0)) - ({added('cost_confirmed')} or vector(0))"
    return f"clamp_min({unconfirmed}, 0) / {added('cost')}"


def named(expr: str, label: str) -> str:
    return f'label_replace({expr}, "{label}", "(none)", "{label}", "")'


def base(panel: Panel, title: str, unit: str, width: int, about: str) -> Panel:
    panel.title(title).description(about).datasource(SOURCE).unit(unit).span(width).height(8)
    # Grafana's default colours turn any value above 80 red.
    panel.color_scheme(dashboard.FieldColor().mode(model.FieldColorModeId.PALETTE_CLASSIC))
    return panel


def query(expr: str, legend: str = "", ref: str = "A") -> prometheus.Dataquery:
    return prometheus.Dataquery().datasource(SOURCE).expr(expr).legend_format(legend).ref_id(ref)


def last_value() -> common.ReduceDataOptions:
    return common.ReduceDataOptions().calcs(["lastNotNull"])


def figure(title: str, expr: str, unit: str, about: str) -> stat.Panel:
    panel = base(stat.Panel(), title, unit, 4, about).height(4).reduce_options(last_value())
    panel.graph_mode(style.BigValueGraphMode.NONE).color_mode(style.BigValueColorMode.NONE)
    return panel.with_target(query(expr).instant())


def bars(title: str, unit: str, about: str, *queries: prometheus.Dataquery) -> bargauge.Panel:
    panel = base(bargauge.Panel(), title, unit, 8, about).min(0).reduce_options(last_value())
    panel.orientation(style.VizOrientation.HORIZONTAL).display_mode(style.BarGaugeDisplayMode.BASIC)
    return panel.targets([each.instant() for each in queries])


def ranking(title: str, expr: str, label: str, unit: str = USD, about: str = "") -> bargauge.Panel:
    ranked = f"sort_desc({named(expr, label)})"
    panel = bars(title, unit, about, query(ranked, f"{{{{{label}}}}}"))
    return panel.display_name(f"${{__field.labels.{label}}}")  # or a lone bar has no name


def spend_by(noun: str, label: str) -> bargauge.Panel:
    return ranking(f"Spend by {noun}", added("cost", by=label), label)


def spend_by_label() -> bargauge.Panel:
    """Copy the label to a fixed name, since a display name cannot hold a variable."""
    expr = f'label_join({added("cost", by=LABEL)}, "group", "", "{LABEL}")'
    return ranking("Spend by $label", f"sum by (group) ({expr})", "group")


def chart(title: str, expr: str, legend: str, unit: str, about: str) -> timeseries.Panel:
    panel = base(timeseries.Panel(), title, unit, 12, about).min(0)
    panel.interval("1m").max_data_points(100).show_points(style.VisibilityMode.ALWAYS)
    panel.legend(common.VizLegendOptions().show_legend(True))
    return panel.with_target(query(expr, legend).range())


def spend_over_time() -> timeseries.Panel:
    expr = added("cost", by="agent_spend_runtime", over=STEP)
    about = "Each bar is the spend that arrived in its interval."
    panel = chart("Spend over time", expr, "{{agent_spend_runtime}}", USD, about).span(24)
    panel.draw_style(style.GraphDrawStyle.BARS).bar_alignment(style.BarAlignment.AFTER)
    panel.fill_opacity(80).show_points(style.VisibilityMode.NEVER)
    return panel.stacking(common.StackingConfig().mode(style.StackingMode.NORMAL))


def open_now() -> stat.Panel:
    about = f"At the end of the range. A killed process's sends leave after 90 s. {NO_LABEL}"
    # After Prometheus restarts, a rule's last result would stand for five minutes.
    recent = f"{OPEN} and time() - timestamp({OPEN}) < 90"
    return figure("Sends under way", f"sum({recent}) or vector(0)", "short", about).height(8)


def open_over_time() -> timeseries.Panel:
    about = f"The most at once in each interval. A send between two exports is not seen. {NO_LABEL}"
    expr, legend = f"max_over_time({OPEN}{STEP})", "{{job}}: {{agent_spend_runtime}}"
    panel = chart("Sends under way over time", expr, legend, "short", about)
    return panel.span(20).no_value("No send was seen under way")


def cost_per_send() -> timeseries.Panel:
    """A long send's `cost` is spread over many steps. Its `send_cost` comes whole, at its end."""
    cost, sends = (
        added(measure, by="agent_spend_runtime", over=STEP, filtered_as="send_cost")
        for measure in ("send_cost", "sends")
    )
    about = f"The mean of the sends that ended. Unmetered sends pull it down. {NO_LABEL}"
    title = "Cost per send over time"
    return chart(title, f"{cost} / {sends}", "{{agent_spend_runtime}}", USD, about)


def send_quantiles() -> bargauge.Panel:
    """Buckets are too many to record, so this reads one hour of them from each process."""
    buckets = f"agent_spend_send_cost_bucket{{{SERVICE}, {RUNTIME}}}"
    now, before = (f"last_over_time({buckets}[1h]{offset})" for offset in ("", " offset 1h"))
    growth = f"sum by (le) ({now} - {before} or {now})"
    about = f"In the last hour of the range, interpolated between buckets. {NO_LABEL}"
    queries = [
        query(f"histogram_quantile({quantile}, {growth})", name, ref)
        for quantile, name, ref in [(0.5, "median", "A"), (0.95, "95th percentile", "B")]
    ]
    return bars("Cost of a send, last hour", USD, about, *queries).span(12)


def expensive_sessions() -> table.Panel:
    columns = {
        "gen_ai_conversation_id": "Session",
        "job": "Service",
        "agent_spend_runtime": "Runtime",
        LABEL: "Label",
    }
    costs = f"agent_spend:session_cost:dearest{{{', '.join(FILTERS['cost'])}}}[$__range]"
    top = f"topk(10, max by ({', '.join(columns)}) (max_over_time({costs})))"
    # Prometheus puts a service's namespace before its name, and Jaeger does not.
    expr = f'sort_desc(label_replace({top}, "job", "$1", "job", "[^/]*/(.*)"))'
    organize = {
        "excludeByName": {"Time": True},
        "indexByName": {name: index for index, name in enumerate([*columns, "Value"])},
        "renameByName": columns | {"Value": "Cost"},
    }
    link = {"title": "Traces in Jaeger", "url": TRACES, "targetBlank": True}
    about = (
        "Sessions that spent in this range, each with its whole cost. Click one for its traces."
        " A row with no session is the most expensive send that had none."
    )
    return (
        base(table.Panel(), "Most expensive sessions", "string", 24, about)
        .height(11)
        .with_target(query(expr).instant().format(PromQueryFormat.TABLE))
        .with_transformation(model.DataTransformerConfig(id_val="organize", options=organize))
        .override_by_name("Cost", [model.DynamicConfigValue("unit", USD)])
        .override_by_name("Session", [model.DynamicConfigValue("links", [link])])
    )


def budgets() -> timeseries.Panel:
    # A budget for everyone has no such label, and binds each of them.
    expr = f'max_over_time(agent_spend:budget_utilization:max{{{LABEL}=~"$value|"}}{STEP})'
    for short, label in {"budget": "key", "per": "period"}.items():
        expr = f'label_replace({expr}, "{short}", "$1", "agent_spend_budget_{label}", "(.*)")'
    expr = f"max without (agent_spend_budget_key, agent_spend_budget_period) ({expr})"
    about = "Spend as a share of each shared budget's limit. Only the label's filter applies."
    # A budget can be on any label, so the legend shows them all.
    panel = chart("Budgets used", expr, "__auto", SHARE, about).span(24).axis_soft_max(1)
    return panel.no_value("No shared budget is in use")


def rows() -> dict[str, list[Any]]:
    unmetered = 'agent_spend_unmetered="true"'
    reason, phase = "agent_spend_unmetered_reason", "agent_spend_phase_name"
    outcome = "agent_spend_phase_outcome"
    failed = f'{outcome}!="passed"'
    return {
        "Total": [
            figure(
                "Spend",
                added("cost"),
                USD,
                "With what the sends under way have spent. A lower bound if any send is unmetered.",
            ),
            figure(
                "Unmetered sends",
                share("sends", unmetered),
                SHARE,
                "Sends for which part of the cost may be missing.",
            ),
            figure(
                "Estimated spend",
                estimated_share(),
                SHARE,
                "Dollars priced from tokens that the runtime has not confirmed, or not yet.",
            ),
            figure("Sends", added("sends"), "short", "Those that ended, metered or not."),
            figure(
                "Cost per send",
                f"{added('cost')} / {added('sends')}",
                USD,
                "Spend divided by the sends that ended, so it reads high while a long one runs.",
            ),
            figure(
                "Cache share",
                f"({added('tokens', CACHED)} or vector(0)) / {added('tokens', PROMPT)}",
                SHARE,
                f"Input tokens that were read from the cache. {NO_LABEL}",
            ),
            spend_over_time(),
        ],
        "Under way": [open_now(), open_over_time()],
        "Where it went": [
            spend_by_label(),
            spend_by("service", "job"),
            spend_by("phase", phase),
            spend_by("runtime", "agent_spend_runtime").span(12),
            spend_by("model", "gen_ai_request_model").span(12),
            expensive_sessions(),
        ],
        "Sends and phases": [
            cost_per_send(),
            send_quantiles(),
            ranking(
                "Spend on failed phases",
                added("phase_cost", failed, by=phase),
                phase,
                about="Every outcome but passed. The runtime filter does not apply.",
            ),
            ranking(
                "Phases by outcome",
                added("phases", by=outcome),
                outcome,
                "short",
                "Only the service filter applies.",
            ),
            ranking("Unmetered by reason", added("sends", unmetered, by=reason), reason, "short"),
        ],
        "Budgets": [budgets()],
    }


def label_filter(name: str, label: str) -> dashboard.QueryVariable:
    """A send under way has only its cost recorded, and an unmetered one may have none."""
    return (
        dashboard.QueryVariable(name)
        .label(name.title())
        .datasource(SOURCE)
        .query(f'label_values(agent_spend:books{{agent_spend_added=~"cost|sends"}}, {label})')
        .refresh(model.VariableRefresh.ON_TIME_RANGE_CHANGED)
        .sort(model.VariableSort.ALPHABETICAL_ASC)
        .multi(True)
        .include_all(True)
        .all_value(".*")  # unlike a list of every value, this takes in spend with no such label
        .current(model.VariableOption(text="All", value="$__all"))
    )


def render() -> str:
    jaeger = "http://localhost:16686"
    board = (
        dashboard.Dashboard("Agent spend")
        .uid("agent-spend")
        .tags(["agent-spend"])
        .time("now-24h", "now")
        .refresh("1m")
        .with_variable(
            dashboard.DatasourceVariable("datasource").label("Data source").type("prometheus")
        )
        .with_variable(label_filter("service", "job"))
        .with_variable(
            dashboard.TextBoxVariable("label")
            .label("Label")
            .default_value("team")
            .current(model.VariableOption(text="team", value="team"))
        )
        .with_variable(label_filter("value", LABEL))
        .with_variable(label_filter("runtime", "agent_spend_runtime"))
        .with_variable(
            dashboard.TextBoxVariable("jaeger")
            .label("Jaeger")
            .default_value(jaeger)
            .current(model.VariableOption(text=jaeger, value=jaeger))
        )
    )
    for title, panels in rows().items():
        board.with_row(dashboard.Row(title))
        for panel in panels:
            board.with_panel(panel)
    built = board.build()
    for number, panel in enumerate(built.panels or [], start=1):
        panel.id_val = number
    return JSONEncoder(sort_keys=True, indent=2).encode(built) + "\n"


if __name__ == "__main__":
    DASHBOARD.write_text(render())
