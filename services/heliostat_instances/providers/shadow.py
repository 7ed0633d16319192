"""Shadow mode's view of a provider that we do not ask: Ray's nodes, and the launches it reports."""

import asyncio
import contextlib
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import replace

from heliostat.api.state.v1 import state_pb2, state_pb2_grpc
from heliostat.feeds.snapshot import SnapshotFeed
from heliostat.model.provider import Observation, ObservedInstance
from heliostat.rpc.channel import Peer
from heliostat_instances.providers.read_only import ReadOnlyProvider

POLL_S = 1.0
# Ray may have read the cluster this long before we see its report.
REPORT_LAG_S = 2.0


class ShadowProvider(ReadOnlyProvider):
    def __init__(
        self,
        state: Peer,
        snapshots: SnapshotFeed,
        clock: Callable[[], float],
    ) -> None:
        super().__init__(snapshots)
        self._peer = state
        self._stub = state_pb2_grpc.StateServiceStub(state.channel)
        self._clock = clock
        self._report_version = ""
        self._owed: Counter[str] = Counter()
        self._joined: Mapping[str, ObservedInstance] | None = None

    async def observe(self) -> Observation:
        report = await self._report()
        seen = await super().observe()
        if not seen.instances:
            self._report_version, self._joined = report.version, None
            return seen
        instances = [
            replace(each, node_type=each.node_type or report.node_types_by_ip.get(each.ip, ""))
            for each in seen.instances
        ]
        workers = {each.id: each for each in instances if not each.is_head}
        self._owed -= Counter(
            each.node_type for each in workers.values() if each.id not in (self._joined or ())
        )
        if self._joined is None:
            self._take(report, {})
            # Ray's first reports count the head as on its way.
            self._owed -= Counter(each.node_type for each in instances if each.is_head)
        elif report.version != self._report_version:
            self._take(report, workers)
        self._joined = workers
        targets = Counter(each.node_type for each in workers.values()) + self._owed
        return Observation(seen.revision, tuple(instances), targets)

    async def wait_for_change(self) -> None:
        """A report does not change the snapshot's version, so it has to be asked for."""
        while True:
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(POLL_S):
                    return await super().wait_for_change()
            if (await self._report()).version != self._report_version:
                return None

    async def _report(self) -> state_pb2.GetRayLaunchesResponse:
        request = state_pb2.GetRayLaunchesRequest()
        return await self._peer.call_idempotent(self._stub.GetRayLaunches, request)

    def _take(
        self, report: state_pb2.GetRayLaunchesResponse, workers: Mapping[str, ObservedInstance]
    ) -> None:
        """It may still count the nodes that have only just joined. If in doubt, nothing changes."""
        since_s = self._clock() - REPORT_LAG_S
        recent = Counter(x.node_type for x in workers.values() if x.create_time_s > since_s)
        most = Counter(report.hosts)
        self._owed = (self._owed | (most - recent)) & most
        self._report_version = report.version
