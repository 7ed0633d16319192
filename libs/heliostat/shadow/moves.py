"""The hosts that Ray added between two rounds, and those that we would have added instead.

Ours are what a plan needs without Ray's new hosts, less what it still needs with them. That is for
the very same demand, and adds up to one plan if Ray buys in several waves.

On KubeRay, Ray's launches show in the RayCluster and its pods. Elsewhere they come from the reports
of Ray's autoscaler, which do not say why a launch waits. So there the comparison never shows a
fall-back to another node type for lack of capacity.
"""

from collections import Counter
from dataclasses import replace
from typing import NamedTuple

from heliostat.model.plan import Plan
from heliostat.model.spec import MAX_HOSTS_PER_PLAN
from heliostat.planner.explain.sentences import MAX_NAMED, hosts_launched
from heliostat.planner.plan import make_plan
from heliostat.shadow.values import Round


class HostChange(NamedTuple):
    theirs: Counter[str]
    """Negative for launches that failed or were cancelled."""
    ours: Counter[str]
    """Negative for hosts that are needed only because of Ray's choice."""
    why: str


def move_between(before: Round, now: Round) -> HostChange | None:
    theirs = Counter(each.node_type for each in now.workers.values())
    # A node that has left was removed, which is not the taking back of a launch.
    theirs.subtract(
        each.node_type
        for each in before.workers.values()
        if each.id in now.workers or each.join_time_s is None
    )
    if not any(theirs.values()):
        return None
    without, with_them = _unpaced(_undone(before, now, theirs)), _unpaced(now)
    ours = hosts_launched(without.launches)
    ours.subtract(hosts_launched(with_them.launches))
    return HostChange(theirs, ours, _why(without, with_them, ours))


def _undone(before: Round, now: Round, theirs: Counter[str]) -> Round:
    """The present, had Ray not moved. A launch changes its id when it gets a machine."""
    instances = now.fleet.instances.copy()
    for name, count in theirs.items():
        source, other = (now, before) if count > 0 else (before, now)
        changed = [x for x in source.workers.values() if x.node_type == name]
        changed = [each for each in changed if each.id not in other.workers]
        changed.sort(key=lambda each: (each.id in source.nodes, -each.create_time_s))
        for each in changed[: abs(count)]:
            if count < 0:
                instances.put(each.id, each)
            elif each.id in now.nodes:
                # It may already have taken the work that it was bought for.
                return before
            else:
                instances.put(each.id, None)
    return replace(now, fleet=replace(now.fleet, instances=instances))


def _unpaced(state: Round) -> Plan:
    """With `upscaling_speed`, five small hosts would seem to do the work of five large ones."""
    spec = replace(state.spec, upscaling_speed=MAX_HOSTS_PER_PLAN)
    return make_plan(spec, state.fleet, state.snapshot, state.time_s)


def _why(without: Plan, with_them: Plan, ours: Counter[str]) -> str:
    causes = [
        f"{x.node_type}: {x.reason.message}" for x in without.launches if ours[x.node_type] > 0
    ]
    del causes[MAX_NAMED:]
    left = sum(x.copies for x in without.unmet) - sum(x.copies for x in with_them.unmet)
    if left > 0:
        causes.append(f"{left:,} more would wait, since {without.unmet[0].reason.message}")
    if causes:
        return "; ".join(causes)
    if without.launches:
        return "no pending work needs these nodes"
    if without.placements:
        return "the pending work fits on nodes that are running or on their way"
    return "no demand needs a new node"
