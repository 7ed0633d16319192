"""The latest round as the message that `GetStatus` returns."""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from itertools import islice

from heliostat.api.autoscaler.v1 import autoscaler_pb2
from heliostat.api.state.v1 import state_pb2
from heliostat.cost.accounts import Account, Amounts, each_second
from heliostat.feeds.fleet import FleetReading
from heliostat.model.cluster_view import ClusterView
from heliostat.model.demand import Bundle, PlacementGroup
from heliostat.model.fleet import STAYING, Instance
from heliostat.model.plan import DemandKind
from heliostat.model.prices import prices_of
from heliostat.model.provider import WaitReason
from heliostat.model.reason import counted, duration
from heliostat.model.resources import UNIT, belongs_to_group
from heliostat.model.snapshot import NodeStatus, Snapshot
from heliostat.model.write_status import Mode
from heliostat.planner.explain.sentences import describe_gang
from heliostat.ray_versions import untested_warning
from heliostat.wire import times
from heliostat.wire.fleet import write_hindrance
from heliostat.wire.plan import write_kind
from heliostat_autoscaler.latest_round import LatestRound
from heliostat_autoscaler.reporting.counts import (
    WITHOUT_NODE,
    hosts_by_type,
    pending_by_type,
    usage,
)
from heliostat_autoscaler.reporting.idle_pools import idle_pools
from heliostat_autoscaler.reporting.queued_work import mark_queued
from heliostat_autoscaler.shadow import shadow_totals

MAX_LISTED = 10
LOSS_SHOWN_S = 3600.0


def status_message(
    rounds: LatestRound, warnings: Sequence[str], now_s: float
) -> autoscaler_pb2.Status:
    problem = rounds.problem
    if problem is None and rounds.is_stalled(now_s):
        problem = f"no round has finished for {duration(rounds.since_good_s(now_s))}"
    if problem is None and rounds.view is not None:
        problem = rounds.view.message.impairment or None
    status = autoscaler_pb2.Status(
        healthy=problem is None,
        problem=problem or "",
        last_good_round_time=times.timestamp(rounds.last_good_s),
        rounds=rounds.count,
        failed_rounds=rounds.failed,
        freshness=state_pb2.FRESHNESS_NO_DATA,
        plan=rounds.decision.message(kept=(), placements=()) if rounds.decision else None,
        warnings=warnings,
    )
    if rounds.decision and rounds.cluster:
        mark_queued(status.plan.unmet, rounds.decision.demand, rounds.cluster)
    snapshot = rounds.reading.snapshot if rounds.reading else None
    if rounds.reading is not None:
        status.freshness = rounds.reading.header.freshness
        status.warnings.extend(filter(None, [untested_warning(rounds.reading.header.ray_version)]))
        status.warnings.extend(
            f"ignored in Ray's report: {fault}" for fault in rounds.reading.faults[:MAX_LISTED]
        )
    if snapshot is not None:
        status.demand.extend(_pending(rounds))
        for name, used, units in usage(snapshot.nodes):
            status.usage[name].used, status.usage[name].total = used / UNIT, units / UNIT
    if (view := rounds.view) is not None:
        status.cluster_name, status.provider_type = view.spec.name, view.spec.provider_type
        status.standing.CopyFrom(view.message.standing)
        status.settings.extend(view.message.spec.settings)
        if view.standing.mode is Mode.SHADOW:
            status.shadow.CopyFrom(shadow_totals(rounds))
        amounts: Amounts = {}
        if snapshot is not None and rounds.cluster and rounds.decision is not None:
            amounts = each_second(rounds.cluster, rounds.decision.plan)
            status.cost.CopyFrom(cost_rate(amounts))
            status.idle_pools.extend(idle_pools(view.spec, snapshot, rounds.decision.plan))
        status.node_types.extend(_node_types(view, rounds.cluster, amounts))
        status.waiting.extend(_waiting(view))
        status.backoffs.extend(view.message.backoffs)
        status.warnings.extend(view.message.warnings)
        if not view.spec.read_only:
            status.warnings.extend(_about_instances(view, rounds.cluster, now_s))
    return status


