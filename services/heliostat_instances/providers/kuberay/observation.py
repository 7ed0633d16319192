"""A RayCluster and its pods as one observation, counted as the operator counts them."""

from collections import Counter, defaultdict
from collections.abc import Mapping
from dataclasses import replace
from typing import NamedTuple

from heliostat.model.provider import Observation, ObservedInstance, Phase, WaitReason
from heliostat.model.reason import counted
from heliostat_instances.providers.kuberay.pods import MAX_DETAIL_CHARS, PodSummary
from heliostat_instances.providers.kuberay.provisioning_events import Verdict
from heliostat_instances.providers.kuberay.raycluster import LiveCluster, LiveGroup

# Longer than a pod's usual end, for which it is not worth making room.
LINGERS_AFTER_S = 60.0


class PodCount(NamedTuple):
    observation: Observation
    lingering: Mapping[str, int]
    """By group: terminating replicas that we did not name. The operator counts them as present,
    so `replicas` has to be higher than the target by as many."""


def observe_pods(
    cluster: LiveCluster,
    hosts: Mapping[str, PodSummary],
    verdicts: Mapping[str, Verdict],
    now_s: float,
) -> PodCount:
    """`verdicts` holds, by pod, what a node autoscaler last said about adding a host for it."""
    by_group: defaultdict[str, list[PodSummary]] = defaultdict(list)
    for host in hosts.values():
        by_group[host.instance.node_type].append(host)
    named = {name for group in cluster.groups.values() for name in group.doomed}
    instances: list[ObservedInstance] = []
    warnings: list[str] = []
    targets, minimums, delays, lingering = {}, {}, {}, {}
    for name in sorted(by_group.keys() | cluster.groups.keys()):
        group, members = cluster.groups.get(name), by_group[name]
        found = _in_replicas(members, group.hosts if group else 1)
        doomed = _doomed(members, found, named)
        instances += (_described(x, x.id in doomed, _verdict(hosts[x.id], verdicts)) for x in found)
        if loose := [x for x in found if not (x.in_target or hosts[x.id].goes_with_siblings)]:
            warnings.append(_unremovable(f"multi-host {name} has pods that name no replica", loose))
        staying = [each for each in found if each.phase is not Phase.DELETING and not each.is_head]
        if group is None:
            if staying:
                warnings.append(
                    _unremovable(f"the RayCluster has no single group {name!r}", staying)
                )
            continue
        terminating = [each for each in found if each.phase is Phase.DELETING and each.in_target]
        lingering[name] = slots = len(
            {
                each.replica_id or each.id
                for each in terminating
                if each.id not in doomed
                if now_s - (hosts[each.id].terminating_since_s or now_s) >= LINGERS_AFTER_S
            }
        )
        pods = sum(each.in_target and each.id not in doomed for each in staying)
        targets[name], minimums[name] = _target(group, pods, slots), max(group.least - slots, 0)
        delays[name] = _delay(cluster, terminating, doomed)
    observation = Observation(
        cluster.revision,
        tuple(instances),
        targets,
        minimums=minimums,
        delays=delays,
        refused=frozenset(filter(cluster.cannot_create, cluster.groups)),
        needs_apply=frozenset(
            name for name, group in cluster.groups.items() if not hosts.keys() >= set(group.doomed)
        ),
        warnings=tuple(warnings),
    )
    return PodCount(observation, lingering)


def _in_replicas(members: list[PodSummary], size: int) -> list[ObservedInstance]:
    """Pods outlive a change of `numOfHosts`, and an upgrade that turns on the replica labels."""
    if size == 1:
        instances = (host.instance for host in members)
        return [replace(each, replica_id="") if each.replica_id else each for each in instances]
    ordered = sorted(members, key=lambda host: (host.instance.create_time_s, host.instance.id))
    changes: dict[str, ObservedInstance] = {}
    if any(host.goes_with_siblings for host in members):
        # The operator counts replicas by their label, whatever their size, and no other pod.
        sizes: Counter[str] = Counter()
        for instance, is_labelled, *_ in ordered:
            sizes[instance.replica_id] += 1
            if not is_labelled or sizes[instance.replica_id] > size:
                changes[instance.id] = replace(instance, in_target=False)
    else:
        # It takes any `size` pods for a replica. We take those that were made together.
        loose = [
            h.instance for h in ordered if not (h.instance.replica_id or h.terminating_since_s)
        ]
        for n, instance in enumerate(loose):
            changes[instance.id] = replace(instance, replica_id=loose[n - n % size].id)
    return [changes.get(host.instance.id, host.instance) for host in members]


def _doomed(members: list[PodSummary], found: list[ObservedInstance], named: set[str]) -> set[str]:
    """The pods that the operator will delete for what `workersToDelete` holds."""
    replicas = {
        instance.replica_id
        for host, instance in zip(members, found, strict=True)
        if host.goes_with_siblings and instance.replica_id and instance.id in named
    }
    return {each.id for each in found if each.id in named or each.replica_id in replicas}


def _verdict(pod: PodSummary, verdicts: Mapping[str, Verdict]) -> Verdict | None:
    verdict = verdicts.get(pod.instance.id)
    # No host is added for a pod that waits its turn in a batch scheduler's queue either.
    is_doubtful = pod.may_be_queued and verdict and verdict[0] is WaitReason.NO_CAPACITY
    return None if is_doubtful else verdict


def _described(
    instance: ObservedInstance, doomed: bool, verdict: Verdict | None
) -> ObservedInstance:
    if doomed and instance.phase is not Phase.DELETING and not instance.is_head:
        detail = "it is in workersToDelete, and the operator has not deleted it yet"
        return replace(
            instance, phase=Phase.DELETING, revocable=True, hindrance=WaitReason.NONE, detail=detail
        )
    if instance.hindrance is WaitReason.UNSCHEDULABLE and verdict:
        return replace(instance, hindrance=verdict[0], detail=verdict[1])
    return instance


def _target(group: LiveGroup, pods: int, lingering: int) -> int:
    """The operator leaves pods beyond `maxReplicas` alone, and no count can say so."""
    replicas = group.clamped(group.replicas)
    return max(replicas - lingering, -(-pods // group.hosts) if replicas >= group.most else 0)


def _delay(cluster: LiveCluster, terminating: list[ObservedInstance], doomed: set[str]) -> str:
    if cluster.create_failure:
        return f"the operator cannot create a pod: {cluster.create_failure}"[:MAX_DETAIL_CHARS]
    if not terminating:
        return "the operator has not created its pod"
    pod = min(terminating, key=lambda each: (each.id not in doomed, each.id)).id
    effect = "makes no pod in this group while" if pod in doomed else "still counts a pod while"
    return (
        f"the operator {effect} {pod} is terminating; if its machine is dead, run "
        f"kubectl delete pod --force {pod}"
    )


def _unremovable(cause: str, pods: list[ObservedInstance]) -> str:
    return (
        f"{cause}, so {counted(len(pods), 'pod')}, such as {pods[0].id}, cannot be removed through "
        "the operator; when their work is done, delete them with kubectl"
    )
