"""Runs the planner on values that a test lists in any order."""

from collections import Counter
from dataclasses import replace

from heliostat.model.cluster_view import ClusterView
from heliostat.model.fleet import Instance
from heliostat.model.snapshot import Node, NodeStatus
from heliostat.planner.memory import Memory
from heliostat.planner.plan import make_plan, plan_round
from tests.support.values import NOW, fleet_of, head, instance, snapshot_of


def world_of(*things, floor=(), backoffs=(), unmanaged=()):
    """Each node gets a matching instance unless one is given. A head is added."""
    given = [each for each in things if isinstance(each, Instance)]
    skipped = {each.id for each in given} | set(unmanaged)
    states = {NodeStatus.DRAINING: "DRAINING", NodeStatus.DEAD: "STOPPED"}
    implied = [
        instance(each.instance_id, each.node_type, states.get(each.status, "RUNNING"))
        for each in things
        if isinstance(each, Node) and each.instance_id not in skipped
    ]
    return fleet_of(*given, *implied, backoffs=backoffs), snapshot_of(head(), *things, floor=floor)


def plan_for(spec, *things, **options):
    return make_plan(spec, *world_of(*things, **options), NOW)


class Rounds:
    """One plan after another, on worlds that a test writes out."""

    def __init__(self, spec):
        self.spec, self.memory, self.now_s = spec, Memory(), NOW

    def plan(self, *things, after_s=0, age_s=0, **options):
        self.now_s += after_s
        fleet, snapshot = world_of(*things, **options)
        view = ClusterView(self.spec, fleet, replace(snapshot, time_s=self.now_s - age_s))
        plan, self.memory = plan_round(self.memory, view, self.now_s)
        return plan


def launched(plan):
    hosts = Counter()
    for launch in plan.launches:
        hosts[launch.node_type] += launch.hosts
    return hosts


def removed(plan):
    return {each.instance_id: each.reason.code for each in plan.removals}


def kept(plan):
    return {each.instance_id: each.reason.code for each in plan.kept if each.instance_id != "head"}


def unmet(plan):
    return [(each.copies, each.reason.code, each.infeasible) for each in plan.unmet]
