"""Invariant: no launch passes a maximum of the config that was in force when it was sent."""

from collections import defaultdict

from heliostat.model.provider import Phase
from tests.faults.clusters import HOSTS

NAME = "maximum"


def tally(observation, groups):
    """By type: the hosts that exist or are owed once `groups` is applied, and how many it buys."""
    present, removed, kept = defaultdict(set), defaultdict(set), defaultdict(set)
    for machine in observation.instances:
        name, replica = machine.node_type, machine.replica_id or machine.id
        group = groups.get(name)
        if machine.phase is not Phase.DELETING:
            present[name].add(replica)
            if group and machine.id in group.remove:
                removed[name].add(replica)
        elif group and machine.revocable and machine.id in group.keep:
            kept[name].add(replica)
    hosts, bought = {}, {}
    for name, size in HOSTS.items():
        target, change = observation.targets.get(name, 0), len(kept[name]) - len(removed[name])
        before = max(target, len(present[name])) + change
        after = max(groups[name].target if name in groups else target, len(present[name]) + change)
        hosts[name], bought[name] = after * size, max(after - before, 0) * size
    return hosts, bought


def purchase(write, truth, groups):
    """What `groups` buys. A target that only restores what the sender was shown buys nothing."""
    now, then = tally(truth, groups)[1], tally(write.shown, groups)[1]
    return {name: hosts for name in HOSTS if (hosts := min(now[name], then[name]))}


class Maximums:
    def __init__(self, world):
        self._world = world
        world.cloud.before_write.append(self._check)

    def _check(self, write, _):
        world, spec, groups = self._world, write.spec, write.change.groups
        truth = world.cloud.truth()
        # What the provider has made by itself since it was read is no launch of ours.
        now, then = tally(truth, groups)[0], tally(write.shown, groups)[0]
        hosts = {name: min(now[name], then[name]) for name in HOSTS}
        total = sum(count for name, count in hosts.items() if spec.counts_towards_limits(name))
        for name in purchase(write, truth, groups):
            most = spec.node_types[name].max_workers if name in spec.node_types else 0
            if hosts[name] > most:
                world.trace.violate(NAME, f"a launch took {name} to {hosts[name]} of {most}")
            elif total > spec.max_workers:
                message = f"a launch of {name} took the cluster to {total} of {spec.max_workers}"
                world.trace.violate(NAME, message)
            elif hosts[name] == most or total == spec.max_workers:
                world.trace.note("a launch reaches a maximum")
