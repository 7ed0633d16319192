"""The result of `heliostat simulate` as one page that needs no script and no network."""

from collections.abc import Callable, Iterable
from xml.etree.ElementTree import Element, tostring

from heliostat.words.text import plain
from heliostat_cli.commands.simulate.charts import Mark, ScatterChart, TimeChart, add, bar
from heliostat_cli.commands.simulate.lineup import Autoscaler
from heliostat_cli.commands.simulate.result import (
    Grid,
    SimulationResults,
    by_type,
    by_work,
    headline,
    money,
    notes,
    summary,
    wait,
)
from heliostat_sim.results import Point

_PARTS = ("busy", "idle", "starting")
_WIDE, _NARROW = 1040, 510
# The colours are Okabe and Ito's, which people with colour blindness can tell apart.
_STYLE = """
:root { color-scheme: light dark; --faint: #8884; --dim: #777 }
body { font: 15px/1.45 system-ui, sans-serif; max-width: 1040px; margin: 2em auto; padding: 0 1em;
  overflow-wrap: anywhere }
h1 { margin: 0 } h2 { font-size: 1.15em; margin: 1.8em 0 .4em }
h3 { font-size: 1em; margin: .4em 0 }
.dim { color: var(--dim) }
.columns { display: grid; grid-template-columns: repeat(auto-fit, minmax(min(420px, 100%), 1fr));
  gap: 0 20px }
.scroll { overflow-x: auto; overflow-wrap: normal }
table { border-collapse: collapse; width: 100%; font-variant-numeric: tabular-nums }
th, td { padding: 3px 8px; border-bottom: 1px solid var(--faint); text-align: left }
.number { text-align: right } td.number { white-space: nowrap } .part { padding-left: 24px }
svg { display: block; width: 100% } svg text { font-size: 12px; fill: var(--dim) }
.grid { stroke: var(--faint) } polygon, rect { fill: var(--c) }
polyline { fill: none; stroke: var(--c); stroke-width: 1.8; stroke-linejoin: round }
.bar { height: 18px; margin-bottom: 8px }
.figure { display: flex; justify-content: space-between; gap: 1em }
.legend { margin: .3em 0 } .legend span { margin-right: 1.2em; display: inline-block }
.legend span::before { content: ""; display: inline-block; width: .8em; height: .8em;
  margin-right: .35em; background: var(--c) }
.busy { --c: #4b5d8f } .idle { --c: #c9a0dc } .starting, .run7 { --c: #999 }
.run0, .median { --c: #0072b2 } .run1 { --c: #e69f00 }
.run2 { --c: #009e73 } .run3 { --c: #cc79a7 } .run4, .p95 { --c: #56b4e9 } .run5 { --c: #d55e00 }
.run6 { --c: #f0e442 }
circle { fill: var(--c) } circle.ray { fill: none; stroke: var(--c); stroke-width: 2.5 }
polyline.ray { stroke-dasharray: 5 3 }
.legend .ray::before { background: none; box-shadow: inset 0 0 0 2px var(--c) }
.marks span::before { border-radius: 50% }
"""


def html_report(comparison: SimulationResults) -> str:
    name = plain(comparison.workload.name)
    page = Element("html", lang="en")
    head, body = add(page, "head"), add(page, "body")
    add(head, "meta", charset="utf-8")
    add(head, "meta", name="viewport", content="width=device-width, initial-scale=1")
    policy = "default-src 'none'; style-src 'unsafe-inline'"
    add(head, "meta", http_equiv="Content-Security-Policy", content=policy)
    add(head, "title", f"{name}: a Heliostat simulation")
    add(head, "style", _STYLE)
    add(body, "h1", name)
    add(body, "p", f"A Heliostat simulation: {headline(comparison)}.", class_="dim")
    add(body, "p", plain(comparison.workload.description))
    if len(comparison.runs) > 1:
        _bill_against_waiting(body, comparison)
    top = add(body, "div", class_="columns" if len(comparison.trials) < 4 else "")
    _table(add(top, "div"), "Summary", summary(comparison))
    _bars(add(top, "div"), comparison)
    if texts := list(notes(comparison)):
        add(body, "h2", "Notes")
        listing = add(body, "ul")
        for text in texts:
            add(listing, "li", plain(text))
    _nodes(body, comparison)
    _overlay(body, comparison, "Cost an hour", lambda point: point.cost_per_hour)
    _overlay(body, comparison, "Jobs waiting", lambda point: point.waiting)
    _table(body, "By node type", by_type(comparison))
    _table(body, "By work", by_work(comparison))
    return f"<!DOCTYPE html>\n{tostring(page, encoding='unicode', method='html')}\n"


