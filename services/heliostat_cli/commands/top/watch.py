"""What `top` knows: the latest answers, and the counts that it has seen over time."""

import time
from collections import deque
from typing import NamedTuple

from heliostat.api.autoscaler.v1 import autoscaler_pb2
from heliostat.api.telemetry.v1 import telemetry_pb2, timeline_pb2
from heliostat.api.telemetry.v1.telemetry_pb2_grpc import TelemetryServiceStub
from heliostat.errors import HeliostatError, UnsupportedError
from heliostat.rpc.channel import Peer
from heliostat.wire.timeline import SAMPLE_S, point_of
from heliostat.wire.times import seconds, timestamp
from heliostat_cli import queries

MAX_EVENTS = 300


class CountSample(NamedTuple):
    """It holds until the next. None is unknown."""

    time_s: float
    nodes: int | None
    pending: int | None


class Watch:
    def __init__(self, peer: Peer, window_s: float, history: Peer | None = None) -> None:
        """`history` is the telemetry service, if that has an address of its own."""
        self.address, self.window_s = peer.address, window_s
        self.status = autoscaler_pb2.Status()
        self.events: list[telemetry_pb2.Event] = []
        """Oldest first."""
        self.samples: deque[CountSample] = deque()
        self.answered_s = 0.0
        self.outage = ""
        self.events_problem = ""
        self._peer, self._history = peer, history or peer

    async def begin(self) -> None:
        """Unlike `refresh`, it fails if the server does not answer."""
        await self._read_status()
        await self._read_events()
        await self._read_past()

    async def refresh(self) -> None:
        try:
            await self._read_status()
        except HeliostatError as error:
            self.outage = str(error)
            self._add(CountSample(time.time(), None, None))
        else:
            await self._read_events()

    async def _read_status(self) -> None:
        self.status = status = await queries.status(self._peer)
        self.answered_s, self.outage = time.time(), ""
        # A server that has just started has counted nothing yet, which is not a count of zero.
        counts = _counts(point_of(status)) if status.HasField("plan") else (None, None)
        self._add(CountSample(self.answered_s, *counts))

    async def _read_events(self) -> None:
        try:
            try:
                self.events = (await queries.events(self._history, MAX_EVENTS)).events[::-1]
            except UnsupportedError:
                # The autoscaler service on its own passes on only the decisions.
                self.events = list((await queries.explain(self._peer, "", plan_only=True)).history)
            self.events_problem = ""
        except HeliostatError as error:
            self.events_problem = str(error)

    async def _read_past(self) -> None:
        now_s = self.samples[0].time_s
        request = timeline_pb2.GetTimelineRequest(
            start_time=timestamp(max(now_s - self.window_s, 0))
        )
        method = TelemetryServiceStub(self._history.channel).GetTimeline
        try:
            timeline = await self._history.call_idempotent(method, request)
        except HeliostatError:
            return
        step_s = seconds(timeline.step)
        for point in reversed(timeline.points):
            start_s, next_s = seconds(point.start_time), self.samples[0].time_s
            # The newest step is stored only once it has ended, which leaves no gap in the record.
            if next_s - start_s > step_s + (SAMPLE_S if next_s == now_s else 0):
                self.samples.appendleft(CountSample(start_s + step_s, None, None))
            if start_s < next_s:
                self.samples.appendleft(CountSample(start_s, *_counts(point)))

    def _add(self, sample: CountSample) -> None:
        if not self.samples or self.samples[-1][1:] != sample[1:]:
            self.samples.append(sample)
        while len(self.samples) > 1 and self.samples[1].time_s < sample.time_s - self.window_s:
            self.samples.popleft()


def _counts(point: timeline_pb2.TimelinePoint) -> tuple[int, int]:
    return round(point.busy_nodes + point.idle_nodes), point.pending
