"""Ray's `ClusterResourceState` as a snapshot. Errors name the field that is wrong."""

import sys
from collections.abc import Callable, Iterable, Sequence
from typing import TypeVar

from heliostat.api.ray.v1 import autoscaler_pb2 as ray_pb
from heliostat.errors import InvalidInputError
from heliostat.model.demand import (
    GROUP_LABEL_PREFIX,
    NO_GROUP,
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
from heliostat.model.snapshot import Node, NodeList, NodeStatus, Snapshot

# Far above any real queue, and low enough that sums of counts stay exact in a double.
MAX_COUNT = 10**12

T = TypeVar("T")
MessageT = TypeVar("MessageT")

_STATUSES = {status.value: status for status in NodeStatus}
_STRATEGIES = {strategy.value: strategy for strategy in Strategy}


def read_snapshot(
    state: ray_pb.ClusterResourceState,
    cluster_id: str,
    time_s: float,
    faults: list[str] | None = None,
) -> Snapshot:
    """Convert `state`, whose idle times are as of `time_s`.

    A faulty entry raises `InvalidInputError`. If `faults` is given, it is described there instead
    and made harmless, so that one bad entry never stops the rest and every index stays valid.
    """
    nodes = NodeList(
        read_node(node, time_s, f"node_states[{index}]", faults)
        for index, node in enumerate(state.node_states)
    )
    return Snapshot(cluster_id, time_s, nodes, read_demand(state, faults))


def read_demand(state: ray_pb.ClusterResourceState, faults: list[str] | None) -> Demand:
    def read_all(
        read: Callable[[MessageT, str], T], entries: Iterable[MessageT], where: str, harmless: T
    ) -> tuple[T, ...]:
        found = []
        for index, entry in enumerate(entries):
            try:
                found.append(read(entry, f"{where}[{index}]"))
            except InvalidInputError as error:
                _report(error, faults)
                found.append(harmless)
        return tuple(found)

    nothing, gangs = Request(Bundle(()), 0), state.pending_gang_resource_requests
    return Demand(
        read_all(
            read_request, state.pending_resource_requests, "pending_resource_requests", nothing
        ),
        read_all(read_gang, gangs, "pending_gang_resource_requests", NO_GROUP),
        read_all(
            read_request,
            floor_entries(state),
            "cluster_resource_constraints.resource_requests",
            nothing,
        ),
    )


def _report(error: InvalidInputError, faults: list[str] | None) -> None:
    if faults is None:
        raise error
    faults.append(str(error))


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
    return Request(read_bundle(entry.request, f"{where}.request"), entry.count)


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
    bundles = tuple(read_bundle(each, f"{at}[{index}]") for index, each in enumerate(requests))
    return PlacementGroup(group_id, strategy, bundles, locality)


def read_bundle(request: ray_pb.ResourceRequest, where: str) -> Bundle:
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


def read_node(node: ray_pb.NodeState, time_s: float, where: str, faults: list[str] | None) -> Node:
    node_id = node.node_id.hex()
    names = node_id, node.instance_id or node_id, node.ray_node_type_name
    try:
        total = to_fixed(node.total_resources, f"{where}.total_resources")
        available = to_fixed(node.available_resources, f"{where}.available_resources")
    except InvalidInputError as error:
        _report(error, faults)
        # It takes no work and is never removed.
        return Node(*names, NodeStatus.RUNNING, dict.fromkeys(node.total_resources, 0))
    # A status that we do not know counts as busy, which keeps the node.
    status = _STATUSES.get(node.status, NodeStatus.RUNNING)
    idle_s = max(node.idle_duration_ms, 0) / 1000
    return Node(
        *names,
        status,
        total,
        available,
        labels={**node.labels, **node.dynamic_labels},
        ip=node.node_ip_address,
        idle_since_s=time_s - idle_s if status is NodeStatus.IDLE else None,
        activity=tuple(map(sys.intern, node.node_activity)),
    )
