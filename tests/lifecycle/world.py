"""Drives the pure lifecycle as the instances service does, with a clock that tests move."""

from collections import Counter

from heliostat.lifecycle.admit import Order, admit
from heliostat.lifecycle.reconcile import PassMemory, reconcile
from heliostat.lifecycle.work_queue import WorkQueue
from heliostat.model.actor_list import ActorList
from heliostat.model.fleet import Drain
from heliostat.model.plan import Launch, Removal
from heliostat.model.provider import Capabilities, Observation, ObservedInstance, Phase
from heliostat.model.reason import Reason
from tests.support.values import NOW, fleet_of, node_type, snapshot_of, spec_of

GPU = node_type("gpu", {"CPU": 8, "GPU": 1}, max_workers=4)
SLICE = node_type("slice", {"TPU": 4}, max_workers=6, hosts_per_replica=2)
WHY = Reason("TEST", "the test asked")


class World:
    def __init__(self, *instances, spec=None):
        self.spec = spec or spec_of(GPU, SLICE)
        self.fleet = fleet_of(*instances)
        self.now_s = NOW
        self.capabilities = Capabilities(multi_host=True)
        self.machines = {}
        self.owed = Counter()
        """Replicas in the provider's targets beyond those that have machines."""
        self.nodes = []
        self.stale = False
        self.actors = ActorList()
        self.plans = 0
        for each in instances:
            if each.has_machine:
                self.machine(each.id, each.node_type, replica_id=each.replica_id)

    def machine(self, name, kind, phase=Phase.UP, **fields):
        self.machines[name] = ObservedInstance(name, kind, phase, self.now_s, **fields)

    def snapshot(self):
        return self.actors.added_to(snapshot_of(*self.nodes, stale=self.stale, time_s=self.now_s))

    def admit(self, launch=None, remove=(), cluster_id="cluster", drain=Drain.IDLE):
        self.plans += 1
        order = Order(
            f"plan-{self.plans}",
            cluster_id,
            tuple(Launch(name, hosts, WHY) for name, hosts in (launch or {}).items()),
            tuple(Removal(name, "", WHY, drain) for name in remove),
        )
        step = admit(self.fleet, self.spec, self.capabilities, self.snapshot(), order, self.now_s)
        self.fleet = step.fleet

    def reconcile(self, after_s=0, refusals=None, **observed):
        """Observe, and return the change that is needed as {type: (target, ids to remove)}."""
        self.now_s += after_s
        present = [each for each in self.machines.values() if each.phase is not Phase.DELETING]
        replicas = {(m.node_type, m.replica_id or m.id) for m in present if not m.is_head}
        targets = Counter(name for name, _ in replicas)
        targets.update(self.owed)
        seen = Observation("revision", tuple(self.machines.values()), targets, **observed)
        snapshot = self.snapshot()
        # Tests replace the fleet as they please, so every instance is watched.
        watched = WorkQueue(ids=tuple(self.fleet.instances))
        memory = PassMemory(watched, refusals or {})
        facts = self.spec, self.capabilities, seen, snapshot, self.now_s
        self.step, _, self.change, _ = reconcile(memory, self.fleet, *facts)
        self.fleet = self.step.fleet
        groups = self.change.groups.items() if self.change else ()
        return {name: (group.target, list(group.remove)) for name, group in groups}

    def state(self, name):
        return self.fleet.instances[name].state.name

    def states(self):
        return Counter(each.state.name for each in self.fleet.instances.values())
