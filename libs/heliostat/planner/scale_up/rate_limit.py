"""`upscaling_speed`: how many hosts of one type may be on their way at once.

As in Ray, a minimum, `request_resources` and placement groups are not held back by it.
"""

import math
from collections import Counter

import numpy as np

from heliostat.model.spec import MAX_HOSTS_PER_PLAN, ClusterSpec
from heliostat.planner.packing.bins import Floats
from heliostat.planner.scale_up.assignment import Assigned
from heliostat.planner.scale_up.matrices import Matrices
from heliostat.planner.supply.capacity import ClusterNode

ALWAYS_ALLOWED = 5


def replicas_at_once(spec: ClusterSpec, running_replicas: int) -> int:
    allowed = min(spec.upscaling_speed * max(running_replicas, 1), MAX_HOSTS_PER_PLAN)
    return max(math.ceil(allowed), ALWAYS_ALLOWED)


def hold_back(
    spec: ClusterSpec,
    members: list[ClusterNode],
    matrices: Matrices,
    assigned: list[Assigned],
    ordered: Floats,
    bought: Floats,
) -> Floats:
    """Take the replicas that must wait out of `assigned`, and return their number by offer."""
    running = Counter([m.node_type for m in members if m.is_worker and m.node is not None])
    coming = Counter([m.node_type for m in members if m.is_worker and m.on_the_way])
    held = np.zeros_like(bought)
    for offer, (name, node_type) in enumerate(spec.node_types.items()):
        size = node_type.hosts_per_replica
        room = replicas_at_once(spec, running[name] // size) - math.ceil(coming[name] / size)
        replicas = int(ordered[offer] + bought[offer])
        if not bought[offer] or replicas <= room:
            continue
        kinds = [
            (origin.per_replica, [node for node in assigned if node.origin == number])
            for number, origin in enumerate(matrices.origins)
            if origin.offer == offer
        ]
        for_gangs = max(
            math.ceil(sum(bool(node.gang_bundles) for node in nodes) / per_replica)
            for per_replica, nodes in kinds
        )
        launched = max(room, for_gangs, int(ordered[offer]))
        held[offer] = replicas - launched
        for per_replica, nodes in kinds:
            hosts = launched * per_replica
            for node in sorted(nodes, key=lambda each: not each.gang_bundles):
                node.copies = min(node.copies, hosts)
                hosts -= node.copies
    assigned[:] = [node for node in assigned if node.copies]
    return held
