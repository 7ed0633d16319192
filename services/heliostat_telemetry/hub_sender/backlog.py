"""The events and costs of one cluster that the hub lacks. Use it on the database thread."""

import contextlib
import itertools
import math
import sqlite3
import time
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from google.protobuf.message import Message

from heliostat.api.hub.v1.report_pb2 import CostStep, ReportResponse
from heliostat.cost.steps import DAY_S, HOUR_S
from heliostat.feeds.events import MAX_BATCH
from heliostat.wire.report_limits import MAX_REPORT_STEPS
from heliostat.wire.times import seconds
from heliostat_telemetry.hub_sender.event_reader import Bookmark
from heliostat_telemetry.hub_sender.reported_clusters import ReportedCluster, ReportedClusters
from heliostat_telemetry.hub_sender.tables import note_late

EVENTS, STEPS = "events", "cost_steps"
# Of each of the two in one report. One step may be larger, and is then the only one.
BATCH_BYTES = 256 * 2**10


class Part(NamedTuple):
    field: str
    """Of `ReportRequest`."""
    message: Message
    bookmark: Bookmark = Bookmark()
    """Of an event."""
    is_substitute: bool = False
    """It has less than the part that the hub refused."""


class Backlog:
    def __init__(self, clusters: ReportedClusters, cluster: ReportedCluster) -> None:
        self._clusters = clusters
        self._cluster = cluster
        self._end_s = math.inf if cluster.end_s is None else cluster.end_s
        self._hub_cost_end_s = cluster.hub_cost_end_s
        self._event = cluster.hub_event
        self._after_s = 0.0
        self._hourly_from_s = 0.0
        self._late_serial = 0
        self._late_hours: set[int] = set()
        self._read_state: object = None

    def ledger_id(self) -> str:
        """A Ray cluster can come back after another, and each of its stays then adds to it."""
        return f"{self._clusters.costs.ledger_id()}-{self._cluster.number}"

    def start_from(self, answer: ReportResponse) -> None:
        """Go on from what the hub has, be that more or less than it last confirmed."""
        events, progress = self._clusters.events, answer.progress
        event, end_s = events.find(progress.last_event_id, self._event), _cost_end_s(answer)
        if end_s < self._hub_cost_end_s or events.position(event) < events.position(self._event):
            with contextlib.suppress(sqlite3.Error):
                if self._cluster.end_s is None:
                    self._clusters.doubt_all()
        self._event, self._after_s = event, end_s
        self.look_for_late_hours()
        # Its share of the minute in which it ended changes as the next cluster fills that minute.
        if self._cluster.end_s is not None and time.time() < self._end_s + DAY_S:
            self._after_s = min(end_s, self._end_s // HOUR_S * HOUR_S)
        self.confirm((), answer, is_all=False)

    def look_for_late_hours(self) -> None:
        self._late_serial = 0

    def read(self, fields: Sequence[str]) -> tuple[list[Part], set[str]]:
        """The next parts for these fields, and the fields of which there may be more."""
        if self._cluster.end_s is None:
            self._clusters.note_read()
        self._read_state = self._ledger_state()
        sources = {
            EVENTS: (self._events(), MAX_BATCH),
            STEPS: (self._steps(), MAX_REPORT_STEPS),
        }
        parts, more = [], set()
        for field in fields:
            source, most = sources[field]
            room = BATCH_BYTES
            for count, part in enumerate(source):
                room -= part.message.ByteSize()
                if count == most or (count and room < 0):
                    more.add(field)
                    break
                parts.append(part)
        return parts, more

    def confirm(self, parts: Sequence[Part], answer: ReportResponse, *, is_all: bool) -> bool:
        """Returns whether the hub now has all of a cluster that has ended."""
        for part in parts:
            if part.field == EVENTS:
                self._event = part.bookmark
            elif isinstance(part.message, CostStep):
                self._pass(part.message)
        self._hub_cost_end_s = _cost_end_s(answer)
        self._hourly_from_s = seconds(answer.hourly_from_time)
        has_all = is_all and self._read_state == self._ledger_state()
        # On a full disk the reports go on.
        with contextlib.suppress(sqlite3.Error):
            number = self._cluster.number
            self._clusters.confirm(number, self._hub_cost_end_s, self._event, has_all=has_all)
        return has_all

    def skip(self, step: CostStep) -> None:
        """It is read again after `look_for_late_hours`."""
        self._read_late_hours()
        with self._clusters.ledger:
            note_late(self._clusters.ledger, seconds(step.covered[0].start_time))
        self._read_late_hours()
        self._pass(step)

    def _pass(self, step: CostStep) -> None:
        start_s, end_s = seconds(step.range.start_time), seconds(step.range.end_time)
        self._late_hours = {each for each in self._late_hours if not start_s <= each < end_s}
        self._after_s = max(self._after_s, seconds(step.covered[-1].end_time))

    def _events(self) -> Iterator[Part]:
        start, end = self._cluster.start_event, self._cluster.end_event
        for event, mark in self._clusters.events.read(start, self._event, end, MAX_BATCH + 1):
            yield Part(EVENTS, event, mark)

    def _steps(self) -> Iterator[Part]:
        """The late hours, and then all that follows the cursor."""
        self._read_late_hours()
        until_s = 0.0
        for step in itertools.chain(self._late_steps(), self._steps_after(self._after_s)):
            if seconds(step.range.start_time) >= until_s:
                until_s = seconds(step.range.end_time)
                yield Part(STEPS, step)

    def _late_steps(self) -> Iterator[CostStep]:
        for hour_s in sorted(self._late_hours):
            step = next(self._steps_after(hour_s), None) if hour_s < self._after_s else None
            if step is not None and seconds(step.range.start_time) <= hour_s:
                yield step
            else:
                self._late_hours.discard(hour_s)

    def _steps_after(self, after_s: float) -> Iterator[CostStep]:
        costs = self._clusters.costs
        return costs.steps(after_s, self._hourly_from_s, self._cluster.start_s, self._end_s)

    def _read_late_hours(self) -> None:
        query = "SELECT serial, start_s FROM late_hours WHERE serial > ? ORDER BY serial"
        for serial, hour_s in self._clusters.ledger.execute(query, (self._late_serial,)):
            self._late_serial = serial
            if self._cluster.start_s - HOUR_S < hour_s < self._end_s:
                self._late_hours.add(hour_s)

    def _ledger_state(self) -> object:
        late = self._clusters.ledger.execute("SELECT max(serial) FROM late_hours").fetchone()
        return self._clusters.costs.extent(), late


def _cost_end_s(answer: ReportResponse) -> float:
    return seconds(answer.progress.cost_end_time)
