"""The true history of work and hosts, and whether some hosts would have been enough for it."""

import math
from collections import Counter, defaultdict
from typing import NamedTuple

from heliostat.model.provider import Phase, WaitReason
from heliostat.model.resources import UNIT
from tests.faults.clusters import HOSTS, RESOURCE, TIMERS, UNITS
from tests.faults.levers import SHORTAGE_DEADLINE_S


class Moment(NamedTuple):
    time_s: float
    waiting: list
    """The resource and units of each bundle that has no node, and of the spare capacity."""
    used: dict
    """Units by machine."""


class Shortage:
    def __init__(self, world):
        self._world = world
        self._moments = []
        self._fails_s = {}
        """By machine, or by type for hosts that are owed: from when it cannot be counted on."""
        self._failed_s = defaultdict(lambda: -math.inf)
        self._owed_since_s = {}
        self._resource = {}
        self._bought = set()
        world.on_change.append(self._sample)
        world.cloud.after_write.append(self._note_bought)

    def give_up(self, machine_id):
        """A plan has asked to remove it."""
        self._failed_s[machine_id] = math.inf

    def sound_hosts(self, since_s):
        """The machines that were sound throughout, and the types whose owed hosts were."""
        self._sample()
        machines = self._world.cloud.model.machines.values()

        def has_failed(machine):
            # No plan could know of one that the provider has made by itself since.
            is_doubtful = (
                machine.id not in self._bought or self._failed_s[machine.node_type] >= since_s
            )
            is_new = machine.create_s >= since_s
            return (is_new and is_doubtful) or self._failed_s[machine.id] >= since_s

        failed = {m.replica_id or m.id for m in machines if m.is_head or has_failed(m)}
        sound = [m for m in machines if (m.replica_id or m.id) not in failed]
        return sound, {name for name in HOSTS if self._failed_s[name] < since_s}

    def is_enough(self, resource, sizes, since_s, spare=lambda moment: 0):
        """Whether hosts with these units, by id, had room for all work at every moment since.

        `spare` says how many of them were to be empty besides.
        """
        for moment in reversed(self._moments):
            wanted = Counter(units for name, units in moment.waiting if name == resource)
            wanted[UNITS] += spare(moment)
            wanted.update(
                units
                for host, units in moment.used.items()
                if host not in sizes and self._resource[host] == resource
            )
            free = Counter(max(size - moment.used.get(host, 0), 0) for host, size in sizes.items())
            empty = free[UNITS] - wanted[UNITS]
            if empty < 0 or wanted[1] > free[1] + empty * UNITS:
                return False
            if moment.time_s <= since_s:
                break
        return True

    def _note_bought(self, write, before):
        self._bought |= self._world.cloud.model.machines.keys() - {m.id for m in before.instances}

    def _replaces_a_failure(self, machine):
        """The provider made it by itself, after one of its type ended that was not asked to."""
        world = self._world
        return machine.id not in self._bought and any(
            each.detail.startswith("exit") or (each.replica_id or each.id) in world.struck
            for each in world.cloud.model.history
            if each.node_type == machine.node_type
        )

    def _sample(self):
        world = self._world
        simulation, now_s = world.simulation, world.now_s
        waiting = [("CPU", UNITS)] * len(simulation.spec.policy.spare)
        used = Counter()
        for job in (*simulation.ray.jobs, *simulation.ray.successors()):
            for index, bundle in enumerate(job.work.bundles if job.end_s is None else ()):
                [(resource, units)] = bundle.shape
                if (host := job.instances.get(index)) is None:
                    waiting.append((resource, units // UNIT))
                else:
                    used[host] += units // UNIT
                    self._resource[host] = resource
        self._moments.append(Moment(now_s, waiting, used))
        earlier, self._fails_s = self._fails_s, self._prospects()
        for key, time_s in (*earlier.items(), *self._fails_s.items()):
            if time_s <= now_s:
                self._failed_s[key] = max(self._failed_s[key], now_s)

    def _prospects(self):
        world = self._world
        cloud, prospects, present = world.cloud, {}, Counter()
        for machine in cloud.model.machines.values():
            prospects[machine.id] = self._fails_at(machine)
            if machine.phase is not Phase.DELETING and machine.id not in cloud.doomed:
                present[machine.node_type] += 1
        for name in RESOURCE:
            if cloud.model.targets.get(name, 0) * HOSTS[name] <= present[name]:
                self._owed_since_s.pop(name, None)
                continue
            since_s = self._owed_since_s.setdefault(name, world.now_s)
            patience_s = 0 if name in cloud.over_quota else TIMERS["capacity_deadline_s"]
            prospects[name] = since_s + patience_s
        return prospects

    def _fails_at(self, machine):
        world = self._world
        is_going = machine.phase in (Phase.EXITED, Phase.DELETING) or machine.preempted
        is_configured = machine.node_type in world.simulation.spec.node_types
        if is_going or machine.id in world.cloud.doomed or not is_configured:
            return -math.inf
        if (node := world.simulation.ray.nodes.get(machine.id)) is not None:
            is_sound = node.takes_work and machine.hindrance is WaitReason.NONE
            return math.inf if is_sound else -math.inf
        if machine.hindrance is WaitReason.CRASH_LOOP or self._replaces_a_failure(machine):
            return -math.inf
        is_stated = world.simulation.spec.policy.capacity_deadline_s is not None
        if machine.hindrance is WaitReason.NO_CAPACITY and not is_stated:
            return machine.create_s + SHORTAGE_DEADLINE_S
        timer = "start_timeout_s" if machine.hindrance is WaitReason.NONE else "capacity_deadline_s"
        return machine.create_s + TIMERS[timer]
