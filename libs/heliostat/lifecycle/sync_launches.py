"""Match launches that have no machine yet with the unfilled part of the provider's targets."""

from collections import Counter, defaultdict
from collections.abc import Mapping
from itertools import count

from heliostat.lifecycle.transaction import Transaction
from heliostat.lifecycle.work_queue import skipped
from heliostat.model.fleet import BEING_DRAINED, STAND_IN_PREFIX, STAYING, Instance, InstanceState
from heliostat.model.prices import PRICE_SLACK, prices_of
from heliostat.model.provider import Observation, Phase, WaitReason
from heliostat.model.reason import Code, Reason, duration
from heliostat.model.spec import MAX_HOSTS_PER_PLAN, ClusterSpec

# The order in which launches get a share of what the provider still owes.
_CLAIMS = (InstanceState.REQUESTED, InstanceState.QUEUED, InstanceState.DELETING)
_LEAVING = BEING_DRAINED | {InstanceState.STOPPED}
_LEFT = (InstanceState.DELETING, InstanceState.GONE)
_NO_ROOM = Reason(Code.LAUNCH_DROPPED, "the limits no longer allow this launch")
# Until then, a refusal that the provider shows may be its answer to an earlier launch.
REFUSAL_IS_CURRENT_AFTER_S = 3.0


def match_launches(
    transaction: Transaction,
    spec: ClusterSpec,
    observation: Observation,
    refusals: Mapping[str, str],
) -> None:
    settled = skipped(transaction.instances, transaction.active())
    filled = settled + Counter(
        machine.node_type
        for machine in observation.instances
        if machine.phase is not Phase.DELETING and machine.in_target and not machine.is_head
    )
    # The provider would replace these, but it was our decision that they should go.
    released = Counter(
        after.node_type
        for before, after in transaction.moves
        if before and before.state in _LEAVING and after.state in _LEFT
    )
    launches: defaultdict[str, list[Instance]] = defaultdict(list)
    for instance in transaction.active():
        if not instance.has_machine:
            launches[instance.node_type].append(instance)
    for name in sorted(launches.keys() | observation.targets.keys()):
        target = observation.targets.get(name, 0) * spec.hosts_per_replica(name)
        target *= spec.manages(name)
        owed = min(max(target - filled[name], 0), MAX_HOSTS_PER_PLAN)
        waiting = sorted(launches[name], key=lambda i: (_CLAIMS.index(i.state), i.create_time_s))
        for launch in waiting[:owed]:
            _covered(transaction, spec, observation, launch)
        is_full = name in spec.node_types and filled[name] >= spec.node_types[name].max_workers
        for launch in waiting[owed:]:
            if is_full and name in refusals and launch.state is InstanceState.REQUESTED:
                # A machine that was leaving has been kept, so the node type has not failed.
                transaction.move(launch, InstanceState.GONE, _NO_ROOM)
            else:
                _uncovered(transaction, launch, refusals.get(name))
        unclaimed = owed - len(waiting)
        if transaction.is_backing_off(name):
            # The target is then lowered, so that the provider stops replacing what keeps failing.
            spared = target - observation.minimums.get(name, 0) * spec.hosts_per_replica(name)
            unclaimed -= spared
        _adopt(transaction, spec, name, unclaimed - released[name])
    counted = [each for each in transaction.active() if each.state in STAYING]
    possible = {launch.id for launch in queued_within_limits(counted, settled, spec)}
    for launch in counted:
        if launch.state is InstanceState.QUEUED and launch.id not in possible:
            transaction.move(launch, InstanceState.GONE, _NO_ROOM)


