"""A RayCluster and its pods as one observation, counted as the operator counts them."""

from collections import Counter, defaultdict
from collections.abc import Mapping
from dataclasses import replace
from typing import NamedTuple

from heliostat.config.kuberay.kueue import ELASTIC_JOB
from heliostat.model.provider import Observation, ObservedInstance, Phase, WaitReason
from heliostat.model.reason import counted
from heliostat_instances.providers.kuberay.pods import MAX_DETAIL_CHARS, PodSummary
from heliostat_instances.providers.kuberay.provisioning_events import Verdict
from heliostat_instances.providers.kuberay.raycluster import LiveCluster, LiveGroup

# Longer than a pod's usual end, for which it is not worth making room.
LINGERS_AFTER_S = 60.0


class GroupPods(NamedTuple):
    """The pods of one worker group, counted in replicas."""

    staying: int = 0
    made: int = 0
    """Those that the operator counts as present, which includes some that are terminating."""
    lingering: int = 0
    """Those that have been terminating for long and that we did not name. `replicas` has to be
    higher than the target by as many."""
    lacks_pods: bool = False
    awaits_deletion: bool = False
    is_skipped: bool = False
    """The operator passes over the group until a pod that it has deleted is gone."""
    is_stuck: bool = False
    """It has been skipped for long."""
    admitted: frozenset[str] = frozenset()
    """For an elastic group: the replicas that Kueue has ungated, and then those that it has not."""
    gated: frozenset[str] = frozenset()

    @property
    def has_work_for_the_operator(self) -> bool:
        return (self.lacks_pods or self.awaits_deletion) and not self.is_skipped


class PodCount(NamedTuple):
    observation: Observation
    groups: Mapping[str, GroupPods]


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
    targets, minimums, delays, counts = {}, {}, {}, {}
    for name in sorted(by_group.keys() | cluster.groups.keys()):
        group, members = cluster.groups.get(name), by_group[name]
        found = _in_replicas(members, group.hosts) if group else [x.instance for x in members]
        doomed = _doomed(members, found, named)
        instances += (_described(x, x.id in doomed, _verdict(hosts[x.id], verdicts)) for x in found)
        if loose := [x for x in found if not (x.in_target or hosts[x.id].goes_with_siblings)]:
            warnings.append(
                _unremovable(f"multi-host group {name} has pods with no replica label", loose)
            )
        if found and name in cluster.repeated_names:
            warnings.append(
                _unremovable(f"the RayCluster has several groups named {name!r}", found)
            )
        if group is None:
            continue
        terminating = [each for each in found if each.phase is Phase.DELETING and each.in_target]
        counts[name] = pods = _count(group, found, hosts, doomed, now_s)
        targets[name], minimums[name] = _target(group, pods), max(group.least - pods.lingering, 0)
        delays[name] = _delay(terminating, doomed)
    refused = _refused(cluster, counts)
    for name, group in cluster.groups.items() if refused else ():
        cause = f"cannot create a pod: {cluster.create_failure}"
        if name == refused:
            delays[name] = f"KubeRay {cause}"[:MAX_DETAIL_CHARS]
        elif group.index > cluster.groups[refused].index:
            delays[name] = f"KubeRay has stopped at group {refused}, where it {cause}"
            delays[name] = delays[name][:MAX_DETAIL_CHARS]
    # Kueue would be asked for these pods, and could keep every other group waiting for them.
    stuck = {
        name
        for name, pods in counts.items()
        if cluster.groups[name].is_elastic and pods.is_stuck and targets[name] > minimums[name]
    }
    observation = Observation(
        cluster.revision,
        tuple(instances),
        targets,
        minimums=minimums,
        delays=delays,
        refused=frozenset(filter(None, [refused, *stuck])),
        needs_apply=frozenset(
            name for name, group in cluster.groups.items() if not hosts.keys() >= set(group.doomed)
        ),
        altered=frozenset(
            name for name, x in cluster.groups.items() if x.min_replicas != x.own_min_replicas
        ),
        warnings=tuple(warnings),
    )
    return PodCount(observation, counts)


def _count(
    group: LiveGroup,
    found: list[ObservedInstance],
    hosts: Mapping[str, PodSummary],
    doomed: set[str],
    now_s: float,
) -> GroupPods:
    present = [each for each in found if each.in_target and each.id not in doomed]
    staying = [each for each in present if each.phase is not Phase.DELETING]
    lingering = {
        each.replica_id or each.id
        for each in present
        if each.phase is Phase.DELETING
        if now_s - (hosts[each.id].terminating_since_s or now_s) >= LINGERS_AFTER_S
    }
    elastic = staying if group.is_elastic else []
    gated = frozenset(x.replica_id or x.id for x in elastic if ELASTIC_JOB in hosts[x.id].gates)
    named = [hosts[each].terminating_since_s for each in {*doomed, *group.doomed} if each in hosts]
    return GroupPods(
        staying=-(-len(staying) // group.hosts),
        made=len(present) // group.hosts,
        lingering=len(lingering),
        lacks_pods=len(present) < group.desired * group.hosts,
        awaits_deletion=None in named,
        is_skipped=any(named),
        is_stuck=any(now_s - since_s >= LINGERS_AFTER_S for since_s in filter(None, named)),
        admitted=frozenset(each.replica_id or each.id for each in elastic) - gated,
        gated=gated,
    )


def _refused(cluster: LiveCluster, counts: Mapping[str, GroupPods]) -> str:
    """The group at which the operator has stopped, if it has.

    A webhook's denial does not name the pod. The operator goes through the groups in order, so it
    has then stopped at the first that lacks one.
    """
    if not (cluster.create_failure and cluster.status_is_current):
        return ""
    reached = [name for name in cluster.groups if not counts[name].is_skipped]
    suspects = list(filter(cluster.failure_names, cluster.groups)) or reached
    return next((name for name in suspects if counts[name].lacks_pods), "")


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
        detail = "the pod is in workersToDelete, and KubeRay has not deleted it yet"
        return replace(
            instance, phase=Phase.DELETING, revocable=True, hindrance=WaitReason.NONE, detail=detail
        )
    if instance.hindrance is WaitReason.UNSCHEDULABLE and verdict:
        return replace(instance, hindrance=verdict[0], detail=verdict[1])
    return instance


def _target(group: LiveGroup, pods: GroupPods) -> int:
    """The operator leaves surplus pods alone. They count where `replicas` cannot include them:
    beyond `maxReplicas`, and while Kueue is asked for only some of them."""
    replicas = group.clamped(group.replicas)
    has_surplus = replicas >= group.most or group.is_elastic
    return max(replicas - pods.lingering, pods.staying if has_surplus else 0)


def _delay(terminating: list[ObservedInstance], doomed: set[str]) -> str:
    if not terminating:
        return "KubeRay has not created the pod"
    pod = min(terminating, key=lambda each: (each.id not in doomed, each.id)).id
    effect = "creates no pod in this group while" if pod in doomed else "still counts a pod while"
    return (
        f"KubeRay {effect} {pod} is terminating; if its machine is dead, run "
        f"kubectl delete pod --force {pod}"
    )


def _unremovable(cause: str, pods: list[ObservedInstance]) -> str:
    return (
        f"{cause}, so {counted(len(pods), 'pod')}, such as {pods[0].id}, cannot be removed through "
        "KubeRay; when their work is done, delete them with kubectl"
    )