def _table(parent: Element, title: str, grid: Grid) -> None:
    add(parent, "h2", title)
    table = add(add(parent, "div", class_="scroll"), "table")
    headings = [heading.removeprefix(">") for heading in grid.headings]
    for tag, cells in [("th", headings), *(("td", row) for row in grid.rows)]:
        row = add(table, "tr")
        for heading, text in zip(grid.headings, cells, strict=True):
            style = "number" if heading.startswith(">") else "part" if text[:1] == " " else ""
            add(row, tag, plain(text), class_=style)


def _legend(parent: Element, entries: Iterable[tuple[str, str]], kind: str = "") -> None:
    legend = add(parent, "p", class_=f"legend {kind}".strip())
    for name, style in entries:
        add(legend, "span", name, class_=style)


def _styles(comparison: SimulationResults) -> dict[str, str]:
    """By label. Ray's run is hollow or dashed, in the colour of Heliostat's on the same config."""
    styles: dict[str, str] = {}
    for index, run in enumerate(comparison.runs):
        styles.setdefault(run.label, f"run{index}")
        styles.setdefault(run.ray_label, f"run{index} ray")
    return styles


def _bill_against_waiting(body: Element, comparison: SimulationResults) -> None:
    styles = _styles(comparison)
    add(body, "h2", "Bill against waiting")
    add(body, "p", "The bill includes the head. Lower and further left is better.", class_="dim")
    _legend(body, ((plain(label), styles[label]) for label in comparison.trials), "marks")
    columns = add(body, "div", class_="columns")
    for name, field in ("mean", "mean_s"), ("p95", "p95_s"):
        marks = []
        for run in comparison.runs:
            outcome = comparison.trials[run.label].outcome
            bill, wait_s = outcome.cost.total + outcome.head_cost, getattr(outcome.waits, field)
            text = f"{plain(run.label)}: a bill of {money(bill)}, a {name} wait of {wait(wait_s)}"
            is_ray = run.autoscaler is Autoscaler.RAY
            marks.append(Mark(text, styles[run.label], wait_s, bill, is_ray))
        cell, title = add(columns, "div"), f"Bill against the {name} wait"
        add(cell, "h3", title)
        ScatterChart(cell, title, marks, _NARROW)


def _bars(parent: Element, comparison: SimulationResults) -> None:
    def labelled(label: str, figure: str, parts: list[tuple[str, float]], most: float) -> None:
        caption = add(parent, "div", class_="figure")
        add(caption, "span", label)
        add(caption, "b", figure)
        bar(parent, f"{label}: {figure}", parts, most)

    outcomes = {plain(label): trial.outcome for label, trial in comparison.trials.items()}
    add(parent, "h2", "Cost of workers")
    _legend(parent, zip(_PARTS, _PARTS, strict=True))
    most = max(each.cost.total for each in outcomes.values())
    for label, outcome in outcomes.items():
        parts = [(part, getattr(outcome.cost, part)) for part in _PARTS]
        labelled(label, money(outcome.cost.total), parts, most)
    add(parent, "h2", "Waiting time")
    _legend(parent, [("median", "median"), ("p95", "p95")])
    most = max(each.waits.p95_s for each in outcomes.values())
    for label, outcome in outcomes.items():
        median_s, p95_s = outcome.waits.median_s, outcome.waits.p95_s
        parts = [("median", median_s), ("p95", p95_s - median_s)]
        labelled(label, f"{wait(median_s)}, {wait(p95_s)}", parts, most)


def _nodes(body: Element, comparison: SimulationResults) -> None:
    trials, duration_s = comparison.trials, comparison.workload.duration_s
    add(body, "h2", "Nodes over time")
    _legend(body, zip(_PARTS, _PARTS, strict=True))
    columns = add(body, "div", class_="columns")
    most = max(point.nodes.total for each in trials.values() for point in each.outcome.series)
    for label, trial in trials.items():
        cell, width = add(columns, "div"), _WIDE if len(trials) == 1 else _NARROW
        add(cell, "h3", plain(label))
        nodes = [point.nodes for point in trial.outcome.series]
        chart = TimeChart(cell, f"Nodes of {plain(label)}", duration_s, most, width)
        chart.stack([(part, part, [getattr(each, part) for each in nodes]) for part in _PARTS])


def _overlay(
    body: Element, comparison: SimulationResults, title: str, value: Callable[[Point], float]
) -> None:
    styles = _styles(comparison)
    curves = [
        (plain(label), styles[label], list(map(value, trial.outcome.series)))
        for label, trial in comparison.trials.items()
    ]
    add(body, "h2", title)
    _legend(body, ((name, style) for name, style, _ in curves))
    most = max(max(values) for _, _, values in curves)
    TimeChart(body, title, comparison.workload.duration_s, most, _WIDE).lines(curves)
