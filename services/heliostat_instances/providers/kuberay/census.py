"""A RayCluster and its pods as one observation."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import replace

from heliostat.model.provider import Hindrance, Observation, ObservedInstance, Phase
from heliostat.model.reason import counted
from heliostat_instances.providers.kuberay.pods import MAX_DETAIL_CHARS, Host
from heliostat_instances.providers.kuberay.raycluster import Cluster, Group


def observation_of(
    cluster: Cluster, hosts: Mapping[str, Host], provisioning: Mapping[str, str]
) -> Observation:
    """`provisioning` holds, by pod, the word of a node autoscaler that is adding a host for it."""
    by_group: defaultdict[str, list[Host]] = defaultdict(list)
    for host in hosts.values():
        by_group[host.instance.node_type].append(host)
    named = {name for group in cluster.groups.values() for name in group.doomed}
    instances: list[ObservedInstance] = []
    targets, delays, warnings = {}, {}, []
    for name in sorted(by_group.keys() | cluster.groups.keys()):
        group, members = cluster.groups.get(name), by_group[name]
        found = _with_replicas(members, group.hosts if group else 1)
        doomed = _doomed(members, found, named)
        instances += (_described(each, each.id in doomed, provisioning) for each in found)
        staying = [each for each in found if each.phase is not Phase.DELETING and not each.is_head]
        if group is not None:
            targets[name] = _target(group, sum(each.id not in doomed for each in staying))
            delays[name] = _delay(cluster, found)
        elif staying:
            warnings.append(
                f"the RayCluster has no single group named {name!r}, so its "
                f"{counted(len(staying), 'pod')} cannot be removed through the operator; when "
                "their work is done, delete them with kubectl"
            )
    return Observation(
        cluster.revision,
        tuple(instances),
        targets,
        minimums={name: group.least for name, group in cluster.groups.items()},
        delays=delays,
        refused=frozenset(filter(cluster.cannot_create, cluster.groups)),
        untidy=frozenset(
            name for name, group in cluster.groups.items() if not hosts.keys() >= set(group.doomed)
        ),
        warnings=tuple(warnings),
    )


def _with_replicas(members: list[Host], size: int) -> list[ObservedInstance]:
    instances = [host.instance for host in members]
    if size == 1:
        return [replace(each, replica_id="") if each.replica_id else each for each in instances]
    # With no label, the operator takes any `size` pods for a replica. Those made together it is.
    loose = [each for each in instances if not each.replica_id and each.phase is not Phase.DELETING]
    loose.sort(key=lambda each: (each.create_time_s, each.id))
    firsts = {each.id: loose[n - n % size].id for n, each in enumerate(loose)}
    return [replace(each, replica_id=firsts.get(each.id, each.replica_id)) for each in instances]


def _doomed(members: list[Host], found: list[ObservedInstance], named: set[str]) -> set[str]:
    """The pods that the operator will delete for what `workersToDelete` holds."""
    replicas = {
        instance.replica_id
        for host, instance in zip(members, found, strict=True)
        if host.goes_with_siblings and instance.replica_id and instance.id in named
    }
    return {each.id for each in found if each.id in named or each.replica_id in replicas}


def _described(
    instance: ObservedInstance, doomed: bool, provisioning: Mapping[str, str]
) -> ObservedInstance:
    if doomed and instance.phase is not Phase.DELETING and not instance.is_head:
        detail = "it is in workersToDelete, and the operator has not deleted it yet"
        return replace(
            instance, phase=Phase.DELETING, revocable=True, hindrance=Hindrance.NONE, detail=detail
        )
    if instance.hindrance is Hindrance.UNSCHEDULABLE and instance.id in provisioning:
        return replace(instance, hindrance=Hindrance.PROVISIONING, detail=provisioning[instance.id])
    return instance


def _target(group: Group, pods: int) -> int:
    """The operator leaves pods beyond `maxReplicas` alone, and no count can say so."""
    target = group.clamped(group.replicas)
    return max(target, -(-pods // group.hosts)) if target >= group.most else target


def _delay(cluster: Cluster, found: list[ObservedInstance]) -> str:
    if cluster.create_failure:
        return f"the operator cannot create a pod: {cluster.create_failure}"[:MAX_DETAIL_CHARS]
    if terminating := [each.id for each in found if each.phase is Phase.DELETING]:
        return f"the operator makes no pod in this group until {min(terminating)} has terminated"
    return "the operator has not created its pod"
