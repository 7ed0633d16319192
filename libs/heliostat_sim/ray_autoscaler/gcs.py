"""The model cluster as the GCS client that Ray's autoscaler calls."""

from collections.abc import Iterable
from typing import Any

from heliostat.api.ray.v1 import autoscaler_pb2 as ray_pb
from heliostat.model.demand import PlacementGroup, Request, Strategy
from heliostat.model.resources import to_floats
from heliostat.model.snapshot import Node
from heliostat.wire.bundles import write_bundle
from heliostat_sim.engine import Simulation


class ModelGcs:
    def __init__(self, simulation: Simulation) -> None:
        self.forgotten: set[str] = set()
        """Dead nodes that are no longer listed."""
        self._simulation = simulation

    def get_cluster_resource_state(self) -> bytes:
        snapshot = self._simulation.ray.snapshot()
        reply = ray_pb.GetClusterResourceStateReply()
        state, demand = reply.cluster_resource_state, snapshot.demand
        state.node_states.extend(
            _node(node, snapshot.time_s) for node in snapshot.nodes if node.id not in self.forgotten
        )
        state.pending_resource_requests.extend(_requests(demand.requests))
        state.pending_gang_resource_requests.extend(map(_gang, demand.gangs))
        if demand.floor:
            state.cluster_resource_constraints.add(resource_requests=_requests(demand.floor))
        return reply.SerializeToString()

    def drain_node(self, node_id: str, **_: object) -> tuple[bool, str]:
        """Idle termination, which a busy node refuses."""
        refusal = self._simulation.ray.drain(self._instance_of(node_id))
        return refusal is None, refusal or ""

    def drain_nodes(self, node_ids: list[bytes]) -> list[bytes]:
        """Stops the nodes, whatever they hold."""
        for node_id in node_ids:
            self._simulation.ray.kill(self._instance_of(node_id.hex()))
        return node_ids

    def _instance_of(self, node_id: str) -> str:
        nodes = self._simulation.ray.snapshot().nodes
        return next(node.instance_id for node in nodes if node.id == node_id)


def _node(node: Node, now_s: float) -> ray_pb.NodeState:
    status: Any = node.status.name
    idle_s = 0.0 if node.idle_since_s is None else now_s - node.idle_since_s
    return ray_pb.NodeState(
        node_id=bytes.fromhex(node.id),
        instance_id=node.instance_id,
        ray_node_type_name=node.node_type,
        status=status,
        total_resources=to_floats(node.total),
        available_resources=to_floats(node.available),
        labels=node.labels,
        node_ip_address=node.ip,
        idle_duration_ms=int(idle_s * 1000),
    )


def _requests(requests: Iterable[Request]) -> list[ray_pb.ResourceRequestByCount]:
    return [
        ray_pb.ResourceRequestByCount(request=write_bundle(bundle), count=copies)
        for bundle, copies in requests
    ]


def _gang(gang: PlacementGroup) -> ray_pb.GangResourceRequest:
    """Its locality is left out, since Ray's autoscaler does not read it."""
    requests = [write_bundle(bundle) for bundle in gang.bundles]
    for request in requests:
        if gang.strategy is Strategy.STRICT_PACK:
            request.placement_constraints.add().affinity.label_name = gang.marker
        elif gang.strategy is Strategy.STRICT_SPREAD:
            request.placement_constraints.add().anti_affinity.label_name = gang.marker
    return ray_pb.GangResourceRequest(
        requests=requests,
        details=f"{gang.id}:{gang.strategy.name}|PENDING",
        bundle_selectors=[ray_pb.BundleSelector(resource_requests=requests)],
    )
