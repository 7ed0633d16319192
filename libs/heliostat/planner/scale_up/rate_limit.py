"""`upscaling_speed`: how many hosts of one type may be on their way at once.

As in Ray, a minimum, `request_resources` and placement groups are not held back by it.
"""

import math
from collections.abc import Container
from operator import itemgetter

from heliostat.model.spec import MAX_HOSTS_PER_PLAN, ClusterSpec
from heliostat.planner.scale_up.purchase import Load, NewReplica, Purchase
from heliostat.planner.supply.headcount import Headcount

ALWAYS_ALLOWED = 5


def replicas_at_once(spec: ClusterSpec, running_replicas: int) -> int:
    allowed = min(spec.upscaling_speed * max(running_replicas, 1), MAX_HOSTS_PER_PLAN)
    return max(math.ceil(allowed), ALWAYS_ALLOWED)


def hold_back(spec: ClusterSpec, count: Headcount, bought: Purchase) -> list[Load]:
    """Take the replicas that must wait out of `bought`, and return what they were to hold."""
    waiting = []
    for name in dict.fromkeys(each.node_type.name for each in bought.replicas):
        size = spec.hosts_per_replica(name)
        room = replicas_at_once(spec, count.running[name] // size) - math.ceil(
            count.coming[name] / size
        )
        waiting += keep_at_most(room * size, {name}, bought)
    return waiting


def keep_at_most(hosts: float, node_types: Container[str], bought: Purchase) -> list[Load]:
    """The same for a limit on the hosts of these types. Replicas with a group's bundle all stay."""
    limited = [each for each in bought.replicas if each.node_type.name in node_types]
    if sum(len(each.hosts) for each in limited) <= hosts:
        return []
    waiting: dict[int, NewReplica] = {}
    for has_no_gang, each in sorted(
        ((not any(load.gang_bundles for _, load in x.hosts), x) for x in limited), key=itemgetter(0)
    ):
        if has_no_gang and hosts <= 0:
            waiting[id(each)] = each
        hosts -= len(each.hosts)
    bought.replicas = [each for each in bought.replicas if id(each) not in waiting]
    return [load for each in waiting.values() for _, load in each.hosts]
