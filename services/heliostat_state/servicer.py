"""Our own `StateService` calls."""

from collections.abc import AsyncIterator

from heliostat.api.state.v1 import drains_pb2, holders_pb2, state_pb2_grpc
from heliostat.api.state.v1 import state_pb2 as state_pb
from heliostat.rpc.address import Address
from heliostat.rpc.auth import clean_token
from heliostat_state import validation
from heliostat_state.source import Source
from heliostat_state.summary import summarize


class StateServicer(state_pb2_grpc.StateServiceServicer):
    def __init__(self, source: Source, gcs_address: str) -> None:
        self._source = source
        self._gcs_address = gcs_address

    async def GetSnapshot(
        self, request: state_pb.GetSnapshotRequest, context: object
    ) -> state_pb.GetSnapshotResponse:
        if request.refresh:
            await self._source.refresh()
        response, version = state_pb.GetSnapshotResponse(), self._source.version
        changed = version.changed_since(request.known_version) if request.accept_delta else None
        self._fill(response.snapshot, request.known_version != str(version), changed)
        if changed is not None and response.snapshot.HasField("state"):
            listed = {each.node_id for each in response.snapshot.state.node_states}
            response.is_delta = True
            response.removed_node_ids.extend(
                x for x in map(bytes.fromhex, changed) if x not in listed
            )
        return response

    async def WatchSnapshot(
        self, request: state_pb.WatchSnapshotRequest, context: object
    ) -> AsyncIterator[state_pb.WatchSnapshotResponse]:
        async for _ in self._source.version.follow():
            # With no name here, the message is freed while a slow reader is waited for.
            yield self._update(with_state=not request.omit_state)

    async def Heartbeat(
        self, request: state_pb.HeartbeatRequest, context: object
    ) -> state_pb.HeartbeatResponse:
        return self._source.heartbeat(request)

    async def GetLoadSummary(
        self, request: state_pb.GetLoadSummaryRequest, context: object
    ) -> state_pb.GetLoadSummaryResponse:
        freshness = self._source.reading().freshness
        summary = state_pb.LoadSummary()
        if freshness != state_pb.FRESHNESS_NO_DATA:
            summary = summarize(self._source.state(), self._source.heartbeat_ages_s())
        summary.freshness = freshness
        return state_pb.GetLoadSummaryResponse(summary=summary)

    async def AdvertiseMetrics(
        self, request: state_pb.AdvertiseMetricsRequest, context: object
    ) -> state_pb.AdvertiseMetricsResponse:
        await self._source.advertise_metrics(str(Address.parse(request.address)))
        return state_pb.AdvertiseMetricsResponse()

    async def ClaimCluster(
        self, request: state_pb.ClaimClusterRequest, context: object
    ) -> state_pb.ClaimClusterResponse:
        validation.check_claim(request)
        return await self._source.claim(request)

    async def GetRayLaunches(
        self, request: state_pb.GetRayLaunchesRequest, context: object
    ) -> state_pb.GetRayLaunchesResponse:
        return await self._source.ray_launches()

    async def WriteUsageTags(
        self, request: state_pb.WriteUsageTagsRequest, context: object
    ) -> state_pb.WriteUsageTagsResponse:
        validation.check_tags(request)
        stored = await self._source.write_usage_tags(request.tags)
        return state_pb.WriteUsageTagsResponse(stored=stored)

    async def TellDrivers(
        self, request: state_pb.TellDriversRequest, context: object
    ) -> state_pb.TellDriversResponse:
        validation.check_lines(request)
        await self._source.tell_drivers(request.lines)
        return state_pb.TellDriversResponse()

    async def GetGcsAccess(
        self, request: state_pb.GetGcsAccessRequest, context: object
    ) -> state_pb.GetGcsAccessResponse:
        return await self._source.access(
            request.token and clean_token(request.token, "the request")
        )

    async def ListDrains(
        self, request: drains_pb2.ListDrainsRequest, context: object
    ) -> drains_pb2.ListDrainsResponse:
        return await self._source.drains([each.lower() for each in request.node_ids])

    async def ListNodesWithActors(
        self, request: state_pb.ListNodesWithActorsRequest, context: object
    ) -> state_pb.ListNodesWithActorsResponse:
        return await self._source.nodes_with_actors(request)

    async def GetActivity(
        self, request: state_pb.GetActivityRequest, context: object
    ) -> state_pb.GetActivityResponse:
        return await self._source.activity()

    async def ListHolders(
        self, request: holders_pb2.ListHoldersRequest, context: object
    ) -> holders_pb2.ListHoldersResponse:
        validation.check_holder_filters(request)
        return await self._source.holders(request)

    async def GetUsageByOwner(
        self, request: holders_pb2.GetUsageByOwnerRequest, context: object
    ) -> holders_pb2.GetUsageByOwnerResponse:
        validation.check_team_key(request.team_key)
        return await self._source.usage_by_owner(request)

    async def ListJobTotals(
        self, request: holders_pb2.ListJobTotalsRequest, context: object
    ) -> holders_pb2.ListJobTotalsResponse:
        validation.check_team_key(request.team_key)
        return await self._source.job_totals(request)

    def _update(self, *, with_state: bool) -> state_pb.WatchSnapshotResponse:
        response = state_pb.WatchSnapshotResponse()
        self._fill(response.snapshot, with_state)
        return response

    def _fill(
        self, snapshot: state_pb.Snapshot, with_state: bool, node_ids: list[str] | None = None
    ) -> None:
        """In place, because handing a message to a constructor would copy the state again."""
        reading = self._source.reading()
        snapshot.version = str(self._source.version)
        snapshot.freshness = reading.freshness
        snapshot.source = self._source.kind
        snapshot.gcs_address = self._gcs_address
        snapshot.cluster_id = reading.cluster_id.hex()
        snapshot.problem = reading.problem
        snapshot.ray_version = reading.ray_version
        if reading.freshness == state_pb.FRESHNESS_NO_DATA:
            return
        snapshot.observe_time.FromNanoseconds(round(reading.observe_time_s * 1e9))
        snapshot.age.FromNanoseconds(round(reading.age_s * 1e9))
        if with_state:
            snapshot.state.CopyFrom(self._source.state(node_ids))
