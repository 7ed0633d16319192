"""Invariant: we remove no busy node, and never the head."""

import math
from collections import Counter

from heliostat.model.provider import Hindrance, Phase

NAME = "busy node"


class WorkSafety:
    def __init__(self, world):
        self._world = world
        self._trace = world.trace
        self._ray = world.simulation.ray
        self._machines = world.cloud.model.machines
        self._listed = {}
        self._deleted = set()
        self._planned_on_s = {}
        self._drained = {}
        self._evicted_s = {}
        self._was_surplus = set()
        self._was_unready = set()
        world.on_write_sent.append(self._sent)
        world.network.on_served.append(self._served)
        world.gcs.before_drain.append(self._draining)
        world.cloud.before_delete.append(self._deleting)
        world.on_change.append(self._note_excuses)
        self._kill, self._ray.kill = self._ray.kill, self._killing

    def _sent(self, write):
        told = self._world.knowledge.of[write.sender]
        self._listed[write] = told.live, frozenset(told.ever_live)
        if any("head" in group.remove for group in write.change.groups.values()):
            self._trace.violate(NAME, "the provider was asked to delete the head")

    def _served(self, call):
        if call.method == "ApplyPlan" and not call.response.repeated:
            for removal in call.request.removals:
                self._planned_on_s.setdefault(removal.instance_id, self._told_s(call.server))

    def _told_s(self, process):
        return self._world.knowledge.of[process].ray_s

    def _note_excuses(self):
        spec = self._world.simulation.spec
        workers = [m for m in self._machines.values() if not m.is_head and m.join_s is not None]
        self._was_unready.update(m.id for m in workers if m.hindrance is Hindrance.NOT_READY)
        if spec.policy.over_maximum_deadline_s is not None:
            counts = Counter(each.node_type for each in workers)
            for worker in workers:
                kind = spec.node_types.get(worker.node_type)
                is_over = kind is not None and counts[kind.name] > kind.max_workers
                if is_over or len(workers) > spec.max_workers:
                    self._was_surplus.add(worker.id)

    def _draining(self, node, may_refuse):
        machine = self._machines[node.instance_id]
        if machine.is_head:
            self._trace.violate(NAME, "the head was drained")
        elif may_refuse:
            if not node.is_busy and machine.replica_id:
                self._drained.setdefault(machine.replica_id, machine.id)
        elif machine.id in self._was_surplus:
            for host in self._world.cloud.hosts_with(machine.id):
                self._evicted_s.setdefault(host.id, self._world.now_s)
        elif machine.id not in self._was_unready:
            self._trace.violate(NAME, f"{machine.id} got a drain that it could not refuse")

    def _deleting(self, machine, write):
        self._deleted.add(machine.id)
        node = self._ray.nodes.get(machine.id)
        if node is None or not node.is_busy:
            return
        policy, (live, ever_live) = write.spec.policy, self._listed[write]
        shown = {each.id: each.phase for each in write.shown.instances}
        is_overdue = write.time_s > machine.create_s + policy.start_timeout_s
        if shown.get(machine.id) is Phase.PENDING and machine.id not in live:
            self._trace.note("allowed: it started while its cancellation was under way", machine.id)
        elif is_overdue and machine.id not in ever_live:
            self._trace.note("allowed: it joined unseen after the start timeout", machine.id)
        elif policy.over_maximum_deadline_s is not None and self._is_evicted(machine, write):
            self._trace.note("allowed: evicted at the operator's deadline", machine.id)
        else:
            self._trace.violate(NAME, f"{machine.id} was deleted while it held work")

    def _is_evicted(self, machine, write):
        due_s = self._evicted_s.get(machine.id, math.inf) + write.spec.policy.node_grace_s
        return write.time_s >= due_s - 1

    def _killing(self, machine_id, noticed_after_s=0.0):
        """An operator deletes a whole replica once one host has left, which may be our doing."""
        machine, node = self._machines[machine_id], self._ray.nodes.get(machine_id)
        drained = self._drained.get(machine.replica_id)
        is_taken_along = machine.phase is Phase.DELETING and machine_id not in self._deleted
        is_ours = drained and is_taken_along and machine.replica_id not in self._world.struck
        if is_ours and node is not None and node.is_busy and machine_id not in self._evicted_s:
            if node.turns_s[-1] >= self._planned_on_s.get(drained, math.inf):
                self._trace.note("allowed: work landed on a replica being drained", machine_id)
            else:
                self._trace.violate(NAME, f"draining {drained} took the busy {machine_id} along")
        self._kill(machine_id, noticed_after_s)
