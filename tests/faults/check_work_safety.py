"""Invariant: we remove no busy node, and never the head."""

import math
from collections import Counter

from heliostat.model.provider import Phase, WaitReason
from heliostat.planner.demand.backlog import LONG_WAIT_S

NAME = "busy node"
# From the pass on which a drain is decided until it is sent.
SLACK_S = 1.0
EVICTED = "allowed: evicted at the deadline that Ray was given"
CLOSED = "a busy node is closed"
LATE_JOIN = "allowed: an overdue node joined while its deletion was on its way"


class WorkSafety:
    def __init__(self, world):
        self._world = world
        self._trace = world.trace
        self._ray = world.simulation.ray
        self._machines = world.cloud.model.machines
        self._reads_s = {}
        self._deleted = set()
        self._joined_s = {}
        self._drained = {}
        self._deadlines_s = {}
        self._sent_s = {}
        self._surplus_until_s = {}
        self._unready_until_s = {}
        self._known_s = {}
        """By node: how old the facts were of the process that last sent it a drain."""
        world.on_write_sent.append(self._sent)
        world.network.on_sent.append(self._called)
        world.gcs.before_drain.append(self._draining)
        world.cloud.before_delete.append(self._deleting)
        world.on_change.append(self._note_causes)
        self._kill, self._ray.kill = self._ray.kill, self._killing
        self._join, self._ray.join = self._ray.join, self._joining

    def _sent(self, write):
        told = self._world.knowledge.of[write.sender]
        self._reads_s[write] = told.provider_s, told.ray_s
        if any("head" in group.remove for group in write.change.groups.values()):
            self._trace.violate(NAME, "the provider was asked to delete the head")

    def _called(self, call):
        """Behind a pre-emption notice, nobody can tell whether an eviction has reached its node."""
        told = self._world.knowledge.of[call.caller]
        if call.method == "DrainNode" and told.machines_s > -math.inf:
            self._known_s[call.request.node_id.hex()] = told.machines_s - SLACK_S
        if call.method == "DrainNode" and call.request.deadline_timestamp_ms:
            self._sent_s[call.request.node_id.hex()] = call.request.deadline_timestamp_ms / 1000

    def _note_causes(self):
        """Until when each machine has had a cause for a drain that it cannot refuse."""
        spec, now_s = self._world.simulation.spec, self._world.now_s
        workers = [m for m in self._machines.values() if not m.is_head and m.join_s is not None]
        counts = Counter(each.node_type for each in workers)

        def is_surplus(worker):
            kind = spec.node_types.get(worker.node_type)
            is_over = kind is not None and counts[kind.name] > kind.max_workers
            has_deadline = spec.policy.over_maximum_deadline_s is not None
            return has_deadline and (is_over or len(workers) > spec.max_workers)

        for until_s, holds in (
            (self._surplus_until_s, is_surplus),
            (self._unready_until_s, lambda worker: worker.hindrance is WaitReason.NOT_READY),
        ):
            until_s |= {name: min(time_s, now_s) for name, time_s in until_s.items()}
            until_s |= {each.id: math.inf for each in workers if holds(each)}

    def _had(self, until_s, node):
        """The cause still held when the drain's sender last read the cluster."""
        return until_s.get(node.instance_id, -math.inf) >= self._known_s[node.id]

    def _draining(self, node, may_refuse, deadline_s):
        machine, consolidations = self._machines[node.instance_id], self._world.consolidations
        if machine.is_head:
            self._trace.violate(NAME, "the head was drained")
        elif may_refuse:
            if not node.is_busy and machine.replica_id:
                self._drained.setdefault(machine.replica_id, machine.id)
        elif deadline_s and self._had(self._surplus_until_s, node):
            # A node keeps the first deadline that it is given.
            self._deadlines_s.setdefault(node.id, deadline_s)
        elif not deadline_s and (self._may_be_closed(node) or consolidations.allows(machine.id)):
            self._trace.note(CLOSED, machine.id)
        elif deadline_s or not self._had(self._unready_until_s, node):
            message = (
                f"{machine.id} got a drain that it could not refuse, with deadline {deadline_s}"
            )
            self._trace.violate(NAME, message)

    def _may_be_closed(self, node):
        """It runs only tasks, and work that it cannot run has waited long."""
        since_s = self._world.now_s - LONG_WAIT_S
        waiting = (j for j in self._ray.jobs if j.start_s is None and j.submit_s < since_s)
        is_starved = any(job.work.bundles[0].shape[0][0] not in node.total for job in waiting)
        return is_starved and node.id not in self._ray.nodes_with_actors()

    def _deleting(self, machine, write):
        self._deleted.add(machine.id)
        node = self._ray.nodes.get(machine.id)
        if node is None or not node.is_busy:
            return
        deadlines_s = self._sent_s if machine.preempted else self._deadlines_s
        may_evict = write.spec.policy.over_maximum_deadline_s is not None
        if may_evict and write.time_s >= deadlines_s.get(node.id, math.inf):
            self._trace.note(EVICTED, machine.id)
        elif self._joined_too_late_to_be_seen(machine, node, write):
            self._trace.note(LATE_JOIN, machine.id)
        else:
            self._trace.violate(NAME, f"{machine.id} was deleted while it held work")

    def _joined_too_late_to_be_seen(self, machine, node, write):
        """Ray cannot be told to turn a node away, so one can join while the write is on its way.

        That is the whole window. Ray was starting there and was overdue, the last thing that the
        sender did was to read the GCS, and the machine ends with the write and not some time later.
        """
        provider_s, ray_s = self._reads_s[write]
        shown = {each.id: each.phase for each in write.shown.instances}
        is_overdue = write.time_s > machine.create_s + write.spec.policy.start_timeout_s
        return (
            is_overdue
            and shown.get(machine.id) is not Phase.PENDING
            and provider_s <= ray_s <= self._joined_s[node.id]
            and machine.id not in self._world.cloud.doomed
        )

    def _joining(self, *arguments):
        node = self._join(*arguments)
        self._joined_s[node.id] = self._world.now_s
        return node

    def _killing(self, machine_id, noticed_after_s=0.0):
        """An operator deletes a whole replica once one host has ended, which may be our doing."""
        machine, node = self._machines[machine_id], self._ray.nodes.get(machine_id)
        drained = self._drained.get(machine.replica_id)
        is_taken_along = machine.phase is Phase.DELETING and machine_id not in self._deleted
        is_ours = drained and is_taken_along and machine.replica_id not in self._world.struck
        if is_ours and node is not None and node.is_busy:
            self._trace.violate(NAME, f"draining {drained} took the busy {machine_id} along")
        self._kill(machine_id, noticed_after_s)
