"""A provider in memory. Like Kubernetes, it holds a target and makes machines for it later."""

import itertools
import time
from collections import Counter
from dataclasses import replace

from heliostat.errors import StaleError, UnavailableError
from heliostat.model.provider import Capabilities, Observation, ObservedInstance, Phase, WaitReason
from heliostat.notify import Version


class FakeCloud:
    """What outlives a provider object. Tests set its faults and move its machines."""

    def __init__(self):
        self.machines = {}
        self.targets = Counter()
        self.version = Version()
        self.changes = []
        self.makes_machines = True
        self.quotas = {}
        self.listing_fails = False
        self.lose_replies = 0
        self._serials = itertools.count(1)

    def of_type(self, node_type):
        return sorted(each.id for each in self.machines.values() if each.node_type == node_type)

    def set_phase(self, instance_id, phase, detail="", hindrance=WaitReason.NONE):
        changes = {"phase": phase, "detail": detail, "hindrance": hindrance}
        self.machines[instance_id] = replace(self.machines[instance_id], **changes)
        self.version.advance()

    def fill(self, spec):
        for name, target in self.targets.items():
            size = spec.hosts_per_replica(name)
            for _ in range(target - -(-len(self.of_type(name)) // size)):
                replica_id = f"replica-{next(self._serials)}" if size > 1 else ""
                for _ in range(size):
                    new_id = f"{name}-{next(self._serials)}"
                    machine = ObservedInstance(new_id, name, Phase.UP, time.time(), replica_id)
                    self.machines[new_id] = machine
        self.version.advance()


class FakeProvider:
    capabilities = Capabilities(multi_host=True)

    def __init__(self, cloud):
        self._cloud = cloud
        self._seen = None

    async def observe(self):
        cloud = self._cloud
        if cloud.listing_fails:
            raise UnavailableError("the fake cloud is down")
        self._seen = str(cloud.version)
        return Observation(self._seen, tuple(cloud.machines.values()), dict(cloud.targets))

    async def apply(self, change, spec):
        cloud = self._cloud
        if change.revision != str(cloud.version):
            raise StaleError("the fake cloud has changed")
        cloud.changes.append(change.groups)
        refusals = {}
        for name, group in change.groups.items():
            for instance_id in group.remove:
                cloud.machines.pop(instance_id, None)
            size = spec.hosts_per_replica(name)
            existing = -(-len(cloud.of_type(name)) // size)
            most = cloud.quotas.get(name, group.target) if name in spec.node_types else 0
            cloud.targets[name] = max(min(group.target, most), existing)
            if cloud.targets[name] < group.target:
                refusals[name] = f"the quota for {name} is {most}"
        cloud.version.advance()
        if cloud.makes_machines:
            cloud.fill(spec)
        if cloud.lose_replies:
            cloud.lose_replies -= 1
            raise UnavailableError("the reply was lost")
        return refusals

    async def wait_for_change(self):
        async for _ in self._cloud.version.follow():
            if str(self._cloud.version) != self._seen:
                return

    async def close(self):
        self._seen = None
