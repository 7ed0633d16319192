"""The change that would bring the provider in line with the records."""

from collections import Counter, defaultdict

from heliostat.lifecycle.launches import queued_within_limits
from heliostat.model.fleet import Fleet, InstanceState
from heliostat.model.provider import Change, GroupChange, Observation, Phase
from heliostat.model.snapshot import NodeStatus, Snapshot
from heliostat.model.spec import ClusterSpec


def change_needed(
    fleet: Fleet,
    spec: ClusterSpec,
    observation: Observation,
    snapshot: Snapshot | None,
    now_s: float,
) -> Change | None:
    """`fleet` must already have taken in `observation` and `snapshot`."""
    present = {each.id for each in observation.instances if each.phase is not Phase.DELETING}
    # The last guard before a deletion: only a fresh snapshot can show that no node is alive there.
    in_use = present
    if snapshot is not None and not snapshot.stale:
        in_use = {node.instance_id for node in snapshot.nodes if node.status is not NodeStatus.DEAD}
    remove: defaultdict[str, list[str]] = defaultdict(list)
    remaining = []
    for instance in fleet.instances.values():
        if instance.state is not InstanceState.DELETING:
            remaining.append(instance)
        elif instance.id in present:
            if instance.id not in in_use and not instance.is_held(now_s):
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
