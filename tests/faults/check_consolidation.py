"""Invariant: a node is closed to save money only if its work can do without it.

1. It runs only Serve replicas, or it runs only plain tasks and an empty cheaper node has joined.
2. The plan keeps to the removal budget.
3. It still runs only one of those kinds of work when the drain is sent.

Each need only have held at some moment since the facts were read on which its sender acted.
"""

import math
from collections import defaultdict

from heliostat.model.fleet import REMOVAL_WINDOW_S
from heliostat.model.reason import Code
from heliostat_sim.ray.jobs import JobKind
from tests.faults.clusters import RESOURCE

NAME = "consolidation"
OF_TASKS = "a node of tasks is consolidated"
OF_REPLICAS = "a node of Serve replicas is consolidated"
# From the reading of the GCS with which a plan is admitted until its drain is sent.
SENT_WITHIN_S = 6.0


class Consolidations:
    def __init__(self, world):
        self._world = world
        self._ray = world.simulation.ray
        self._plans = {}
        self._admitted = set()
        self._messages = set()
        """Of consolidations. A drain carries the message of its reason, and not the code."""
        self._closing = set()
        self._drains = defaultdict(list)
        """By journal: the time, the replica and the node of each drain that it has admitted."""
        self._until_s = {}
        """By machine and kind of work: until when it had no other. With None, it was empty."""
        world.on_change.append(self._sample)
        world.network.on_sent.append(self._sent)
        world.network.on_served.append(self._served)

    def allows(self, machine_id):
        """Whether a plan has asked to close it, which is then for this invariant to judge."""
        return machine_id in self._closing

    def _sample(self):
        now_s = self._world.now_s
        self._until_s = {key: min(time_s, now_s) for key, time_s in self._until_s.items()}
        for name, node in self._ray.nodes.items():
            kinds = {job.work.kind for job, _ in node.grants}
            for kind in (JobKind.TASK, JobKind.REPLICA):
                if kinds <= {kind}:
                    self._until_s[name, kind] = math.inf
            # One that has stopped without a word looks the same until Ray notices.
            looks_empty = node.stopped and self._until_s.get((name, None)) == now_s
            if looks_empty or (node.takes_work and not kinds):
                self._until_s[name, None] = math.inf

    def _had_only(self, machine_id, kind, since_s):
        return self._until_s.get((machine_id, kind), -math.inf) >= since_s

    def _sent(self, call):
        world = self._world
        if call.method == "ApplyPlan":
            told = world.knowledge.of[call.caller]
            self._plans.setdefault(call.request.request_id, (told.ray_s, world.simulation.spec))
            reasons = (each.reason for each in call.request.removals)
            self._messages |= {x.message for x in reasons if x.code == Code.CONSOLIDATED}
        elif call.method == "DrainNode" and call.caller.journal is not None:
            if not call.request.reason_message.endswith(tuple(self._messages)):
                return
            since_s, node_id = world.now_s - SENT_WITHIN_S, call.request.node_id.hex()
            for name in (name for name, node in self._ray.nodes.items() if node.id == node_id):
                self._closing.add(name)
                if not any(self._had_only(name, x, since_s) for x in JobKind):
                    world.trace.violate(NAME, f"{name} was closed long after it got other work")

    def _served(self, call):
        if call.method != "ApplyPlan" or call.request.request_id in self._admitted:
            return
        self._admitted.add(call.request.request_id)
        world, skipped = self._world, call.response.skipped_instance_ids
        removals = [x for x in call.request.removals if x.instance_id not in skipped]
        drains = self._drains[call.server.journal]
        for each in removals:
            if node := self._ray.nodes.get(each.instance_id):
                replica = world.cloud.model.machines[each.instance_id].replica_id
                drains.append((world.now_s, replica or each.instance_id, node))
        if closed := [x.instance_id for x in removals if x.reason.code == Code.CONSOLIDATED]:
            since_s, spec = self._plans[call.request.request_id]
            self._check_work(closed, since_s, spec)
            self._check_budget(drains, spec.policy)

    def _check_work(self, closed, since_s, spec):
        trace = self._world.trace
        types = {each.id: each.node_type for each in self._world.cloud.model.history}
        prices = {name: each.price_per_hour for name, each in spec.node_types.items()}
        empty = [name for name in types if self._had_only(name, None, since_s)]
        for name in closed:
            cheaper = (
                each
                for each in empty
                if RESOURCE.get(types[each]) == RESOURCE[types[name]]
                if prices.get(types[each], math.inf) < prices[types[name]]
            )
            if self._had_only(name, JobKind.REPLICA, since_s):
                trace.note(OF_REPLICAS, name)
            elif not self._had_only(name, JobKind.TASK, since_s):
                trace.violate(NAME, f"{name} ran more than only tasks or only Serve replicas")
            elif successor := next(cheaper, None):
                empty.remove(successor)
                trace.note(OF_TASKS, name)
            else:
                trace.violate(NAME, f"{name} ran tasks, and no cheaper node had joined for them")

    def _check_budget(self, drains, policy):
        now_s = self._world.now_s
        recent = {(time_s, x) for time_s, x, _ in drains if time_s > now_s - REMOVAL_WINDOW_S + 1}
        draining = {
            replica
            for time_s, replica, node in drains
            if time_s == now_s or (node.draining and not node.stopped)
        }
        for count, most in (
            (len(draining), policy.max_concurrent_drains),
            (len(recent), policy.max_removals_per_minute),
        ):
            if most is not None and count > most:
                self._world.trace.violate(NAME, f"{count} drains, against a budget of {most}")
