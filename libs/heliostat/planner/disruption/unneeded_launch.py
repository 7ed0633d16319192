"""For how long launches have been unneeded.

It is counted by node type and not by instance, since a launch changes its id when it gets a
machine, and any host of a type can stand in for another.
"""

from collections.abc import Mapping

from heliostat.model.plan import Plan
from heliostat.model.reason import Code
from heliostat.model.spec import ClusterSpec

Deadlines = Mapping[str, tuple[float, ...]]
"""By node type: when the grace of each unneeded replica ends, earliest first."""


def overdue(deadlines: Deadlines, now_s: float) -> dict[str, int]:
    return {name: sum(each <= now_s for each in times) for name, times in deadlines.items()}


def after_plan(deadlines: Deadlines, spec: ClusterSpec, plan: Plan, now_s: float) -> Deadlines:
    updated = {}
    for name, replicas in plan.unneeded.items():
        hosts = sum(x.node_type == name and x.reason.code == Code.NOT_NEEDED for x in plan.removals)
        running = deadlines.get(name, ())[hosts // spec.hosts_per_replica(name) :][:replicas]
        fresh = (now_s + spec.policy.unneeded_launch_grace_s,) * (replicas - len(running))
        updated[name] = running + fresh
    return updated
