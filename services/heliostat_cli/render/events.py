"""Events of the history on a terminal."""

import time
from collections.abc import Iterable, Iterator

from rich.table import Table
from rich.text import Text

from heliostat.api.telemetry.v1.telemetry_pb2 import Event
from heliostat.wire.hub_words import ClusterLabels
from heliostat.wire.times import seconds
from heliostat.words.events import ID_DIGITS, happenings
from heliostat_cli.render.reports import line, styled, table


def clock(time_s: float) -> str:
    """In UTC, and with the date unless that is today's."""
    moment = time.gmtime(time_s)
    is_today = moment[:3] == time.gmtime()[:3]
    return time.strftime("%H:%M:%S" if is_today else "%Y-%m-%d %H:%M:%S", moment)


def event_table(events: Iterable[Event], most: int | None = None) -> Table:
    """Of the last `most` lines."""
    grid = table(["Time (UTC)", "Decision", "Event"], [])
    grid.columns[0].no_wrap = grid.columns[1].no_wrap = True
    for cells in list(_rows(events))[-(most or 0) :]:
        grid.add_row(*cells)
    return grid


def event_lines(events: Iterable[Event]) -> list[Text]:
    return [Text("  ").join(cells) for cells in _rows(events)]


def _rows(events: Iterable[Event]) -> Iterator[list[Text]]:
    found = list(happenings(events))
    label = ClusterLabels(each.event.cluster for each in found)
    for event, remark in found:
        # A column for it would leave too little of 80 for the event.
        where = f"[{label(event.cluster)}] " if event.HasField("cluster") else ""
        yield [
            line((clock(seconds(event.time)), "dim")),
            line((event.decision_id[:ID_DIGITS].ljust(ID_DIGITS), "dim")),
            line((where, "cyan")) + styled(remark),
        ]
