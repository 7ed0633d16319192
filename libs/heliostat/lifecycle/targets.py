"""The change that would bring the provider in line with the records."""

from collections import Counter, defaultdict

from heliostat.lifecycle.launches import queued_within_limits
from heliostat.model.fleet import Fleet, InstanceState
from heliostat.model.provider import Change, GroupChange, Observation, Phase
from heliostat.model.snapshot import Snapshot
from heliostat.model.spec import ClusterSpec


def change_needed(
    fleet: Fleet,
    spec: ClusterSpec,
    observation: Observation,
    snapshot: Snapshot | None,
    now_s: float,
) -> Change | None:
    """`fleet` must already have taken in `observation` and `snapshot`."""
    may_delete = snapshot is not None and not snapshot.stale
    present = {each.id for each in observation.instances if each.phase is not Phase.DELETING}
    remove: defaultdict[str, list[str]] = defaultdict(list)
    remaining = []
    for instance in fleet.instances.values():
        if instance.state is not InstanceState.DELETING:
            remaining.append(instance)
        elif instance.id in present:
            if may_delete and not instance.is_held(now_s):
                remove[instance.node_type].append(instance.id)
            else:
                remaining.append(instance)
    # A launch that takes the place of a node that is still draining waits until that one has gone.
    hosts = Counter(launch.node_type for launch in queued_within_limits(remaining, spec))
    hosts.update(
        instance.node_type
        for instance in remaining
        if instance.state is not InstanceState.QUEUED and not instance.is_head
    )
    groups = {}
    for name in sorted(hosts.keys() | remove.keys() | observation.targets.keys()):
        target = -(-hosts[name] // spec.hosts_per_replica(name))
        retarget = name in spec.node_types and target != observation.targets.get(name, 0)
        if remove[name] or retarget:
            groups[name] = GroupChange(target, tuple(sorted(remove[name])))
    return Change(observation.revision, groups) if groups else None
