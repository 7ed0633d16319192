"""`upscaling_speed`: how many hosts of one type may be on their way at once.

As in Ray, a minimum, `request_resources` and placement groups are not held back by it.
"""

import math
from collections import Counter

from heliostat.model.spec import MAX_HOSTS_PER_PLAN, ClusterSpec
from heliostat.planner.scale_up.purchase import Load, Purchase
from heliostat.planner.supply.headcount import Headcount

ALWAYS_ALLOWED = 5


def replicas_at_once(spec: ClusterSpec, running_replicas: int) -> int:
    allowed = min(spec.upscaling_speed * max(running_replicas, 1), MAX_HOSTS_PER_PLAN)
    return max(math.ceil(allowed), ALWAYS_ALLOWED)


def hold_back(spec: ClusterSpec, count: Headcount, bought: Purchase) -> list[Load]:
    """Take the replicas that must wait out of `bought`, and return what they were to hold."""
    room: Counter[str] = Counter()
    for name in {each.node_type.name for each in bought.replicas}:
        size = spec.hosts_per_replica(name)
        room[name] = replicas_at_once(spec, count.running[name] // size)
        room[name] -= math.ceil(count.coming[name] / size)
    replicas = [(any(load.gang_bundles for _, load in x.hosts), x) for x in bought.replicas]
    room.subtract(each.node_type.name for has_gang, each in replicas if has_gang)
    bought.replicas, waiting = [], []
    for has_gang, each in replicas:
        if has_gang or room[each.node_type.name] > 0:
            room[each.node_type.name] -= not has_gang
            bought.replicas.append(each)
        else:
            waiting += [load for _, load in each.hosts]
    return waiting