def _about_instances(
    view: FleetReading, cluster: ClusterView | None, now_s: float
) -> Iterator[str]:
    instances = view.fleet.instances
    ended: defaultdict[tuple[str, str], list[tuple[float, str]]] = defaultdict(list)
    for loss in view.message.recent_losses:
        if (ago_s := now_s - times.seconds(loss.state_time)) < LOSS_SHOWN_S:
            ended[loss.node_type, loss.reason.message].append((ago_s, loss.id))
    for (name, cause), losses in ended.items():
        ago_s, last = min(losses)
        others = f", and {len(losses) - 1:,} more before it" if losses[1:] else ""
        yield f"{last} ({name}) ended {duration(ago_s)} ago{others}: {cause}"
    nodeless: defaultdict[str, list[str]] = defaultdict(list)
    for each in instances.unsettled.values():
        if each.state in WITHOUT_NODE:
            nodeless[each.reason.message].append(each.id)
    for cause, (first, *rest) in islice(nodeless.items(), MAX_LISTED):
        yield f"{first} and {len(rest):,} more: {cause}" if rest else f"{first}: {cause}"
    machines = cluster.machines() if cluster else ()
    unmanaged = [
        key
        for key, _, node, _ in machines
        if node and node.status is not NodeStatus.DEAD and not node.is_head
        if node.node_type in view.spec.node_types and key not in instances
    ]
    if unmanaged:
        yield (
            f"{counted(len(unmanaged), 'node')} of a configured type will never be removed, since "
            f"the provider lists no such instance for cluster_name {view.spec.name!r}: "
            + ", ".join(unmanaged[:MAX_LISTED])
        )


def _waiting(view: FleetReading) -> Iterator[autoscaler_pb2.WaitingHosts]:
    alike: dict[tuple[str, WaitReason], list[Instance]] = {}
    for instance in view.fleet.instances.unsettled.values():
        is_waiting = instance.hindrance not in (WaitReason.NONE, WaitReason.UNDELETABLE)
        if is_waiting and instance.state in STAYING:
            alike.setdefault((instance.node_type, instance.hindrance), []).append(instance)
    for (name, hindrance), hosts in sorted(alike.items()):
        first = min(hosts, key=lambda each: each.hindrance_time_s or 0)
        stall_s = first.stall_time_s(view.spec.policy)
        yield autoscaler_pb2.WaitingHosts(
            node_type=name,
            hindrance=write_hindrance(hindrance),
            hosts=len(hosts),
            detail=first.provider_detail,
            since_time=times.timestamp(first.hindrance_time_s),
            stall_time=times.timestamp(stall_s if math.isfinite(stall_s) else None),
        )


def _per_hour(amounts: Amounts, counts: Callable[[Account], bool]) -> float:
    return round(sum(each.money for key, each in amounts.items() if counts(key)) * 3600, 6)


def cost_rate(amounts: Amounts) -> autoscaler_pb2.CostRate:
    total = _per_hour(amounts, lambda _: True)
    idle = _per_hour(amounts, lambda account: account.activity.state == "idle")
    return autoscaler_pb2.CostRate(
        per_hour=total,
        idle_per_hour=idle,
        idle_share=idle / total if total else 0,
        estimated_per_hour=_per_hour(amounts, lambda account: account.estimated),
    )


def _node_types(
    view: FleetReading, cluster: ClusterView | None, amounts: Amounts
) -> Iterator[autoscaler_pb2.NodeTypeStatus]:
    hosts = hosts_by_type(cluster or ClusterView(view.spec, view.fleet, Snapshot("", 0.0)))
    configured, pending = view.spec.node_types, pending_by_type(view.fleet)
    prices = prices_of(view.spec).per_host
    each_hour: defaultdict[str, float] = defaultdict(float)
    for account, amount in amounts.items():
        each_hour[account.node_type] += amount.money * 3600
    for name in [*configured, *sorted({name for name, _ in hosts} - configured.keys())]:
        node_type = configured.get(name)
        yield autoscaler_pb2.NodeTypeStatus(
            name=name,
            busy=hosts[name, "busy"],
            idle=hosts[name, "idle"],
            starting=hosts[name, "starting"],
            pending=min(pending[name], hosts[name, "starting"]),
            leaving=hosts[name, "leaving"],
            lost=hosts[name, "lost"],
            configured=node_type is not None,
            min_workers=node_type.min_workers if node_type else 0,
            max_workers=node_type.max_workers if node_type else 0,
            price_per_hour=node_type.price_per_hour if node_type else None,
            estimated_price_per_hour=(
                round(prices[name], 6) if node_type and view.spec.is_estimated(name) else None
            ),
            cost_per_hour=round(each_hour[name], 6),
            cost_estimated=view.spec.is_estimated(name),
        )


def _pending(rounds: LatestRound) -> Iterator[autoscaler_pb2.PendingDemand]:
    counts: Counter[tuple[DemandKind, str]] = Counter()
    since_s: dict[tuple[DemandKind, str], float] = {}
    for key, what, copies in rounds.pending():
        if isinstance(what, Bundle) and any(belongs_to_group(name) for name, _ in what.shape):
            continue
        row = key[0], describe_gang(what) if isinstance(what, PlacementGroup) else str(what)
        counts[row] += copies
        if (began_s := rounds.pending_since_s.get(key)) is not None:
            since_s[row] = min(began_s, since_s.get(row, began_s))
    for (kind, description), count in counts.most_common():
        yield autoscaler_pb2.PendingDemand(
            kind=write_kind(kind),
            description=description,
            count=count,
            since_time=times.timestamp(since_s.get((kind, description))),
        )
