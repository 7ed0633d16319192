"""One picture of the cluster, for a terminal of a given size."""

import time

from rich.console import ConsoleOptions, RenderableType
from rich.text import Text

from heliostat.model.reason import duration
from heliostat_cli.commands.top.chart import bars, peaks
from heliostat_cli.commands.top.watch import Watch
from heliostat_cli.render.events import clock, event_lines
from heliostat_cli.render.reports import line
from heliostat_cli.render.screen import Screen, ScreenSection
from heliostat_cli.render.status import nodes_table, summary_sections, trouble_sections

SILENT_AFTER_S = 5.0
MIN_HEIGHT_FOR_CHARTS = 20
MAX_CHART_WIDTH = 60
GUTTER = 3


def frame(watch: Watch, options: ConsoleOptions, height: int, keys: str = "") -> RenderableType:
    status, now_s = watch.status, time.time()
    title = [line((f"{watch.address}  {clock(now_s)} UTC  {keys}".rstrip(), "dim"))]
    if watch.outage or now_s - watch.answered_s > SILENT_AFTER_S:
        cause = watch.outage or "it is slow to answer"
        since = f"No answer since {clock(watch.answered_s)}, so this is out of date. Trying again: "
        title = [line((since, "bold red"), cause)]
    events = event_lines(watch.events)[::-1]
    if watch.events_problem:
        events.insert(0, line(("They cannot be read: ", "yellow"), watch.events_problem))
    rows = 0 if height < MIN_HEIGHT_FOR_CHARTS else min(height // 10, 5)
    sections = [
        ScreenSection(title, gap=False, can_be_cut=False),
        *summary_sections(status),
        ScreenSection(
            _charts(watch, options, rows, now_s) if rows else [], row_lines=1, can_be_cut=False
        ),
        ScreenSection(nodes_table(status), "node types"),
        *trouble_sections(status),
        ScreenSection(events, heading=line(("Events", "bold")), row_lines=1),
    ]
    return Screen(sections, height)


def _charts(watch: Watch, options: ConsoleOptions, rows: int, now_s: float) -> list[Text]:
    width = min(max((options.max_width - GUTTER) // 2, 1), MAX_CHART_WIDTH)
    halves = []
    for name, colour in (("nodes", "green"), ("pending", "yellow")):
        points = [(each.time_s, getattr(each, name)) for each in watch.samples]
        columns = peaks(points, now_s - watch.window_s, now_s, width)
        peak = max(filter(None, columns), default=0)
        label = f", last {duration(watch.window_s)}: peak {peak:,}"
        heading = line((name.capitalize(), "bold"), label)
        heading.truncate(width, overflow="crop", pad=True)
        drawn = bars(columns, rows, ascii_only=options.ascii_only)
        halves.append([heading, *(line((each, colour)) for each in drawn)])
    return [Text(" " * GUTTER).join(pair) for pair in zip(*halves, strict=True)]
