"""The change that would bring the provider in line with the records."""

from collections import Counter, defaultdict

from heliostat.lifecycle.sync_launches import queued_within_limits
from heliostat.lifecycle.sync_ray import has_a_new_head
from heliostat.lifecycle.work_queue import skipped
from heliostat.model.fleet import Drain, Fleet, Instance, InstanceState
from heliostat.model.group_sizes import sizes_from, without_a_host
from heliostat.model.provider import Change, GroupChange, Observation, Phase
from heliostat.model.reason import Code
from heliostat.model.snapshot import NodeStatus, Snapshot
from heliostat.model.spec import ClusterSpec


def change_needed(
    fleet: Fleet,
    spec: ClusterSpec,
    observation: Observation,
    snapshot: Snapshot | None,
    now_s: float,
    remove_unseen: bool = True,
) -> Change | None:
    """`fleet` must already be in sync with `observation`, and `snapshot` or an earlier one.

    `observation` may leave out the machines of settled instances.
    """
    if observation.busy:
        return None
    if snapshot and has_a_new_head(fleet.instances, observation, snapshot.nodes.by_instance):
        # It may not list every node yet.
        snapshot = None
    present = {m.id: m.phase for m in observation.instances if m.phase is not Phase.DELETING}
    spared = present if spec.traits.removes_by_count else ()
    revocable = {each.id for each in observation.instances if each.revocable}
    uncounted = {each.id for each in observation.instances if not each.in_target}
    listed = {machine.id: fleet.instances[machine.id] for machine in observation.instances}
    active = list((fleet.instances.unsettled | listed).values())
    in_use = _replicas_in_use(active, snapshot)
    if in_use is not None and snapshot is not None and not remove_unseen:
        nodes = snapshot.nodes.by_instance
        up = (each.id for each in observation.instances if each.phase is Phase.UP)
        unseen = (x for x in up if x not in nodes or nodes[x].status is not NodeStatus.DEAD)
        in_use |= {listed[each].replica for each in unseen}
    remove: defaultdict[str, list[str]] = defaultdict(list)
    keep: defaultdict[str, list[str]] = defaultdict(list)
    release: defaultdict[str, list[str]] = defaultdict(list)
    remaining = []
    for instance in active:
        if instance.state is InstanceState.DRAIN_REQUESTED and spec.traits.removes_by_count:
            release[instance.node_type].append(instance.id)
        elif instance.state is not InstanceState.DELETING or instance.id in spared:
            remaining.append(instance)
        elif instance.id in present:
            # The last guard: only a fresh snapshot can show that no node is alive there.
            if in_use is None or instance.replica in in_use or instance.is_held(now_s):
                remaining.append(instance)
            else:
                remove[instance.node_type].append(instance.id)
        elif instance.id in revocable and _is_ours(instance) and instance.replica in (in_use or ()):
            # A node came up on it while the provider was slow to act.
            keep[instance.node_type].append(instance.id)
            remaining.append(instance)
    # A host takes the rest of its replica along, which the target would otherwise buy again.
    going = {fleet.instances[each].replica for hosts in remove.values() for each in hosts}
    remaining = [each for each in remaining if each.replica not in going]
    # A launch that takes the place of a node that is still draining waits until that one has gone.
    settled = skipped(fleet.instances, active)
    hosts = settled + Counter(x.node_type for x in queued_within_limits(remaining, settled, spec))
    hosts.update(
        instance.node_type
        for instance in remaining
        if instance.state is not InstanceState.QUEUED and not instance.is_head
        if instance.id not in uncounted
    )
    groups, restarts = {}, _restarts(fleet, observation, snapshot)
    marked = [each for each in remaining if each.group_size]
    for name in filter(spec.manages, sorted({*hosts, *remove, *observation.targets})):
        target = -(-hosts[name] // spec.hosts_per_replica(name))
        if name not in spec.node_types:
            # The config no longer says how many hosts make a replica.
            made = (i for i in remaining if i.node_type == name and not i.is_head)
            others = (i for i in fleet.instances.values() if i.is_settled and i.id not in listed)
            replicas = {i.replica for i in (*made, *others) if i.node_type == name}
            target = min(target, len(replicas))
        target = max(target, observation.minimums.get(name, 0))
        retarget = name in spec.node_types and target != observation.targets.get(name, 0)
        sizes = sizes_from(each.group_size for each in without_a_host(marked, name))
        if (
            remove[name]
            or keep[name]
            or restarts[name]
            or retarget
            or name in observation.needs_apply
            or sizes != observation.group_sizes.get(name, sizes)
        ):
            groups[name] = GroupChange(
                target,
                remove=tuple(sorted(remove[name])),
                keep=tuple(keep[name]),
                release=tuple(release[name]),
                unjoined={
                    each: present[each]
                    for each in remove[name]
                    if _may_yet_join(fleet.instances[each], present[each])
                },
                restart=restarts[name],
                group_sizes=sizes,
            )
    return Change(observation.revision, groups) if groups else None


def change_during_a_pause(
    fleet: Fleet, observation: Observation, snapshot: Snapshot | None
) -> Change | None:
    """It restarts drained hosts, and lets the provider put settings back. No target changes."""
    restarts = _restarts(fleet, observation, snapshot)
    groups = {
        name: GroupChange(observation.targets[name], restart=restarts[name])
        for name in sorted(restarts.keys() | observation.altered)
        if name in observation.targets
    }
    return Change(observation.revision, groups, is_paused=True) if groups else None


def may_end_a_node(change: Change, observation: Observation) -> bool:
    """Whether `change` ends Ray on a machine where a node could have joined since the snapshot."""
    ended = {each for group in change.groups.values() for each in (*group.remove, *group.restart)}
    return any(m.id in ended and m.phase is not Phase.EXITED for m in observation.instances)


def _may_yet_join(instance: Instance, phase: Phase) -> bool:
    is_late = instance.join_time_s is None or instance.reason.code == Code.LAUNCH_FAILED
    return phase is Phase.PENDING or (phase is Phase.UP and is_late)


def _restarts(
    fleet: Fleet, observation: Observation, snapshot: Snapshot | None
) -> defaultdict[str, dict[str, str]]:
    """By node type: the hosts on which Ray has yet to be started again, with their dead nodes."""
    restarts: defaultdict[str, dict[str, str]] = defaultdict(dict)
    nodes = snapshot.nodes.by_instance if snapshot and not snapshot.stale else {}
    for machine in (each for each in observation.instances if each.restartable):
        instance, node = fleet.instances[machine.id], nodes.get(machine.id)
        is_dead = node is not None and node.status is NodeStatus.DEAD
        if is_dead and instance.is_restarting and machine.restarted_after != instance.node_id:
            restarts[machine.node_type][machine.id] = instance.node_id
    return restarts


def _is_ours(deleted: Instance) -> bool:
    return deleted.reason.code != Code.DELETED_BY_OTHERS


def _replicas_in_use(
    instances: list[Instance], snapshot: Snapshot | None
) -> set[tuple[str, str]] | None:
    """Those with a live node on any host, since deleting one host takes the others along."""
    if snapshot is None or snapshot.stale:
        return None
    return {
        instance.replica
        for instance in instances
        if not (instance.state is InstanceState.DELETING and instance.drain is Drain.EVICT)
        for node in snapshot.nodes.of_instance(instance.id)
        if node.status is not NodeStatus.DEAD
    }
