"""Finds idle nodes that spare capacity or `request_resources` would otherwise keep for ever.

Those are nodes of a type that the config no longer has, and nodes that cost far more than the ones
that could be launched in their place.
"""

import math
from collections import Counter

from heliostat.model.cluster_view import ClusterNode
from heliostat.model.demand import Demand
from heliostat.model.prices import FAR_MORE
from heliostat.planner.disruption.budget import Candidate, Removals
from heliostat.planner.supply.node_fit import fit_on_node

# Work that comes back sooner than this would keep the node anyway, beside its replacement.
IDLE_FOR_S = 300.0


def too_expensive_for(demand: Demand, idle: list[Candidate], removals: Removals) -> list[Candidate]:
    """Those of `idle` that `demand` should do without, once other nodes have joined."""
    inputs, count = removals.inputs, removals.count
    types, prices = inputs.spec.node_types, inputs.view.prices
    # The replacements that earlier rounds launched must not count against themselves.
    unused = removals.unclaimed([*inputs.capacity.coming, *inputs.capacity.idle]) if idle else []
    reusable = Counter(host.node_type for hosts in unused for host in hosts)

    def replacement_price(node: ClusterNode) -> float:
        """What the cheapest nodes cost that hold as much of `demand` as this one can."""
        price = 0.0
        for bundle, copies in demand.requests:
            if held := min(fit_on_node(bundle, node.total, node.labels), copies):
                options = [math.inf]
                for name, fit in inputs.capacity.per_host(bundle).items():
                    size = types[name].hosts_per_replica
                    hosts = math.ceil(held / fit / size) * size
                    # A node gives up its own place only for a type that can be had.
                    slots = max(count.slots, 0) + (name not in inputs.failing)
                    room = min(types[name].max_workers - count.of(name), slots)
                    is_backed_off = (
                        name in inputs.stalls.backing_off or name in inputs.view.fleet.backoffs
                    )
                    if hosts <= room + reusable[name] and not is_backed_off:
                        options.append(hosts * prices.per_host[name])
                price += min(options)
        return price

    verdicts: dict[object, bool] = {}
    found = []
    for candidate in idle:
        node = candidate.hosts[0]
        key = inputs.view.steady.keys.get(node.id, node.id)
        if node.node_type in types and inputs.now_s < (
            due_s := (node.idle_since_s or 0) + IDLE_FOR_S
        ):
            removals.wake_at(due_s)
            continue
        if key not in verdicts:
            price = prices.of(node.node_type, node.total) * len(candidate.hosts)
            verdicts[key] = (
                node.node_type not in types or 0 < FAR_MORE * replacement_price(node) < price
            )
        if verdicts[key] and node.node is not None:
            found.append(candidate)
    return found
