"""Puts a plan's launches and its summary into words."""

from collections import Counter
from collections.abc import Sequence

from heliostat.model.demand import Bundle, Demand, DemandKey, PlacementGroup
from heliostat.model.demand_words import GROUP_OF, demand_in_words, needs_in_words
from heliostat.model.plan import DemandKind, Launch, Removal, Resize, Unmet
from heliostat.model.prices import is_plain
from heliostat.model.reason import Code, Reason, counted, types_named
from heliostat.model.resources import Resources, describe, to_shape
from heliostat.planner.demand.items import Avoided
from heliostat.planner.scale_up.purchase import Load, NewReplicas
from heliostat.planner.supply.offers import PurchaseLimits

MAX_NAMED = 3

FOR_DEMAND = Reason(Code.DEMAND, "pending work is expected to run on the node")
KEPT_FOR = {
    DemandKind.REQUEST: FOR_DEMAND,
    DemandKind.FLOOR: Reason(
        Code.REQUESTED_RESOURCES, "request_resources asks for the node's capacity"
    ),
    DemandKind.SPARE: Reason(Code.SPARE, "the node provides the policy's spare capacity"),
    DemandKind.REPLACEMENT: Reason(
        Code.REPLACEMENT, "the node will take over from a draining node"
    ),
}


def describe_gang(gang: PlacementGroup) -> str:
    return f"{gang.strategy.name}{GROUP_OF}{_some(Counter(gang.bundles))}"


def hosts_launched(launched: Sequence[Launch]) -> Counter[str]:
    hosts: Counter[str] = Counter()
    for launch in launched:
        hosts[launch.node_type] += launch.hosts
    return hosts


def why_launched(
    terms: PurchaseLimits,
    kind: DemandKind,
    demand: Demand,
    replicas: list[NewReplicas],
    avoided: Avoided,
) -> Reason:
    """`replicas` are of one type."""
    name, loads = replicas[0].node_type.name, Counter[Load]()
    for each in replicas:
        for _, load in each.hosts:
            loads[load] += each.copies
    bundles, gangs = Counter[Bundle](), {gang for load in loads for gang, _ in load.gang_bundles}
    for load, hosts in loads.items():
        for index, count in load.requests:
            bundles[demand.requests[index].bundle] += count * hosts
    parts = [_work(kind, bundles)] if bundles else []
    if len(gangs) == 1:
        group = describe_gang(demand.gangs[min(gangs)])
        parts.append(demand_in_words(DemandKind.GANG, 1, group, "pending"))
    elif gangs:
        parts.append(f"bundles of {len(gangs):,} pending placement groups")
    price = f"{loads.total() * terms.prices.per_host[name]:,.2f} an hour"
    estimated = "an estimated " if name in terms.prices.estimated else ""
    message = f"for {' and '.join(parts)}, at {estimated}{price}"
    if passed_over := sorted(terms.backing_off.keys() - {name}):
        message += f", while {types_named(passed_over[:MAX_NAMED])} cannot be launched"
    if not (terms.spares_accelerators or is_plain(replicas[0].node_type)):
        message += "; the node types without accelerators have no room for this work"
    keys: list[DemandKey] = [*bundles, *(demand.gangs[each].id for each in gangs)]
    if any(map(avoided.get, keys)):
        message += "; Ray left this work pending although it seemed to fit on busy nodes"
    return Reason(KEPT_FOR[kind].code, message)


def why_grown(
    kind: DemandKind, demand: Demand, load: Load, size: Resources, price: float
) -> Reason:
    bundles = Counter[Bundle]()
    for bundle, count in load.bundles(demand):
        bundles[bundle] += count
    target = describe(to_shape({name: size.get(name, 0) for name in ("CPU", "memory")}))
    cost = f", at an estimated {price:,.2f} an hour more" if price else ""
    return Reason(KEPT_FOR[kind].code, f"to {target} for {_work(kind, bundles)}{cost}")


def summary(
    launched: Sequence[Launch],
    resized: Sequence[Resize],
    removed: Sequence[Removal],
    left: Sequence[Unmet],
    coming: int,
) -> Reason:
    steps = []
    if resized:
        steps.append(f"grow {_some(Counter(each.node_type for each in resized))} in place")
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


def _work(kind: DemandKind, bundles: Counter[Bundle]) -> str:
    """For example `12 pending tasks or actors (1 CPU each), 3 (1 GPU each) and 40 more`."""
    common = bundles.most_common(MAX_NAMED)
    rest = bundles.total() - sum(count for _, count in common)
    named = ", ".join(
        f"{count:,} {needs_in_words(count, str(bundle))}"
        if position
        else demand_in_words(kind, count, str(bundle), "pending")
        for position, (bundle, count) in enumerate(common)
    )
    return f"{named} and {rest:,} more" if rest else named


def _some(counts: Counter[Bundle] | Counter[str]) -> str:
    """For example `12 x {1 CPU}, 3 x {1 GPU} and 40 more`."""
    common = counts.most_common(MAX_NAMED)
    rest = counts.total() - sum(count for _, count in common)
    named = ", ".join(f"{count:,} x {thing}" for thing, count in common)
    return f"{named} and {rest:,} more" if rest else named
