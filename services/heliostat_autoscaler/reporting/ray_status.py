"""Tells Ray what is pending, what has failed and what can never be placed."""

import time

from heliostat.api.ray.v1 import autoscaler_pb2 as ray_pb
from heliostat.api.ray.v1.autoscaler_service_pb2_grpc import AutoscalerStateServiceStub
from heliostat.api.state.v1 import state_pb2, state_pb2_grpc
from heliostat.errors import HeliostatError
from heliostat.feeds.fleet import FleetReading
from heliostat.feeds.snapshot import SnapshotReading
from heliostat.model.fleet import ON_THE_WAY, Fleet, Instance
from heliostat.model.plan import DemandKind, Plan
from heliostat.model.reason import Code
from heliostat.observability.conditions import Conditions
from heliostat.rpc.channel import Peer
from heliostat.wire.ray_state import floor_entries

# A GCS that restarts forgets what we told it, so it is said again this often.
REPEAT_S = 4.0
# The next round waits for this call, and scaling matters more than reporting.
TIMEOUT_S = 2.0


class RayStatusReporter:
    def __init__(self, state: Peer, metrics_address: str | None) -> None:
        self.conditions = Conditions()
        self._peer = state
        self._ray = AutoscalerStateServiceStub(state.channel)
        self._state = state_pb2_grpc.StateServiceStub(state.channel)
        self._metrics_address = metrics_address
        self._published: ray_pb.AutoscalingState | None = None
        self._repeat_at = 0.0

    async def publish(self, view: FleetReading, reading: SnapshotReading, plan: Plan) -> None:
        state = autoscaling_state(view.fleet, reading.state, plan)
        repeat = time.monotonic() >= self._repeat_at
        try:
            # An observer must not overwrite what the cluster's real autoscaler has published.
            if not view.spec.read_only and (repeat or state != self._published):
                await self._report(state)
            if repeat and self._metrics_address:
                request = state_pb2.AdvertiseMetricsRequest(address=self._metrics_address)
                await self._peer.call(self._state.AdvertiseMetrics, request, timeout_s=TIMEOUT_S)
        except HeliostatError as error:
            self.conditions.report("publish", f"`ray status` may be out of date: {error}")
            return
        self.conditions.report("publish", None)
        self._published = state
        if repeat:
            self._repeat_at = time.monotonic() + REPEAT_S

    async def _report(self, state: ray_pb.AutoscalingState) -> None:
        """The version that was last seen stays at zero, which tells our reports from Ray's."""
        request = ray_pb.ReportAutoscalingStateRequest(autoscaling_state=state)
        await self._peer.call(self._ray.ReportAutoscalingState, request, timeout_s=TIMEOUT_S)


def autoscaling_state(
    fleet: Fleet, state: ray_pb.ClusterResourceState, plan: Plan
) -> ray_pb.AutoscalingState:
    """`plan` must have been made on `state`. The state service fills in the version."""
    published = ray_pb.AutoscalingState()
    requested: dict[tuple[str, str], list[Instance]] = {}
    for instance in fleet.instances.unsettled.values():
        if instance.state not in ON_THE_WAY:
            continue
        if instance.has_machine:
            published.pending_instances.add(
                ray_node_type_name=instance.node_type,
                instance_id=instance.id,
                ip_address=instance.ip,
                details=instance.provider_detail or "waiting for its node to join",
            )
        else:
            requested.setdefault((instance.node_type, instance.decision_id), []).append(instance)
    for (name, _), launches in requested.items():
        published.pending_instance_requests.add(
            ray_node_type_name=name, count=len(launches), request_ts=int(launches[0].create_time_s)
        )
    for backoff in fleet.backoffs.values():
        published.failed_instance_requests.add(
            ray_node_type_name=backoff.node_type,
            count=backoff.hosts,
            reason=backoff.message,
            start_ts=int(backoff.request_time_s),
            failed_ts=int(backoff.fail_time_s),
        )
    _add_infeasible(published, state, plan)
    return published


def _add_infeasible(
    published: ray_pb.AutoscalingState, state: ray_pb.ClusterResourceState, plan: Plan
) -> None:
    floor = []
    for unmet in plan.unmet:
        if not unmet.infeasible:
            continue
        if unmet.kind is DemandKind.GANG:
            gang = state.pending_gang_resource_requests[unmet.position]
            published.infeasible_gang_resource_requests.append(gang)
        elif unmet.kind is DemandKind.FLOOR:
            floor.append(floor_entries(state)[unmet.position])
        # Ray fails infeasible tasks by their resources alone. A request that only its labels make
        # impossible would take sound tasks of the same size down with it.
        elif unmet.reason.code != Code.NO_LABEL_MATCH:
            request = state.pending_resource_requests[unmet.position].request
            published.infeasible_resource_requests.append(request)
    if floor:
        published.infeasible_cluster_resource_constraints.add(resource_requests=floor)
