"""Keeps a plan from buying again what an earlier plan bought.

A tight packing is hard to find a second time on the very nodes that were bought for it. So the
planner can start from the loads that the last plan gave to nodes that are still empty.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from itertools import takewhile

from heliostat.model.cluster_view import ClusterNode
from heliostat.model.demand import Bundle, Demand, matches
from heliostat.model.plan import Placement
from heliostat.model.resources import Resources, amount_of, size_of
from heliostat.model.spec import ClusterSpec
from heliostat.planner.scale_up.purchase import Load, NewReplicas, Purchase
from heliostat.planner.supply.capacity import Replica
from heliostat.planner.supply.headcount import Headcount
from heliostat.planner.supply.node_types import labels_of

# Nodes that fell idle this close together are taken to have joined together.
_TOGETHER_S = 1.0


def last_loads(
    earlier: Demand, placements: Sequence[Placement], demand: Demand, empty: list[ClusterNode]
) -> dict[str, Load]:
    """By id of a node among `empty`: as much of an earlier load as `demand` still has."""
    index_of = {each.bundle: n for n, each in enumerate(demand.requests) if each.copies}
    left = {bundle: demand.requests[n].copies for bundle, n in index_of.items()}
    # A group's locality may not hold on other nodes than the very ones that were chosen.
    same = {g: n for n, g in enumerate(demand.gangs) if g.bundles and g.locality is None}
    gang_index = {old: same[g] for old, g in enumerate(earlier.gangs) if g in same}
    unused = {node.id: node for node in empty}
    # A launch changes its id when it gets a machine, so any empty node of its type will do.
    alike: defaultdict[str, dict[object, list[ClusterNode]]] = defaultdict(dict)
    named = {each.instance_id for each in placements}
    for node in reversed([each for each in empty if each.id not in named]):
        alike[node.node_type].setdefault(size_of(node.free), []).append(node)
    loads: dict[str, Load] = {}
    for each in placements:
        gangs = tuple((gang_index[g], b) for g, b in each.gang_bundles if g in gang_index)
        asked = [(earlier.requests[index].bundle, count) for index, count in each.requests]
        own = unused.get(each.instance_id or "")
        for _ in range(each.copies):
            counts = Counter[Bundle]()
            for bundle, count in asked:
                counts[bundle] = min(counts[bundle] + count, left.get(bundle, 0))
            load = Load(tuple((index_of[b], count) for b, count in counts.items() if count), gangs)
            choices = [[own]] if own else alike[each.node_type].values()
            nodes = next((x for x in choices if x and _holds(x[-1], load, demand)), None)
            if nodes is None or not (load.requests or gangs):
                break
            loads[nodes.pop().id] = load
            left |= {bundle: left[bundle] - count for bundle, count in counts.items() if count}
    placed = Counter(gang for load in loads.values() for gang, _ in load.gang_bundles)
    whole = {gang for gang, count in placed.items() if count == len(demand.gangs[gang].bundles)}
    for node_id, load in loads.items():
        loads[node_id] = Load(load.requests, tuple(x for x in load.gang_bundles if x[0] in whole))
    return {node_id: load for node_id, load in loads.items() if any(load)}


def latest_launches(
    empty: list[Replica], spec: ClusterSpec, count: Headcount
) -> Iterator[list[Replica]]:
    """Guesses at which of `empty` the last plan bought for work, when that plan is not known."""
    above = count.serving.copy()
    above.subtract({name: each.min_workers for name, each in spec.node_types.items()})
    optional = []
    for hosts in sorted(empty, key=lambda hosts: -(hosts[0].idle_since_s or math.inf)):
        above[hosts[0].node_type] -= len(hosts)
        optional += [hosts] * (above[hosts[0].node_type] >= 0)
    latest_s = max((hosts[0].idle_since_s or 0.0 for hosts in optional), default=0.0)
    newest = [x for x in optional if (x[0].idle_since_s or math.inf) >= latest_s - _TOGETHER_S]
    if 0 < len(newest) < len(optional):
        yield newest
    if optional:
        yield optional


def reuse(bought: Purchase, replicas: Iterable[Replica], demand: Demand) -> None:
    """Put replicas that the purchase was made without in the place of launches that they equal."""
    keys = {rule.key for b in demand.bundles() for rules in b.selectors for rule in rules}
    for locality in (gang.locality for gang in demand.gangs if gang.locality):
        keys |= {locality.label, *(rule.key for rule in locality.selector)}
    by_type: defaultdict[str, list[Replica]] = defaultdict(list)
    for hosts in reversed(list(replicas)) if bought.replicas else ():
        by_type[hosts[0].node_type].append(hosts)

    def is_replaced(new: NewReplicas) -> bool:
        pool, labels = by_type[new.node_type.name], labels_of(new.node_type)
        while pool:
            # In this order a replica's first host, which has the most, comes first.
            hosts = sorted(pool.pop(), key=lambda host: not _covers(host.free, new.hosts[0][0]))
            if len(hosts) == len(new.hosts) and all(
                _covers(host.free, size) and all(host.labels.get(k) == labels.get(k) for k in keys)
                for host, (size, _) in zip(hosts, new.hosts, strict=True)
            ):
                pairs = zip(hosts, new.hosts, strict=True)
                bought.loads |= {host.id: load for host, (_, load) in pairs if any(load)}
                return True
        return False

    if by_type:
        found = [sum(1 for _ in takewhile(is_replaced, [x] * x.copies)) for x in bought.replicas]
        pairs = zip(bought.replicas, found, strict=True)
        bought.replicas = [x._replace(copies=x.copies - n) for x, n in pairs if n < x.copies]


def _holds(node: ClusterNode, load: Load, demand: Demand) -> bool:
    needs: Counter[str] = Counter()
    for bundle, count in load.bundles(demand):
        if not any(matches(each, node.labels) for each in bundle.selectors):
            return False
        needs.update({name: units * count for name, units in bundle.shape})
    return _covers(node.free, needs)


def _covers(room: Resources, needs: Resources) -> bool:
    return all(amount_of(room, name) >= units for name, units in needs.items())
