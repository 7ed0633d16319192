"""Drains that no plan asks for.

A node that stays not ready takes no new work, and goes when its work has ended. An idle node that
is smaller than its type, or outdated, makes way for another. A node beyond a maximum is deleted
with its work, but only if the operator has set a deadline for that.
"""

from collections import Counter

from heliostat.lifecycle.transaction import Transaction
from heliostat.model.fleet import STAYING, Drain, Instance, InstanceState
from heliostat.model.provider import Observation, WaitReason
from heliostat.model.reason import Code, Reason, duration
from heliostat.model.resources import DEVICE_RESOURCES
from heliostat.model.snapshot import NodeStatus, Snapshot
from heliostat.model.spec import ClusterSpec

_EVICTING = (InstanceState.DRAINING, InstanceState.DELETING)
_COUNTED = DEVICE_RESOURCES | {"CPU"}
# A gap between two tasks is not yet idleness.
OUTDATED_IDLE_S = 10.0
# If machines from the new config do not come up, most of the old ones are still there.
OUTDATED_ONE_IN = 5


def retire(
    transaction: Transaction, spec: ClusterSpec, observation: Observation, snapshot: Snapshot
) -> None:
    """The draft must have taken in `snapshot`, which must be fresh."""
    _retire_one_unready(transaction, spec, snapshot)
    _recycle_defective(transaction, spec, snapshot)
    if outdated := {machine.id for machine in observation.instances if machine.outdated}:
        _replace_outdated(transaction, spec, snapshot, outdated)
    deadline_s = spec.policy.over_maximum_deadline_s
    if deadline_s is not None:
        _evict_surplus(transaction, spec, deadline_s)
        return
    for instance in [i for i in transaction.instances.values() if i.surplus_time_s is not None]:
        transaction.update(instance, surplus_time_s=None)


def _retire_one_unready(transaction: Transaction, spec: ClusterSpec, snapshot: Snapshot) -> None:
    """This drain cannot be taken back, so it is never the answer to a fault that many share."""
    instances = transaction.instances.values()
    unready = [i for i in instances if i.hindrance is WaitReason.NOT_READY and i.join_time_s]
    if not unready or any(i.leaves_slowly and i.reason.code == Code.NOT_READY for i in instances):
        return
    workers = Counter(each.node_type for each in instances if not each.is_head)
    if len(unready) > max(workers.total() / 2, 1):
        return
    idle = {node.instance_id for node in snapshot.nodes if node.status is NodeStatus.IDLE}
    for instance in unready:
        since_s, known = instance.hindrance_time_s or 0, spec.node_types.get(instance.node_type)
        # One that has never been ready has a faulty probe, and its replacement would have it too.
        was_ready = since_s > (instance.join_time_s or 0)
        has_room = known and workers[known.name] < known.max_workers
        is_replaceable = instance.id in idle or (has_room and workers.total() < spec.max_workers)
        is_due = transaction.now_s >= since_s + spec.policy.not_ready_grace_s
        # The idle hosts of a replica would leave at once, and the provider take the rest along.
        if was_ready and is_due and is_replaceable and not instance.replica_id:
            waited = duration(transaction.now_s - since_s)
            message = f"not ready for {waited}, so it takes no new work: {instance.provider_detail}"
            if _drain_replica(
                transaction, spec, instance, Drain.GRACEFUL, Reason(Code.NOT_READY, message)
            ):
                return


def _recycle_defective(transaction: Transaction, spec: ClusterSpec, snapshot: Snapshot) -> None:
    """A minimum would otherwise keep it for ever, in the place of one that works."""
    idle = {node.instance_id: node for node in snapshot.nodes if node.idle_since_s is not None}
    for instance_id, node in idle.items():
        instance = transaction.instances.get(instance_id)
        known = spec.node_types.get(instance.node_type) if instance else None
        if instance is None or known is None or not (known.min_workers and node.total):
            continue
        # Memory is left out, since most machines report a little less than they are sold with.
        if all(node.total.get(name, 0) >= known.resources.get(name, 0) for name in _COUNTED):
            continue
        shortfall = transaction.shortfalls.get(known.name)
        due_s = (node.idle_since_s or 0) + spec.idle_timeout_of(known.name)
        hosts = (
            each.id for each in transaction.instances.values() if each.replica == instance.replica
        )
        if transaction.now_s > max(due_s, shortfall.retry_time_s if shortfall else 0) and all(
            host in idle for host in hosts
        ):
            message = f"it is idle, and has fewer CPUs or accelerators than {known.name} declares"
            _drain_replica(
                transaction, spec, instance, Drain.IDLE, Reason(Code.UNDERSIZED, message)
            )


