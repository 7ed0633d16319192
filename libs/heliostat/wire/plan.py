"""A plan as messages."""

from typing import cast

from heliostat.api.autoscaler.v1 import plan_pb2
from heliostat.api.instances.v1 import instances_pb2
from heliostat.model.plan import DemandKind, Kept, Launch, Placement, Plan, Removal, Resize, Unmet
from heliostat.wire.fleet import write_drain
from heliostat.wire.reason import write_reason
from heliostat.wire.times import duration, timestamp


def write_plan(plan: Plan, time_s: float, cpu_s: float) -> plan_pb2.Plan:
    return plan_pb2.Plan(
        summary=write_reason(plan.summary),
        launches=map(write_launch, plan.launches),
        removals=map(write_removal, plan.removals),
        resizes=map(write_resize, plan.resizes),
        kept=map(_write_kept, plan.kept),
        placements=map(_write_placement, plan.placements),
        create_time=timestamp(time_s),
        plan_duration=duration(cpu_s),
        unmet=map(_write_unmet, plan.unmet),
        price_per_hour=plan.price_per_hour,
        prices_estimated=plan.prices_estimated,
        notes=map(write_reason, plan.notes),
        kept_totals=[plan_pb2.KeptTotal(**each._asdict()) for each in plan.kept_totals],
    )


def write_launch(launch: Launch) -> instances_pb2.Launch:
    return instances_pb2.Launch(
        node_type=launch.node_type, hosts=launch.hosts, reason=write_reason(launch.reason)
    )


def write_removal(removal: Removal) -> instances_pb2.Removal:
    return instances_pb2.Removal(
        instance_id=removal.instance_id,
        reason=write_reason(removal.reason),
        drain=write_drain(removal.drain),
        node_type=removal.node_type,
    )


def write_resize(resize: Resize) -> instances_pb2.Resize:
    return instances_pb2.Resize(
        instance_id=resize.instance_id,
        node_type=resize.node_type,
        reason=write_reason(resize.reason),
    )


def write_kind(kind: DemandKind) -> plan_pb2.DemandKind.ValueType:
    return cast("plan_pb2.DemandKind.ValueType", kind.value)


def read_kind(kind: plan_pb2.DemandKind.ValueType) -> DemandKind:
    """One that a later release adds is taken for a request."""
    return next((each for each in DemandKind if each.value == kind), DemandKind.REQUEST)


def _write_kept(kept: Kept) -> plan_pb2.Kept:
    return plan_pb2.Kept(
        instance_id=kept.instance_id, node_type=kept.node_type, reason=write_reason(kept.reason)
    )


def _write_unmet(unmet: Unmet) -> plan_pb2.Unmet:
    return plan_pb2.Unmet(
        kind=write_kind(unmet.kind),
        index=unmet.position,
        count=unmet.copies,
        description=unmet.description,
        reason=write_reason(unmet.reason),
        infeasible=unmet.infeasible,
    )


def _write_placement(placement: Placement) -> plan_pb2.Placement:
    return plan_pb2.Placement(
        instance_id=placement.instance_id or "",
        node_type=placement.node_type,
        count=placement.copies,
        requests=[plan_pb2.PlacedRequest(index=i, count=n) for i, n in placement.requests],
        gang_bundles=[plan_pb2.PlacedBundle(gang=g, bundle=b) for g, b in placement.gang_bundles],
    )
