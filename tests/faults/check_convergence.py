"""Invariants for the end, once faults have stopped: all is done, nothing is left, nothing stirs."""

import asyncio
from collections import Counter

from heliostat.errors import HeliostatError
from heliostat.feeds.fleet import FleetFeed
from heliostat.model.fleet import InstanceState
from heliostat.model.provider import Phase
from heliostat.model.resources import UNIT
from tests.faults.clusters import HOSTS, POOLS, RESOURCE, UNITS, worker_types

# Twice the longest back-off.
SETTLES_WITHIN_S = 600
# Longer than any of the services' intervals, and than the idle timeout.
QUIET_S = 11
MAX_QUIET_CALLS_A_SECOND = 12
# While a node is busy, the meter asks who holds it twice a second. The GCS is then read at most
# once a second, in six calls.
HOLDER_CALLS = ("GetUsageByOwner", "GetTaskEvents", "GetAllJobInfo", "GetAllActorInfo")
MAX_HOLDER_CALLS_A_SECOND = 8


class Ending:
    def __init__(self, world):
        self._world = world
        self._calls = Counter()
        world.network.on_sent.append(lambda call: self._calls.update([call.method]))
        world.on_write_sent.append(lambda write: self._calls.update(["provider write"]))

    async def check(self):
        world = self._world
        deadline_s = world.now_s + SETTLES_WITHIN_S
        # A delayed call may land while the records are read, so the truth is looked at again.
        while problem := (
            self._unfinished() or self._leak() or await self._bad_records() or self._leak()
        ):
            if world.now_s > deadline_s:
                world.trace.violate(*problem)
                return
            await asyncio.sleep(1)
        world.trace.say("all is settled")
        await asyncio.sleep(1)
        self._calls.clear()
        await asyncio.sleep(QUIET_S)
        writes = {
            k: n for k in ("provider write", "ApplyPlan", "DrainNode") if (n := self._calls[k])
        }
        watched_s = QUIET_S * len(world.deployments)
        for_holders = sum(self._calls[name] for name in HOLDER_CALLS)
        if (
            writes
            or self._calls.total() - for_holders > MAX_QUIET_CALLS_A_SECOND * watched_s
            or for_holders > MAX_HOLDER_CALLS_A_SECOND * watched_s
        ):
            world.trace.violate("quiet", f"with nothing to do: {writes or dict(self._calls)}")
        elif problem := self._leak() or await self._bad_records():
            world.trace.violate(*problem)

    def _unfinished(self):
        world = self._world
        if world.now_s < world.chance.last_arrival_s:
            return "quiet", "a call is still under way"
        if any(node.stopped for node in world.simulation.ray.nodes.values()):
            return "quiet", "Ray has yet to notice that a node is gone"
        for node in world.simulation.ray.nodes.values():
            kind = worker_types(world.simulation.spec).get(node.node_type)
            if kind and kind.min_workers and node.total[RESOURCE[kind.name]] < UNITS * UNIT:
                return "leak", f"the undersized {node.instance_id} is not replaced"
        # Work that waits comes last, since what is left of an infeasible group may hold its nodes.
        for job in sorted(world.simulation.ray.jobs, key=lambda job: not job.instances):
            [(resource, _)] = job.work.bundles[0].shape
            if job.end_s is not None:
                continue
            if job.is_running or len(job.work.bundles) <= self._room(resource):
                return "demand", f"job {job.number} is feasible and has not finished"
            if job.instances:
                # What is left of a group that the config no longer allows keeps its nodes busy.
                world.simulation.ray.end(job)
            world.trace.counts["infeasible work waits to the end"] = 1
        return None

    def _room(self, resource):
        """The most hosts with this resource that the config allows, beside the others' minimums."""
        spec = self._world.simulation.spec
        ours = [k for k in worker_types(spec).values() if RESOURCE[k.name] == resource]
        taken = sum(k.min_workers for k in worker_types(spec).values() if k not in ours)
        size = max((each.hosts_per_replica for each in ours), default=1)
        return min(sum(each.max_workers for each in ours), spec.max_workers - taken) // size * size

    def _leak(self):
        world = self._world
        spec, model, nodes = world.simulation.spec, world.cloud.model, world.simulation.ray.nodes
        for machine in model.machines.values():
            node = nodes.get(machine.id)
            if machine.phase is not Phase.UP or not (node and node.takes_work):
                return "leak", f"{machine.id} is {machine.phase.name}, with no node that takes work"
            if machine.node_type not in spec.node_types and spec.manages(machine.node_type):
                return "leak", f"{machine.id} stays, although the config no longer has its type"
            if machine.id in world.cloud.doomed:
                return "leak", f"the deletion of {machine.id} is neither done nor taken back"
        have = Counter(each.node_type for each in model.machines.values())
        least = Counter({name: kind.min_workers for name, kind in worker_types(spec).items()})
        for name, size in HOSTS.items():
            target = model.targets.get(name, 0) * size
            # The target of a type that the config no longer has is never raised.
            if target > have[name] or (target < have[name] and name in spec.node_types):
                return "leak", f"{name} has a target of {target} and {have[name]} machines"
            if have[name] < least[name]:
                return "demand", f"{name} has {have[name]} against a minimum of {least[name]}"
        for resource in POOLS:
            names = [name for name in HOSTS if RESOURCE[name] == resource]
            spare = min(len(spec.policy.spare), self._room(resource)) * (resource == "CPU")
            wanted = max(sum(least[name] for name in names), spare)
            hosts = sum(have[name] for name in names)
            if hosts != wanted:
                return "leak", f"{hosts} {resource} hosts are left where {wanted} should be"
        return None

    async def _bad_records(self):
        machines = self._world.cloud.model.machines
        for deployment in self._world.deployments:
            if not deployment.is_up("instances"):
                continue
            try:
                fleet = (await FleetFeed(deployment.peer("instances")).fetch()).fleet
            except HeliostatError as error:
                return "leak", f"the records cannot be read: {error}"
            states = {name: each.state for name, each in fleet.instances.items()}
            if states != dict.fromkeys(machines, InstanceState.RUNNING):
                return "leak", f"the records are {states}, and the machines {list(machines)}"
        return None
