"""Questions to a cluster's own Heliostat. Each answer is what is still awaited, or None."""

from dataclasses import replace

from heliostat.api.autoscaler.v1 import autoscaler_pb2
from heliostat.api.autoscaler.v1.autoscaler_pb2_grpc import AutoscalerServiceStub
from heliostat.api.instances.v1 import instances_pb2
from heliostat.api.instances.v1.instances_pb2_grpc import InstancesServiceStub
from heliostat.api.state.v1 import state_pb2
from heliostat.errors import UnavailableError
from heliostat.model.spec import ClusterSpec
from heliostat.rpc.auth import Security
from heliostat.rpc.channel import Peer
from heliostat.wire.spec import read_spec, write_spec

TIMEOUT_S = 3.0
_NAME = "the cluster's Heliostat"


async def awaited_for_start(address: str, token: str) -> str | None:
    async with Peer(_NAME, address, Security(token)) as peer:
        method = AutoscalerServiceStub(peer.channel).GetStatus
        try:
            reply = await peer.call(method, autoscaler_pb2.GetStatusRequest(), timeout_s=TIMEOUT_S)
        except UnavailableError as error:
            return str(error)
    status = reply.status
    if not (status.healthy and status.HasField("last_good_round_time")):
        return status.problem or "it has not planned yet"
    if status.freshness != state_pb2.FRESHNESS_FRESH:
        return "it has not read the state of the cluster yet"
    return status.standing.exclusion.message or None


async def awaited_for_spec(address: str, token: str, spec: ClusterSpec) -> str | None:
    async with Peer(_NAME, address, Security(token)) as peer:
        method = InstancesServiceStub(peer.channel).GetFleet
        try:
            reply = await peer.call(method, instances_pb2.GetFleetRequest(), timeout_s=TIMEOUT_S)
        except UnavailableError:
            return "waiting for Heliostat to answer"
    # Both sides pass through the message, which rounds times.
    if _stated(read_spec(reply.fleet.spec)) != _stated(read_spec(write_spec(spec))):
        return "waiting for Heliostat to take up the new config"
    return None


def _stated(spec: ClusterSpec) -> ClusterSpec:
    """Without a hub's defaults, and what Heliostat has learnt from nodes, such as their memory."""
    node_types = {
        name: replace(
            each,
            resources={k: n for k, n in each.resources.items() if k not in each.sources},
            labels={k: v for k, v in each.labels.items() if k not in each.learnt_labels},
            sources={},
            learnt_labels=frozenset(),
        )
        for name, each in spec.node_types.items()
    }
    return replace(spec.without_hub, node_types=node_types)
