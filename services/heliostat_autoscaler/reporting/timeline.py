"""Samples nodes, pending work and cost for the telemetry service. Scaling never waits for that."""

import asyncio
import contextlib
from collections import Counter, deque
from collections.abc import Callable

from heliostat.api.telemetry.v1 import telemetry_pb2_grpc, timeline_pb2
from heliostat.cost.meter import MAX_SILENCE_S
from heliostat.errors import HeliostatError, InvalidInputError
from heliostat.model.plan import DemandKind
from heliostat.model.resources import belongs_to_group
from heliostat.rpc.channel import Peer
from heliostat.wire.timeline import MAX_SAMPLES, SAMPLE_S
from heliostat.wire.times import timestamp
from heliostat_autoscaler.latest_round import Decision, LatestRound
from heliostat_autoscaler.reporting.cost_meter import CostReporter
from heliostat_autoscaler.reporting.counts import hosts_by_type
from heliostat_autoscaler.reporting.status import cost_rate

_WORK = (DemandKind.REQUEST, DemandKind.GANG)
# So that a sum of absurd counts still fits its field.
_MAX_COUNT = 10**15


class TimelineReporter:
    """The figures are those of the status, without the work of making a whole one.

    A standby samples too. The store counts no moment twice, so a failover leaves no gap.
    """

    def __init__(
        self, rounds: LatestRound, costs: CostReporter, telemetry: Peer, clock: Callable[[], float]
    ) -> None:
        self._rounds = rounds
        self._costs = costs
        self._peer = telemetry
        self._clock = clock
        self._latest = self._peak = (0, 0)
        """Pending and unmet work: in the latest round, and the most since the last sample."""
        # Beyond this many, the oldest become a gap.
        self._unsent: deque[timeline_pb2.TimelineSample] = deque(maxlen=MAX_SAMPLES)

    def planned(self, decision: Decision) -> None:
        """Call it in every round, so that work that waits only between two samples shows too."""
        pending = sum(bool(gang.bundles) for gang in decision.demand.gangs) + sum(
            copies
            for bundle, copies in decision.demand.requests
            if not any(belongs_to_group(name) for name, _ in bundle.shape)
        )
        unmet = sum(each.copies for each in decision.plan.unmet if each.kind in _WORK)
        self._latest = pending, unmet
        self._peak = max(pending, self._peak[0]), max(unmet, self._peak[1])

    async def run(self) -> None:
        end_s = self._clock()
        while True:
            # Samples end on the steps of the clock, so that each makes one point.
            await asyncio.sleep(SAMPLE_S - (self._clock() + 1) % SAMPLE_S + 1)
            start_s, end_s = end_s, round(self._clock() / SAMPLE_S) * SAMPLE_S
            point = await self._point()
            if point is not None and 0 < end_s - start_s <= MAX_SILENCE_S:
                sample = timeline_pb2.TimelineSample(point=point, end_time=timestamp(end_s))
                sample.point.start_time.FromSeconds(int(start_s))
                self._unsent.append(sample)
            # The status already warns while the telemetry service stores nothing.
            with contextlib.suppress(HeliostatError):
                await self._send()

    async def _point(self) -> timeline_pb2.TimelinePoint | None:
        """None while the cluster cannot be read."""
        (pending, unmet), self._peak = self._peak, self._latest
        view, amounts = self._rounds.cluster, self._costs.each_second
        if view is None or amounts is None:
            return None
        hosts: Counter[str] = Counter()
        for (_, state), count in (await asyncio.to_thread(hosts_by_type, view)).items():
            hosts[state] += count
        fleet, decision = self._rounds.view, self._rounds.decision
        is_held_back = fleet and fleet.standing.hold and decision and decision.plan.launches
        if is_held_back and not hosts["starting"]:
            unmet = pending
        cost = cost_rate(amounts)
        return timeline_pb2.TimelinePoint(
            busy_nodes=hosts["busy"],
            idle_nodes=hosts["idle"] + hosts["leaving"],
            starting_nodes=hosts["starting"],
            pending=min(pending, _MAX_COUNT),
            unmet=min(unmet, _MAX_COUNT),
            cost_per_hour=cost.per_hour,
            idle_per_hour=cost.idle_per_hour,
            estimated=cost.estimated_per_hour > 0,
        )

    async def _send(self) -> None:
        if not self._unsent:
            return
        method = telemetry_pb2_grpc.TelemetryServiceStub(self._peer.channel).RecordTimeline
        # Those that are refused would be refused for ever, and show as a gap.
        with contextlib.suppress(InvalidInputError):
            await self._peer.call(method, timeline_pb2.RecordTimelineRequest(samples=self._unsent))
        self._unsent.clear()
