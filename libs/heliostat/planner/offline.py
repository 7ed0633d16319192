"""The fleet to plan with when there is only a snapshot, and no provider to ask."""

from heliostat.model.fleet import Fleet, Instance, InstanceState, InstanceTable
from heliostat.model.reason import Code, Reason
from heliostat.model.snapshot import Node, NodeStatus, Snapshot
from heliostat.model.spec import ClusterSpec

_REPLICA_LABELS = ("ray.io/worker-group-replica-name", "ray.io/tpu-slice-name")
_ASSUMED = Reason(Code.ADOPTED, "the node is in the snapshot")


def fleet_of_nodes(spec: ClusterSpec, snapshot: Snapshot) -> Fleet:
    """Every node that is not dead is taken to be an instance, and nothing to be on its way."""
    instances = InstanceTable(
        Instance(
            id=instance_id,
            node_type=node.node_type,
            state=InstanceState.DRAINING
            if node.status is NodeStatus.DRAINING
            else InstanceState.RUNNING,
            reason=_ASSUMED,
            create_time_s=snapshot.time_s,
            state_time_s=snapshot.time_s,
            allocate_time_s=snapshot.time_s,
            replica_id=_replica(node) if spec.hosts_per_replica(node.node_type) > 1 else "",
            is_head=node.is_head,
        )
        for instance_id, node in snapshot.nodes.by_instance.items()
        if node.status is not NodeStatus.DEAD
    )
    return Fleet(instances)


def _replica(node: Node) -> str:
    """Hosts that do not say which replica they belong to all go together, which is safe."""
    return next((node.labels[key] for key in _REPLICA_LABELS if key in node.labels), "unknown")
