"""The table of nodes in the form that a GCS would give."""

from collections import Counter
from collections.abc import Collection

from heliostat.api.ray.v1 import autoscaler_pb2 as ray_pb
from heliostat.model.demand import Bundle, PlacementGroup, Strategy
from heliostat.model.resources import to_floats
from heliostat.model.snapshot import NodeStatus
from heliostat.wire.bundles import write_bundle, write_requests
from heliostat_state.heartbeats.node_table import NodeTable
from heliostat_state.heartbeats.report import CountedGroup, Report

SESSION_NAME = "heartbeats"


def render(
    table: NodeTable, node_ids: Collection[str] | None, now_s: float
) -> ray_pb.ClusterResourceState:
    """The demand, and these nodes or else all, in an order that does not depend on heartbeats."""
    wanted = None if node_ids is None else set(map(bytes.fromhex, node_ids))
    state = ray_pb.ClusterResourceState(cluster_session_name=SESSION_NAME)
    demand: Counter[Bundle] = Counter()
    groups: dict[str, CountedGroup] = {}
    for node_id, member in sorted(table.live.items()):
        if wanted is None or node_id in wanted:
            state.node_states.append(_write_node(member.report, member.status))
            state.node_states[-1].idle_duration_ms = round(member.idle_s(now_s) * 1000)
        demand.update(member.report.demand)
        for group in member.report.groups:
            groups.setdefault(group.id, group)
    state.node_states.extend(
        _write_node(member.report, NodeStatus.DEAD)
        for node_id, member in table.dead.items()
        if wanted is None or node_id in wanted
    )
    state.pending_resource_requests.extend(write_requests(demand))
    state.pending_gang_resource_requests.extend(_write_gang(groups[key]) for key in sorted(groups))
    return state


def _write_node(report: Report, status: NodeStatus) -> ray_pb.NodeState:
    return ray_pb.NodeState(
        node_id=report.node_id,
        instance_id=report.instance_id,
        ray_node_type_name=report.node_type,
        node_ip_address=report.ip,
        status=ray_pb.NodeStatus.ValueType(status.value),
        total_resources=to_floats(report.total),
        available_resources=to_floats(report.available),
        labels=report.labels,
        node_activity=[report.activity] if status is NodeStatus.RUNNING else [],
    )


def _write_gang(group: CountedGroup) -> ray_pb.GangResourceRequest:
    gang = ray_pb.GangResourceRequest(details=f"{group.id}:{group.strategy.name}|PENDING")
    marker = PlacementGroup(group.id, group.strategy, ()).marker
    selector = gang.bundle_selectors.add()
    for bundle, copies in group.bundles:
        request = write_bundle(bundle)
        if group.strategy is Strategy.STRICT_PACK:
            request.placement_constraints.add().affinity.label_name = marker
        elif group.strategy is Strategy.STRICT_SPREAD:
            request.placement_constraints.add().anti_affinity.label_name = marker
        selector.resource_requests.extend([request] * copies)
        request.ClearField("label_selectors")
        gang.requests.extend([request] * copies)
    return gang
