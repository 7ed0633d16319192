"""`upscaling_speed`: how many hosts of one type may be on their way at once.

As in Ray, a minimum, `request_resources` and placement groups are not held back by it.
"""

import math
from collections.abc import Container

from heliostat.model.spec import MAX_HOSTS_PER_PLAN, ClusterSpec
from heliostat.planner.scale_up.purchase import NewReplicas, Purchase
from heliostat.planner.supply.headcount import Headcount

ALWAYS_ALLOWED = 5


def replicas_at_once(spec: ClusterSpec, running_replicas: int) -> int:
    allowed = min(spec.upscaling_speed * max(running_replicas, 1), MAX_HOSTS_PER_PLAN)
    return max(math.ceil(allowed), ALWAYS_ALLOWED)


def hold_back(spec: ClusterSpec, count: Headcount, bought: Purchase) -> list[NewReplicas]:
    """Take the replicas that must wait out of `bought`, and return them."""
    waiting = []
    for name in dict.fromkeys(each.node_type.name for each in bought.replicas):
        size = spec.hosts_per_replica(name)
        room = replicas_at_once(spec, count.running[name] // size) - math.ceil(
            count.coming[name] / size
        )
        waiting += keep_at_most(room * size, {name}, bought)
    return waiting


def keep_at_most(hosts: float, node_types: Container[str], bought: Purchase) -> list[NewReplicas]:
    """The same for a limit on the hosts of these types. Replicas with a group's bundle all stay."""

    def has_gang(replicas: NewReplicas) -> bool:
        return any(load.gang_bundles for _, load in replicas.hosts)

    hosts -= sum(
        x.host_count for x in bought.replicas if x.node_type.name in node_types and has_gang(x)
    )
    staying, waiting = [], []
    for each in bought.replicas:
        copies = each.copies
        if each.node_type.name in node_types and not has_gang(each):
            copies = min(copies, max(math.ceil(hosts / len(each.hosts)), 0))
            hosts -= copies * len(each.hosts)
        staying.append(each._replace(copies=copies))
        waiting.append(each._replace(copies=each.copies - copies))
    bought.replicas = [each for each in staying if each.copies]
    return [each for each in waiting if each.copies]