def queued_within_limits(
    counted: list[Instance], settled: Counter[str], spec: ClusterSpec
) -> list[Instance]:
    """The queued launches that fit under the limits beside the rest, in whole replicas.

    The rest is the others of `counted`, and `settled` hosts of each node type.
    """
    queued = InstanceState.QUEUED
    replicas: defaultdict[tuple[str, str], list[Instance]] = defaultdict(list)
    for instance in [each for each in counted if each.state is queued]:
        replicas[instance.replica].append(instance)
    if not replicas:
        return []
    hosts_of = Counter([i.node_type for i in counted if i.state is not queued and not i.is_head])
    used = spec.under_limits(hosts_of + settled)
    # The plan has checked the spending cap, but without the closed nodes, which are still paid for.
    cap = spec.policy.max_price_per_hour if any(each.is_closed for each in counted) else None
    prices = {} if cap is None else prices_of(spec).per_host
    fitting = []
    for (name, _), hosts in replicas.items():
        most = spec.node_types[name].max_workers if name in spec.node_types else 0
        after = used + Counter({name: len(hosts)})
        is_paid_for = cap is None or cap + PRICE_SLACK >= sum(
            prices.get(each, 0) * count for each, count in after.items()
        )
        if after[name] <= most and after.total() <= spec.max_workers and is_paid_for:
            used = after
            fitting += hosts
    return fitting


def _covered(
    transaction: Transaction, spec: ClusterSpec, observation: Observation, launch: Instance
) -> None:
    if launch.state is InstanceState.QUEUED:
        reason = Reason(Code.ACCEPTED, "the provider has accepted the launch")
        launch = transaction.move(launch, InstanceState.REQUESTED, reason)
    is_cancelled = (
        launch.state is InstanceState.DELETING and launch.reason.code != Code.LAUNCH_FAILED
    )
    if is_cancelled and spec.traits.removes_by_count:
        reason = Reason(Code.ACCEPTED, "the provider accepted the launch before it was cancelled")
        launch = transaction.move(launch, InstanceState.REQUESTED, reason)
    if launch.state is not InstanceState.REQUESTED:
        return
    name, waited_s = launch.node_type, transaction.now_s - launch.state_time_s
    delay, failure = observation.delays.get(name, ""), None
    if name in observation.refused and waited_s >= REFUSAL_IS_CURRENT_AFTER_S:
        failure = delay
    elif waited_s > spec.policy.start_timeout_s:
        failure = f"the provider created no instance within {duration(spec.policy.start_timeout_s)}"
    # A launch for the provider's own minimum cannot be taken back.
    if failure is not None and observation.targets[name] > observation.minimums.get(name, 0):
        transaction.back_off(launch, failure)
        transaction.move(launch, InstanceState.DELETING, Reason(Code.LAUNCH_FAILED, failure))
    else:
        transaction.update(
            launch,
            provider_detail=delay,
            hindrance=WaitReason.NOT_CREATED,
            hindrance_time_s=launch.state_time_s,
        )


def _uncovered(transaction: Transaction, launch: Instance, refusal: str | None) -> None:
    if launch.state is InstanceState.DELETING:
        transaction.move(launch, InstanceState.GONE, launch.reason)
    elif refusal is not None:
        transaction.back_off(launch, refusal)
        transaction.move(launch, InstanceState.GONE, Reason(Code.LAUNCH_FAILED, refusal))
    elif launch.state is InstanceState.REQUESTED:
        reason = Reason(Code.LAUNCH_DROPPED, "someone else lowered the node type's replica count")
        transaction.move(launch, InstanceState.GONE, reason)


def _adopt(transaction: Transaction, spec: ClusterSpec, node_type: str, hosts: int) -> None:
    size = spec.hosts_per_replica(node_type)
    names = (f"{STAND_IN_PREFIX}{node_type}-{serial}" for serial in count())
    unused = (name for name in names if name not in transaction.instances)
    replica_id = ""
    for host, name in zip(range(hosts), unused, strict=False):
        if size > 1 and host % size == 0:
            replica_id = name
        transaction.add(
            Instance(
                id=name,
                node_type=node_type,
                state=InstanceState.REQUESTED,
                reason=Reason(
                    Code.ADOPTED, "the node type's replica count already asks for this node"
                ),
                create_time_s=transaction.now_s,
                state_time_s=transaction.now_s,
                replica_id=replica_id,
            )
        )
