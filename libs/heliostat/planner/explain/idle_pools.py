"""Finds the idle nodes that stay because the provider chooses which node a shrink removes."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from heliostat.model.plan import Kept, Plan
from heliostat.model.reason import Code
from heliostat.model.snapshot import NodeStatus, Snapshot
from heliostat.model.spec import ClusterSpec
from heliostat.planner.disruption.count_only_pools import HEADS_POOL


class IdlePool(NamedTuple):
    node_type: str
    workers: int
    idle: int
    removable: list[Kept]
    """Those that would be removed if Heliostat could name them."""
    is_in_use: bool


def find_idle_pools(spec: ClusterSpec, snapshot: Snapshot, plan: Plan) -> Iterator[IdlePool]:
    if not spec.traits.removes_by_count:
        return
    is_idle = {node.instance_id for node in snapshot.nodes if node.status is NodeStatus.IDLE}
    workers, idle = Counter[str](), Counter[str]()
    removable: defaultdict[str, list[Kept]] = defaultdict(list)
    for kept in plan.kept:
        instance_id, name, reason, _ = kept
        if reason.code != Code.HEAD:
            workers[name] += 1
            idle[name] += instance_id in is_idle
        if reason.code in (Code.SHRINK_NOT_ALLOWED, Code.REPLICA_IN_USE) or reason == HEADS_POOL:
            removable[name].append(kept)
    for name, nodes in sorted(removable.items()):
        waits = any(each.reason.code == Code.REPLICA_IN_USE for each in nodes)
        yield IdlePool(name, workers[name], idle[name], nodes, waits or idle[name] < workers[name])
