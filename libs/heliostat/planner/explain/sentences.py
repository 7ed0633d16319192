"""A purchase in words: its launches, placements and unmet demand, each with a reason."""

from collections import Counter
from collections.abc import Iterator, Sequence

from heliostat.model.demand import Bundle, Demand, PlacementGroup
from heliostat.model.plan import DemandKind, Launch, Placement, Unmet, Verdict
from heliostat.model.reason import Code, Reason, counted
from heliostat.model.spec import ClusterSpec
from heliostat.planner.demand.items import Avoided, DemandKey
from heliostat.planner.explain.unmet import Obstacle, Obstacles
from heliostat.planner.scale_up.purchase import Allocation, Purchase
from heliostat.planner.supply.offers import PurchaseLimits

MAX_NAMED = 3

FOR_DEMAND = Reason(Code.DEMAND, "pending work is to run on it")
_KEPT = {
    DemandKind.REQUEST: FOR_DEMAND,
    DemandKind.FLOOR: Reason(Code.REQUESTED_RESOURCES, "request_resources asks for its capacity"),
    DemandKind.SPARE: Reason(Code.SPARE, "the policy keeps spare capacity on it"),
    DemandKind.REPLACEMENT: Reason(Code.REPLACEMENT, "it is to take over from a draining node"),
}
_ASKERS = {
    DemandKind.REQUEST: "pending",
    DemandKind.FLOOR: "requested",
    DemandKind.SPARE: "spare",
    DemandKind.REPLACEMENT: "the work on draining nodes,",
}


def describe_gang(gang: PlacementGroup) -> str:
    return f"{gang.strategy.name} group of {_some(Counter(gang.bundles))}"


def hosts_launched(launched: Sequence[Launch]) -> Counter[str]:
    hosts: Counter[str] = Counter()
    for launch in launched:
        hosts[launch.node_type] += launch.hosts
    return hosts


def needed_members(purchase: Purchase, kind: DemandKind) -> dict[str, Reason]:
    """`kind` is what the purchase's requests stand for."""
    return {
        node.member.id: _KEPT[asker]
        for served, asker in ((purchase.floor, DemandKind.FLOOR), (purchase.demand, kind))
        for node in served.assigned
        if node.member is not None
    }


def launches(
    terms: PurchaseLimits, purchase: Purchase, doubts: Avoided, kind: DemandKind
) -> Iterator[Launch]:
    prices = terms.prices
    for offer, (name, node_type) in enumerate(terms.spec.node_types.items()):
        size = node_type.hosts_per_replica
        if hosts := int(purchase.minimums[offer]) * size:
            message = f"{name} has a minimum of {node_type.min_workers}"
            yield Launch(name, hosts, Reason(Code.MINIMUM, message))
        for served, asker in ((purchase.demand, kind), (purchase.floor, DemandKind.FLOOR)):
            if hosts := int(served.bought[offer]) * size:
                code = _KEPT[asker].code
                price = f"{hosts * prices.per_host[name]:,.2f} an hour"
                estimated = "an estimated " if name in prices.estimated else ""
                carried, doubted = _carried(served, offer, doubts if code == Code.DEMAND else {})
                message = f"for {_ASKERS[asker]} {carried}, at {estimated}{price}"
                if passed_over := sorted(terms.backing_off.keys() - {name}):
                    message += f", while {' and '.join(passed_over[:MAX_NAMED])} cannot be had"
                if doubted:
                    message += "; Ray has left it pending although it seemed to fit on busy nodes"
                yield Launch(name, hosts, Reason(code, message))


def placements(spec: ClusterSpec, served: Allocation) -> Iterator[Placement]:
    names = list(spec.node_types)
    for node in served.assigned:
        yield Placement(
            node.member.id if node.member else None,
            node.member.node_type if node.member else names[served.origins[node.origin].offer],
            node.copies,
            tuple(node.requests),
            tuple(node.gang_bundles),
        )


def unplaced(
    spec: ClusterSpec, kind: DemandKind, served: Allocation, obstacles: Obstacles
) -> Iterator[Unmet]:
    pace = Reason(
        Code.UPSCALING_SPEED,
        f"upscaling_speed is {spec.upscaling_speed:g}, so more nodes follow as others join",
    )
    requests = served.workload.requests
    for index, copies in served.unplaced.items():
        bundle = requests[index].bundle
        yield Unmet(kind, index, copies, str(bundle), *obstacles.for_bundle(bundle))
    for index, copies in served.held_back.items():
        yield Unmet(kind, index, copies, str(requests[index].bundle), pace, False)


def unmet(
    spec: ClusterSpec, demand: Demand, purchase: Purchase, obstacles: Obstacles
) -> Iterator[Unmet]:
    yield from unplaced(spec, DemandKind.REQUEST, purchase.demand, obstacles)
    yield from unplaced(spec, DemandKind.FLOOR, purchase.floor, obstacles)
    by_kind: dict[int, tuple[str, Obstacle]] = {}
    for index, number in purchase.demand.refused_gangs:
        if number not in by_kind:
            obstacle = obstacles.for_gang(demand.gangs[index])
            by_kind[number] = describe_gang(demand.gangs[index]), obstacle
        description, obstacle = by_kind[number]
        yield Unmet(DemandKind.GANG, index, 1, description, *obstacle)
    for index in purchase.homeless_gangs:
        gang = demand.gangs[index]
        yield Unmet(DemandKind.GANG, index, 1, describe_gang(gang), *obstacles.for_locality(gang))


def summary(
    launched: Sequence[Launch], removed: Sequence[Verdict], left: Sequence[Unmet], coming: int
) -> Reason:
    steps = []
    if launched:
        steps.append(f"launch {_some(hosts_launched(launched))}")
    if removed:
        steps.append(f"remove {_some(Counter(each.node_type for each in removed))}")
    if steps:
        return Reason(Code.SCALING, "; ".join(steps))
    if coming:
        return Reason(Code.WAITING_FOR_NODES, f"waiting for {counted(coming, 'node')} to join")
    if left:
        return Reason(Code.DEMAND_UNMET, f"some demand waits: {left[0].reason.message}")
    return Reason(Code.STEADY, "no demand needs a new node, and no node is due to leave")


def _carried(served: Allocation, offer: int, doubts: Avoided) -> tuple[str, bool]:
    """What the new hosts of one offer are to hold, and whether some of it is in doubt."""
    bundles: Counter[Bundle] = Counter()
    gangs: set[int] = set()
    for node in served.assigned:
        if served.origins[node.origin].offer == offer:
            gangs.update(gang for gang, _ in node.gang_bundles)
            for index, count in node.requests:
                bundles[served.workload.requests[index].bundle] += count * node.copies
    keys: list[DemandKey] = [*bundles, *(served.workload.gangs[n].id for n in gangs)]
    doubted = any(map(doubts.get, keys))
    parts = [_some(bundles)] if bundles else []
    if len(gangs) == 1:
        parts.append(describe_gang(served.workload.gangs[gangs.pop()]))
    elif gangs:
        parts.append(f"bundles of {len(gangs):,} placement groups")
    return " and ".join(parts), doubted


def _some(counts: Counter[Bundle] | Counter[str]) -> str:
    """For example `12 x {1 CPU}, 3 x {1 GPU} and 40 more`."""
    common = counts.most_common(MAX_NAMED)
    rest = counts.total() - sum(count for _, count in common)
    named = ", ".join(f"{count:,} x {thing}" for thing, count in common)
    return f"{named} and {rest:,} more" if rest else named
