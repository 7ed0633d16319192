"""A cluster's status as a point of its timeline."""

from heliostat.api.autoscaler.v1 import plan_pb2
from heliostat.api.autoscaler.v1.autoscaler_pb2 import Status
from heliostat.api.telemetry.v1.timeline_pb2 import TimelinePoint

# A cluster samples itself this often, and no timeline has shorter steps.
SAMPLE_S = 5
MAX_SAMPLES = 1000
WORK_KINDS = (plan_pb2.DEMAND_KIND_REQUEST, plan_pb2.DEMAND_KIND_GANG)


def is_left_waiting(status: Status) -> bool:
    """The plan has nodes for the work, but Heliostat may not launch them and none is starting."""
    is_held_back = status.standing.HasField("hold") and bool(status.plan.launches)
    return is_held_back and not any(each.starting for each in status.node_types)


def point_of(status: Status) -> TimelinePoint:
    """It has no time."""
    pending = sum(each.count for each in status.demand if each.kind in WORK_KINDS)
    unmet = sum(each.count for each in status.plan.unmet if each.kind in WORK_KINDS)
    return TimelinePoint(
        busy_nodes=sum(each.busy for each in status.node_types),
        idle_nodes=sum(each.idle + each.leaving for each in status.node_types),
        starting_nodes=sum(each.starting for each in status.node_types),
        pending=pending,
        unmet=pending if is_left_waiting(status) else unmet,
        cost_per_hour=status.cost.per_hour,
        idle_per_hour=status.cost.idle_per_hour,
        estimated=status.cost.estimated_per_hour > 0,
    )