def _replace_outdated(
    transaction: Transaction, spec: ClusterSpec, snapshot: Snapshot, outdated: set[str]
) -> None:
    workers = [each for each in transaction.instances.values() if not each.is_head]
    hosts = Counter(each.node_type for each in workers if each.state is not InstanceState.LOST)
    running = Counter(each.node_type for each in workers if each.state is InstanceState.RUNNING)
    reason = Reason(Code.OUTDATED, "it is idle, and its launch config has changed")
    for instance_id, node in snapshot.nodes_by_instance().items():
        if instance_id not in outdated or node.idle_since_s is None:
            continue
        instance = transaction.instances[instance_id]
        name = instance.node_type
        if name not in spec.node_types or transaction.is_backing_off(name):
            continue
        size = max(hosts[name], spec.node_types[name].min_workers)
        is_due = transaction.now_s > node.idle_since_s + min(
            OUTDATED_IDLE_S, spec.idle_timeout_of(name)
        )
        if is_due and (size - running[name]) * OUTDATED_ONE_IN < size:
            running[name] -= _drain_replica(transaction, spec, instance, Drain.IDLE, reason)


def _evict_surplus(transaction: Transaction, spec: ClusterSpec, deadline_s: float) -> None:
    workers = [
        i for i in transaction.instances.values() if not i.is_head and spec.manages(i.node_type)
    ]
    # A drain that failed can leave some hosts of these running.
    evicted = {i.replica: i for i in workers if i.drain is Drain.EVICT and i.state in _EVICTING}
    spared = [each for each in workers if each.replica not in evicted]
    staying = Counter(each.node_type for each in spared if each.state in STAYING)
    # Hosts that have yet to join are no cause to end work.
    running = Counter(each.node_type for each in spared if each.state is InstanceState.RUNNING)

    def is_over(counts: Counter[str], name: str, extra: int = 0) -> bool:
        known = spec.node_types.get(name)
        if known is not None and counts[name] + extra > known.max_workers:
            return True
        has_surplus = known is None or counts[name] + extra > known.min_workers
        return has_surplus and counts.total() + extra > spec.max_workers

    # The newest has the least work to lose.
    for worker in sorted(workers, key=lambda each: (-each.create_time_s, each.id)):
        instance, name = transaction.instances[worker.id], worker.node_type
        if instance.state is InstanceState.DRAINING and instance.drain is Drain.EVICT:
            if not is_over(staying, name, extra=spec.hosts_per_replica(name)):
                transaction.update(instance, drain=Drain.GRACEFUL, evict_time_s=None)
            elif transaction.now_s >= instance.eviction_due_s(spec.policy):
                transaction.move(instance, InstanceState.DELETING, instance.reason)
        elif instance.state is not InstanceState.RUNNING:
            continue
        elif instance.replica in evicted:
            is_wanted = is_over(staying, name, extra=spec.hosts_per_replica(name))
            if is_wanted and not instance.is_held(transaction.now_s):
                reason = evicted[instance.replica].reason
                transaction.move(instance, InstanceState.DRAIN_REQUESTED, reason, drain=Drain.EVICT)
        elif not is_over(running, name):
            transaction.update(instance, surplus_time_s=None)
        elif instance.surplus_time_s is None:
            transaction.update(instance, surplus_time_s=transaction.now_s)
        elif transaction.now_s >= instance.surplus_time_s + deadline_s:
            message = f"beyond a maximum for over_maximum_deadline_s, {duration(deadline_s)}"
            reason = Reason(Code.EVICTED, message)
            hosts = _drain_replica(transaction, spec, instance, Drain.EVICT, reason)
            running[name] -= hosts
            staying[name] -= hosts


def _drain_replica(
    transaction: Transaction, spec: ClusterSpec, instance: Instance, drain: Drain, reason: Reason
) -> int:
    """Returns the number of hosts that are to be drained: all of the replica's, or none."""
    hosts = [each for each in transaction.instances.values() if each.replica == instance.replica]
    if instance.is_head or not spec.manages(instance.node_type):
        return 0
    if any(
        each.state is not InstanceState.RUNNING or each.is_held(transaction.now_s) for each in hosts
    ):
        return 0
    if transaction.fleet().drains_allowed(spec.policy, transaction.now_s) < 1:
        return 0
    transaction.removal_times_s.append(transaction.now_s)
    for host in hosts:
        transaction.move(host, InstanceState.DRAIN_REQUESTED, reason, drain=drain, decision_id="")
    return len(hosts)
