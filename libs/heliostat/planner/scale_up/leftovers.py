"""What a purchase leaves: room on the members and on its new hosts, and demand."""

from collections import Counter
from collections.abc import Iterator

from heliostat.model.demand import Demand, Request
from heliostat.model.fleet import Instance, InstanceState
from heliostat.model.reason import Reason
from heliostat.model.resources import Resources, amount_of
from heliostat.model.spec import ClusterSpec, NodeType
from heliostat.planner.scale_up.assignment import Assigned
from heliostat.planner.scale_up.purchase import Allocation, Purchase
from heliostat.planner.supply.capacity import ClusterNode, hosts_of, labels_of, without_node

PLANNED = Reason("PLANNED", "this plan launches it")


def room_after(
    spec: ClusterSpec, members: list[ClusterNode], bought: Purchase, now_s: float
) -> list[ClusterNode]:
    """`members` less what they are to hold, and then a member for each host that is launched."""
    served = bought.demand
    loads = {node.member.id: _load(served, node) for node in served.assigned if node.member}
    after = [m._replace(free=_less(m.free, loads[m.id])) if m.id in loads else m for m in members]
    for offer, node_type in enumerate(spec.node_types.values()):
        for resources, free in _new_hosts(node_type, offer, bought):
            instance = Instance(
                f"planned-{len(after)}", node_type.name, InstanceState.QUEUED, PLANNED, now_s, now_s
            )
            member = without_node(instance, True, resources, labels_of(node_type))
            after.append(member._replace(free=free))
    return after


def demand_after(demand: Demand, bought: Purchase) -> Demand:
    """What the limits left out. The floor is on total capacity, so it stays whole."""
    left = bought.demand.unplaced
    gangs = sorted([index for index, _ in bought.demand.refused_gangs] + bought.homeless_gangs)
    return Demand(
        tuple(Request(demand.requests[index].bundle, copies) for index, copies in left.items()),
        tuple(demand.gangs[index] for index in gangs),
        demand.floor if bought.floor.unplaced else (),
    )


def _new_hosts(
    node_type: NodeType, offer: int, bought: Purchase
) -> Iterator[tuple[Resources, Resources]]:
    served = bought.demand
    new = [n for n in served.assigned if not n.member and served.origins[n.origin].offer == offer]
    for resources, per_replica in hosts_of(node_type):
        empty = int(bought.replicas[offer]) * per_replica
        for node in (each for each in new if served.origins[each.origin].resources == resources):
            empty -= node.copies
            yield from [(resources, _less(resources, _load(served, node)))] * node.copies
        yield from [(resources, resources)] * empty


def _load(served: Allocation, node: Assigned) -> Counter[str]:
    workload = served.workload
    bundles = [(workload.requests[index].bundle, count) for index, count in node.requests]
    bundles += [(workload.gangs[gang].bundles[index], 1) for gang, index in node.gang_bundles]
    load: Counter[str] = Counter()
    for bundle, count in bundles:
        for name, units in bundle.shape:
            load[name] += units * count
    return load


def _less(free: Resources, load: Counter[str]) -> Resources:
    return {**free, **{name: max(amount_of(free, name) - units, 0) for name, units in load.items()}}
