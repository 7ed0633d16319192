"""Finds the nodes that Serve would empty after a drain with no deadline.

A drain cannot be taken back, so a node about which there is any doubt is left out.

Serve's own compaction is switched on by a variable in its controller's environment, which the GCS
does not show. But the same switch changes how the controller creates replicas. While it is off, a
replica has Ray's SPREAD strategy. While it is on, a replica has a soft affinity for the node that
Serve chose, or the default strategy if no node had room. So we go by the newest replicas' strategy.

If compaction is switched on while the replicas keep running, we notice only when Serve creates the
next one. Nor does the GCS show that a replica is shutting down or applying a new `user_config`. And
objects of other work can make a loading replica look loaded, so that it loads again elsewhere.
"""

from collections import defaultdict
from collections.abc import Callable, Sequence

from heliostat.api.ray.v1 import autoscaler_pb2 as ray_pb
from heliostat.api.ray.v1 import gcs_pb2
from heliostat.api.ray.v1.gcs_pb2 import ActorTableData
from heliostat.model.demand import Bundle
from heliostat.model.resources import IMPLICIT_PREFIX, OBJECT_STORE, to_fixed, to_shape
from heliostat.wire.ray_state import read_selector
from heliostat_state import keys
from heliostat_state.gcs.actors import ActorsAndDrivers
from heliostat_state.gcs.client import GcsClient
from heliostat_state.gcs.serve.names import NAMESPACE, deployment_of, is_replica

# Ray puts a result in the object store from this size on.
STORED_RESULT_BYTES = 100 * 1024
# A replica that is this old is taken to have loaded its model.
STARTED_AFTER_S = 600.0

_NODE_ID_LABEL = "ray.io/node-id"


async def movable_replicas(
    client: GcsClient,
    listed: ActorsAndDrivers,
    node_of: Callable[[str], ray_pb.NodeState | None],
    now_s: float,
) -> dict[bytes, list[Bundle]]:
    """By node id: what the successor of each replica would ask for."""
    by_node: defaultdict[bytes, list[ActorTableData]] = defaultdict(list)
    by_deployment: defaultdict[str, list[ActorTableData]] = defaultdict(list)
    for replica in filter(is_replica, listed.of_serve):
        by_node[replica.address.node_id].append(replica)
        by_deployment[deployment_of(replica)].append(replica)
    candidates = {
        node_id: list(map(deployment_of, replicas))
        for node_id, replicas in by_node.items()
        if node_id not in listed.pinned and _have_started(replicas, node_of(node_id.hex()), now_s)
    }
    successors = await _successors(client, by_deployment) if candidates else {}
    return {
        node_id: sorted(successors[name] for name in deployments)
        for node_id, deployments in candidates.items()
        if successors.keys() >= set(deployments)
    }


def _have_started(
    replicas: Sequence[ActorTableData], node: ray_pb.NodeState | None, now_s: float
) -> bool:
    """Serve would stop a replica that is still loading at once, and start it again elsewhere.

    The GCS lists a replica as alive before it has run the user's constructor. The only sign of that
    constructor's end is the replica's answer to the controller, which is large enough to stay in
    the node's object store. A version of Ray whose answer is smaller leaves us the replica's age.
    """
    if node is None:
        return False
    size = node.total_resources.get(OBJECT_STORE, 0)
    stored_bytes = size - node.available_resources.get(OBJECT_STORE, 0)
    return stored_bytes >= len(replicas) * STORED_RESULT_BYTES or all(
        now_s >= each.start_time / 1000 + STARTED_AFTER_S for each in replicas
    )


async def _successors(
    client: GcsClient, by_deployment: dict[str, list[ActorTableData]]
) -> dict[str, Bundle]:
    """For the deployments whose replicas can be moved now. There are none if Serve compacts."""
    found = {}
    for name, replicas in by_deployment.items():
        newest = max(replicas, key=lambda each: (each.state != each.ALIVE, each.start_time))
        creation = await _creation_of(client, newest)
        strategy = creation.scheduling_strategy
        is_packed = strategy.node_affinity_scheduling_strategy.soft
        if is_packed or strategy.HasField("default_scheduling_strategy"):
            return {}
        # The other strategies are those of placement groups, gangs and replicas tied to a node.
        if strategy.HasField("spread_scheduling_strategy") and _is_steady(replicas):
            bundle = _request_for(newest, creation)
            if not _names_a_node(bundle):
                found[name] = bundle
    return found


async def _creation_of(client: GcsClient, replica: ActorTableData) -> gcs_pb2.TaskSpec:
    """It is empty if the replica has just ended."""
    request = gcs_pb2.GetNamedActorInfoRequest(name=replica.name, ray_namespace=NAMESPACE)
    reply = await client.send(client.actors.GetNamedActorInfo, request)
    if reply.status.code != keys.NOT_FOUND:
        client.check(reply.status)
    return reply.task_spec


def _is_steady(replicas: Sequence[ActorTableData]) -> bool:
    """No replica is being created, and no update is changing what the replicas ask for."""
    return all(
        each.state == each.ALIVE
        and each.required_resources == replicas[0].required_resources
        and each.label_selector == replicas[0].label_selector
        for each in replicas
    )


def _request_for(replica: ActorTableData, creation: gcs_pb2.TaskSpec) -> Bundle:
    """`max_replicas_per_node` is among the resources, as a share of an implicit one."""
    fallbacks = (each.label_selector for each in creation.fallback_strategy.options)
    return Bundle(
        to_shape(to_fixed(replica.required_resources, replica.name)),
        tuple(read_selector(each, replica.name) for each in (creation.label_selector, *fallbacks)),
    )


def _names_a_node(bundle: Bundle) -> bool:
    rules = (rule for selector in bundle.selectors for rule in selector)
    return any(rule.key == _NODE_ID_LABEL and not rule.negated for rule in rules) or any(
        name.startswith("node:") and not name.startswith(IMPLICIT_PREFIX)
        for name, _ in bundle.shape
    )
