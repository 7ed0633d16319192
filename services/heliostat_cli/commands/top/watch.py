"""What `top` knows: the latest answers, and the counts that it has seen over time."""

import time
from collections import deque
from typing import NamedTuple

from heliostat.api.autoscaler.v1 import autoscaler_pb2, plan_pb2
from heliostat.api.instances.v1.instances_pb2 import INSTANCE_STATE_RUNNING
from heliostat.api.telemetry.v1 import telemetry_pb2
from heliostat.errors import HeliostatError, UnsupportedError
from heliostat.rpc.channel import Peer
from heliostat.wire.times import seconds, timestamp
from heliostat_cli import queries

MAX_EVENTS = 300
MAX_REPLAYED = 1000

_WORK = (plan_pb2.DEMAND_KIND_REQUEST, plan_pb2.DEMAND_KIND_GANG)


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
        await self._replay()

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
        nodes = sum(each.busy + each.idle for each in status.node_types)
        pending = sum(each.count for each in status.demand if each.kind in _WORK)
        # A server that has just started has counted nothing yet, which is not a count of zero.
        counts = (nodes, pending) if status.HasField("plan") else (None, None)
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

    async def _replay(self) -> None:
        """Count back from now through the nodes' comings and goings. Demand has no such record."""
        now_s, nodes, _ = self.samples[0]
        start_s, kind = max(now_s - self.window_s, 0), telemetry_pb2.EVENT_KIND_INSTANCE
        times = {"start_time": timestamp(start_s), "end_time": timestamp(now_s)}
        try:
            page = await queries.events(self._history, MAX_REPLAYED, kind=kind, **times)
        except HeliostatError:
            return
        if nodes is None:
            return
        for event in page.events:
            if INSTANCE_STATE_RUNNING in (event.from_state, event.to_state):
                self.samples.appendleft(CountSample(seconds(event.time), max(nodes, 0), None))
            nodes += event.from_state == INSTANCE_STATE_RUNNING
            nodes -= event.to_state == INSTANCE_STATE_RUNNING
        if not page.next_page_token:
            self.samples.appendleft(CountSample(start_s, max(nodes, 0), None))

    def _add(self, sample: CountSample) -> None:
        if not self.samples or self.samples[-1][1:] != sample[1:]:
            self.samples.append(sample)
        while len(self.samples) > 1 and self.samples[1].time_s < sample.time_s - self.window_s:
            self.samples.popleft()
