"""Writes a report as one web page, which has no script and loads nothing."""

from collections import Counter
from collections.abc import Sequence
from datetime import datetime, timedelta
from html import escape
from string import Template
from xml.etree.ElementTree import tostring

import pygal
from pygal.style import Style

from agent_spend._base.values import dollars
from agent_spend._cli import status
from agent_spend._cli.printing import display_name, money, printable
from agent_spend._cli.report import layout
from agent_spend._cli.report.dimensions import grouping
from agent_spend._cli.report.totals import Query, SpendReport, add_up
from agent_spend._cli.tables import Table
from agent_spend._ledger.store import Store

_ROWS = 15
_COLORS = "#3567c4", "#e58a2b", "#2f9e77", "#cf4f5b", "#8763c9", "#4fb6d6", "#d6b52f", "#d97fb8"
_OTHERS_COLOR = "#aab1bb"
_HOURS_IN = {"hour": 1, "day": 24, "week": 168, "month": 730}
_MAX_BARS, _MAX_BARS_IF_ASKED = 100, 400
_AXIS_LABELS = 7

_PAGE = Template("""\
<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<meta name="viewport" content="width=device-width, initial-scale=1">
<title>$title</title>
<style>
body { font: 15px/1.45 system-ui, sans-serif; color: #1d2430; max-width: 62em; margin: 1.5em auto;
  padding: 0 1em; overflow-wrap: anywhere }
h1 { font-size: 1.35em } h2 { font-size: 1.05em; margin: 1.4em 0 .4em }
dl, ul { display: flex; flex-wrap: wrap; gap: .2em 1.5em; margin: 0; padding: 0; list-style: none }
dl { column-gap: 3.5em } dd { font-size: 1.7em; font-weight: 600; margin: 0 }
dt, th, p { color: #5b6573; font-weight: 400 } p { margin: .3em 0 }
li i { display: inline-block; width: .8em; height: .8em; margin-right: .4em }
section { overflow-x: auto } table { border-collapse: collapse; width: 100% }
th, td { padding: .25em .6em; border-bottom: 1px solid #e4e7eb; text-align: left }
.figure { text-align: right; white-space: pre; font-variant-numeric: tabular-nums }
.total { font-weight: 600 } pre { white-space: pre-wrap }
</style>
<h1>$title</h1>
$body
</html>
""")


def page(store: Store, query: Query, top: int | None) -> str:
    """Return the page. A period in the query sets the bars, and the other dimensions the rows."""
    names = [name for name in query.by.names if name not in _HOURS_IN]
    report = add_up(store, query._replace(by=grouping(names or ["model"])))
    if report.groups:
        total, rows = report.total, layout.to_table(report.top(top or _ROWS))
        cards = {
            "Total": rows.figures[0][-1],
            "Sends": f"{total.sends:,}",
            "Unmetered sends": f"{total.unmetered:,} ({total.unmetered / (total.sends or 1):.1%})",
        }
        items = (f"<div><dt>{name}</dt><dd>{value}</dd></div>" for name, value in cards.items())
        parts = [f"<dl>{''.join(items)}</dl>", _chart(store, report, _period(report, query))]
        parts.append(_table(rows._replace(title="Most expensive")))
    else:
        parts = ["<pre>", *map(_text, layout.why_empty(store, report).splitlines()), "</pre>"]
    parts += [_table(it._replace(title="Budgets")) for it in status.budget_tables(store, _ROWS)]
    parts.append(f"<p>Made by agent-spend on {datetime.now():%Y-%m-%d at %H:%M}.</p>")
    return _PAGE.substitute(title=_text(layout.title(report.query)), body="\n".join(parts))


def _chart(store: Store, report: SpendReport, period: str) -> str:
    """Draw spend over time. The most expensive rows get a colour each, and the rest share one."""
    query = report.query
    over_time = add_up(store, query._replace(by=grouping([period, *query.by.names])))
    times = over_time.periods(over_time.query.by.fields[0])
    size = len(over_time.query.by.fields) - 1
    stacks = {key[:size]: Counter[str]() for key in list(report.groups)[: len(_COLORS)]}
    names, others = [", ".join(map(display_name, key)) for key in stacks], Counter[str]()
    for key, total in over_time.groups.items():
        stacks.get(key[1:], others)[key[0]] += total.cost
    names += [f"({len(report.groups) - len(stacks):,} more)"] if others else []
    colors = [*_COLORS[: len(stacks)], _OTHERS_COLOR]
    chart = pygal.StackedBar(
        width=960,
        height=330,
        margin=6,
        margin_right=40,
        js=[],
        show_legend=False,
        x_labels=times,
        x_labels_major=times[:: -(-len(times) // _AXIS_LABELS)],
        show_minor_x_labels=False,
        truncate_label=-1,
        max_scale=6,
        value_formatter=lambda usd: f"${usd:,.10g}",
        no_data_text="No cost is known",
        style=Style(
            colors=colors,
            background="transparent",
            plot_background="transparent",
            font_family="system-ui, sans-serif",
            label_font_size=13,
            major_label_font_size=13,
            no_data_font_size=20,
            guide_stroke_color="#d5d9df",
            major_guide_stroke_color="#d5d9df",
            opacity=1,
            stroke_opacity=0,
        ),
    )
    for name, costs in zip(map(printable, names), [*stacks.values(), others], strict=False):
        bars = (
            {"value": dollars(costs[at]), "tooltip": f"{at}, {name}: {money(costs[at])}"}
            for at in times
        )
        chart.add("", [bar if bar["value"] else None for bar in bars])
    svg = chart.render_tree()
    for parent in list(svg.iter()):  # these serve only the library's own tooltips
        parent[:] = [it for it in parent if it.tag not in ("script", "desc")]
    svg.remove(svg.find("title"))
    legend = (
        f'<li><i style="background: {color}"></i>{_text(name)}</li>'
        for name, color in zip(names, colors, strict=False)
    )
    drawn = tostring(svg, encoding="unicode")
    return f"<h2>Each {period}</h2>\n{drawn}\n<ul>{''.join(legend)}</ul>"


def _period(report: SpendReport, query: Query) -> str:
    """Choose the shortest period that gives bars which are wide enough to see."""
    hours = (report.span[1] - report.span[0]) / timedelta(hours=1)
    asked = [it for it in _HOURS_IN if it in query.by.names]
    fitting = [it for it in asked if hours / _HOURS_IN[it] <= _MAX_BARS_IF_ASKED]
    fitting += [it for it, length in _HOURS_IN.items() if hours / length <= _MAX_BARS]
    return fitting[0] if fitting else "month"


def _table(it: Table) -> str:
    def row(tag: str, cells: Sequence[str], is_total: bool = False) -> str:
        kinds = ["name"] * len(it.names) + ["figure"] * len(it.all_figures)
        texts = (
            f'<{tag} class="{kind}{" total" * is_total}">{_text(cell)}</{tag}>'
            for kind, cell in zip(kinds, cells, strict=True)
        )
        return f"<tr>{''.join(texts)}</tr>\n"

    heading, *rows = zip(*it.names, *it.all_figures, strict=True)
    body = (row("td", cells, it.has_total and cells is rows[-1]) for cells in rows)
    grid = f"<section><table>\n{row('th', heading)}{''.join(body)}</table></section>"
    return "\n".join([f"<h2>{it.title}</h2>", grid, *(f"<p>{_text(n)}</p>" for n in it.notes)])


def _text(text: str) -> str:
    return escape(printable(text))
