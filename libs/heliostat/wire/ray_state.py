"""Ray's `ClusterResourceState` as a snapshot. Errors name the field that is wrong."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace

from heliostat.api.ray.v1 import autoscaler_pb2 as ray_pb
from heliostat.errors import InvalidInputError
from heliostat.model.demand import (
    GROUP_LABEL_PREFIX,
    Bundle,
    Demand,
    LabelRule,
    Locality,
    PlacementGroup,
    Request,
    Selector,
    Strategy,
)
from heliostat.model.resources import to_fixed, to_shape
from heliostat.model.snapshot import Node, NodeStatus, Snapshot

# Far above any real queue, and low enough that sums of counts stay exact in a double.
MAX_COUNT = 10**12

_STATUSES = {status.value: status for status in NodeStatus}
_STRATEGIES = {strategy.value: strategy for strategy in Strategy}


def read_snapshot(
    state: ray_pb.ClusterResourceState,
    cluster_id: str,
    time_s: float,
    faults: list[str] | None = None,
    reader: "NodeReader | None" = None,
) -> Snapshot:
    """Convert `state`, whose idle times are as of `time_s`.

    A faulty entry raises `InvalidInputError`. If `faults` is given, it is described there instead
    and made harmless, so that one bad entry never stops the rest and every index stays valid.
    """

    def report(error: InvalidInputError) -> None:
        if faults is None:
            raise error
        faults.append(str(error))

    def requests(entries: Iterable[ray_pb.ResourceRequestByCount], at: str) -> tuple[Request, ...]:
        found = []
        for index, entry in enumerate(entries):
            try:
                found.append(read_request(entry, f"{at}[{index}]"))
            except InvalidInputError as error:
                report(error)
                found.append(Request(Bundle(()), 0))
        return tuple(found)

    nodes, gangs = [], []
    read_node = reader.begin() if reader else _read_node
    for index, node in enumerate(state.node_states):
        try:
            nodes.append(read_node(node, time_s, index))
        except InvalidInputError as error:
            report(error)
            nodes.append(_busy_node(node))
    for index, gang in enumerate(state.pending_gang_resource_requests):
        try:
            gangs.append(read_gang(gang, f"pending_gang_resource_requests[{index}]"))
        except InvalidInputError as error:
            report(error)
            gangs.append(PlacementGroup("", Strategy.PACK, ()))
    demand = Demand(
        requests(state.pending_resource_requests, "pending_resource_requests"),
        tuple(gangs),
        requests(floor_entries(state), "cluster_resource_constraints.resource_requests"),
    )
    return Snapshot(cluster_id, time_s, tuple(nodes), demand)


def floor_entries(state: ray_pb.ClusterResourceState) -> list[ray_pb.ResourceRequestByCount]:
    """The entries of `request_resources`, in the order of `Demand.floor`."""
    return [
        entry for each in state.cluster_resource_constraints for entry in each.resource_requests
    ]


def read_request(entry: ray_pb.ResourceRequestByCount, where: str) -> Request:
    if not 0 <= entry.count <= MAX_COUNT:
        raise InvalidInputError(
            f"{where}.count is {entry.count}; it must be from 0 to {MAX_COUNT:,}"
        )
    return Request(_read_bundle(entry.request, f"{where}.request"), entry.count)


def read_gang(gang: ray_pb.GangResourceRequest, where: str) -> PlacementGroup:
    requests: Sequence[ray_pb.ResourceRequest] = gang.requests
    at, locality = f"{where}.requests", None
    if gang.bundle_selectors:
        # Only this copy of the bundles has their label selectors.
        chosen = gang.bundle_selectors[0]
        requests, at = chosen.resource_requests, f"{where}.bundle_selectors[0].resource_requests"
        if chosen.HasField("locality_requirement"):
            locality = _read_locality(chosen.locality_requirement, f"{where}.bundle_selectors[0]")
    group_id, _, rest = gang.details.partition(":")
    strategy = Strategy.__members__.get(rest.partition("|")[0], Strategy.PACK)
    for constraint in requests[0].placement_constraints if requests else ():
        if constraint.HasField("affinity"):
            strategy, marker = Strategy.STRICT_PACK, constraint.affinity.label_name
        elif constraint.HasField("anti_affinity"):
            strategy, marker = Strategy.STRICT_SPREAD, constraint.anti_affinity.label_name
        else:
            continue
        group_id = marker.removeprefix(GROUP_LABEL_PREFIX)
    bundles = tuple(_read_bundle(each, f"{at}[{index}]") for index, each in enumerate(requests))
    return PlacementGroup(group_id, strategy, bundles, locality)


def _read_bundle(request: ray_pb.ResourceRequest, where: str) -> Bundle:
    shape = to_shape(to_fixed(request.resources_bundle, f"{where}.resources_bundle"))
    if not request.label_selectors:
        return Bundle(shape)
    at = f"{where}.label_selectors"
    return Bundle(shape, tuple(read_selector(each, at) for each in request.label_selectors))


def read_selector(selector: ray_pb.LabelSelector, where: str) -> Selector:
    rules = []
    for rule in selector.label_constraints:
        if rule.operator not in (ray_pb.LABEL_OPERATOR_IN, ray_pb.LABEL_OPERATOR_NOT_IN):
            raise InvalidInputError(
                f"{where}: the operator for {rule.label_key!r} must be LABEL_OPERATOR_IN or "
                "LABEL_OPERATOR_NOT_IN"
            )
        negated = rule.operator == ray_pb.LABEL_OPERATOR_NOT_IN
        # Ray gives the values in any order.
        rules.append(LabelRule(rule.label_key, tuple(sorted(set(rule.label_values))), negated))
    return tuple(sorted(rules))


def _read_locality(requirement: ray_pb.LocalityRequirement, where: str) -> Locality:
    constraint = requirement.locality_constraint
    at = f"{where}.locality_requirement"
    if constraint.placement_strategy not in _STRATEGIES:
        raise InvalidInputError(f"{at}: {constraint.placement_strategy} is not a strategy")
    return Locality(
        constraint.label_name,
        _STRATEGIES[constraint.placement_strategy],
        read_selector(requirement.label_selector, at),
    )


class NodeReader:
    """Converts only the nodes that have changed since the last state, which are few.

    It clears `node_state_version`, which Ray raises at every read.
    """

    def __init__(self) -> None:
        self._current: dict[bytes, Node] = {}

    def begin(self) -> Callable[[ray_pb.NodeState, float, int], Node]:
        last, self._current = self._current, {}
        current = self._current

        def read(node: ray_pb.NodeState, time_s: float, index: int) -> Node:
            idle_ms, node.idle_duration_ms, node.node_state_version = node.idle_duration_ms, 0, 0
            key = node.SerializeToString(deterministic=True)
            node.idle_duration_ms = idle_ms
            if (known := last.get(key)) is None:
                known = _read_node(node, time_s, index)
            elif known.idle_since_s is not None:
                known = replace(known, idle_since_s=time_s - max(idle_ms, 0) / 1000)
            current[key] = known
            return known

        return read


def _read_node(node: ray_pb.NodeState, time_s: float, index: int) -> Node:
    where = f"node_states[{index}]"
    # A status that we do not know counts as busy, which keeps the node.
    status = _STATUSES.get(node.status, NodeStatus.RUNNING)
    node_id = node.node_id.hex()
    idle_s = max(node.idle_duration_ms, 0) / 1000
    return Node(
        id=node_id,
        instance_id=node.instance_id or node_id,
        node_type=node.ray_node_type_name,
        status=status,
        total=to_fixed(node.total_resources, f"{where}.total_resources"),
        available=to_fixed(node.available_resources, f"{where}.available_resources"),
        labels={**node.labels, **node.dynamic_labels},
        ip=node.node_ip_address,
        idle_since_s=time_s - idle_s if status is NodeStatus.IDLE else None,
        activity=tuple(node.node_activity),
    )


def _busy_node(node: ray_pb.NodeState) -> Node:
    """A node whose amounts cannot be read: it takes no work and is never removed."""
    node_id = node.node_id.hex()
    named = dict.fromkeys(node.total_resources, 0)
    return Node(
        node_id, node.instance_id or node_id, node.ray_node_type_name, NodeStatus.RUNNING, named
    )
