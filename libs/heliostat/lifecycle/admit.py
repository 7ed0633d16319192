"""Record a plan, after checking it against the limits and the safety rules whoever made it."""

import hashlib
import math
from collections import Counter
from dataclasses import dataclass

from heliostat.errors import InvalidInputError, NotFoundError, RefusedError, StaleError
from heliostat.lifecycle.transaction import FleetUpdate, Transaction
from heliostat.model.fleet import (
    ON_THE_WAY,
    SERVING,
    STAND_IN_PREFIX,
    STAYING,
    Fleet,
    Instance,
    InstanceState,
)
from heliostat.model.plan import Launch
from heliostat.model.prices import PRICE_SLACK, prices_of
from heliostat.model.provider import Capabilities, WaitReason
from heliostat.model.reason import Reason, counted, duration
from heliostat.model.snapshot import Node, NodeStatus, Snapshot
from heliostat.model.spec import MAX_HOSTS_PER_PLAN, ClusterSpec


@dataclass(frozen=True, slots=True)
class Order:
    """The part of a plan that changes something."""

    decision_id: str
    cluster_id: str = ""
    launches: tuple[Launch, ...] = ()
    removals: tuple[tuple[str, Reason], ...] = ()
    traceparent: str = ""


def admit(
    fleet: Fleet,
    spec: ClusterSpec,
    capabilities: Capabilities,
    snapshot: Snapshot | None,
    order: Order,
    now_s: float,
) -> FleetUpdate:
    """Record all of `order`, or raise and record none of it."""
    transaction = Transaction(fleet, now_s)
    can_remove = capabilities.remove or capabilities.shrink
    if (order.launches and not capabilities.launch) or (order.removals and not can_remove):
        raise RefusedError(f"the {spec.provider_type} provider cannot make this change")
    for launch in () if capabilities.multi_host else order.launches:
        if spec.hosts_per_replica(launch.node_type) > 1:
            raise RefusedError(
                f"the {spec.provider_type} provider cannot launch {launch.node_type}, "
                "whose replicas have several hosts"
            )
    if order.removals:
        nodes = _trusted(snapshot, order).nodes_by_instance()
        for instance_id, reason in dict(order.removals).items():
            instance = _removable(transaction, spec, instance_id)
            _remove(transaction, spec, instance, nodes.get(instance_id), reason, order)
    _launch(transaction, spec, order)
    removed = [move.before for move in transaction.moves if move.before is not None]
    drained = {each.replica for each in removed if each.state is InstanceState.RUNNING}
    if len(drained) > (allowed := max(fleet.drains_allowed(spec.policy, now_s), 0)):
        raise RefusedError(
            f"the plan would drain {counted(len(drained), 'replica')}, and max_concurrent_drains "
            f"and max_removals_per_minute allow {allowed} more"
        )
    transaction.removal_times_s += [now_s] * len(drained)
    _check_removals(transaction.fleet(), spec, removed, fleet.broken_replicas(now_s))
    return transaction.finish()


def _trusted(snapshot: Snapshot | None, order: Order) -> Snapshot:
    if snapshot is None or snapshot.stale:
        raise RefusedError("nothing is removed while there is no fresh snapshot of the cluster")
    if not order.cluster_id:
        raise InvalidInputError("a plan with removals needs the cluster_id of its snapshot")
    if order.cluster_id != snapshot.cluster_id:
        raise StaleError(
            "the plan was made for another cluster; read a new snapshot and plan again"
        )
    return snapshot


def _removable(transaction: Transaction, spec: ClusterSpec, instance_id: str) -> Instance:
    instance = transaction.instances.get(instance_id)
    if instance is not None and not instance.is_head and not spec.manages(instance.node_type):
        raise RefusedError(f"{instance_id} is left alone: {instance.node_type} is no sound group")
    if instance is not None:
        return instance
    if instance_id.startswith(STAND_IN_PREFIX):
        raise StaleError(f"{instance_id} has got a machine or has been dropped; plan again")
    raise NotFoundError(f"there is no instance {instance_id!r}")


def _remove(
    transaction: Transaction,
    spec: ClusterSpec,
    instance: Instance,
    node: Node | None,
    reason: Reason,
    order: Order,
) -> None:
    if instance.is_head or (node is not None and node.is_head):
        raise RefusedError(f"{instance.id} is the head, which is never removed")
    if instance.state not in STAYING:
        return
    if instance.can_be_cancelled and (node is None or node.status is NodeStatus.DEAD):
        state = InstanceState.DELETING
        if transaction.now_s >= instance.stall_time_s(spec.policy):
            waited = duration(transaction.now_s - (instance.hindrance_time_s or transaction.now_s))
            cause = instance.provider_detail or "the provider gives no cause"
            message = f"withdrawn after {waited}: {cause}"
            has_waited = instance.hindrance is not WaitReason.CRASH_LOOP
            transaction.back_off(instance, message, spec.policy.capacity_retry_s * has_waited)
    elif instance.state is not InstanceState.RUNNING or node is None:
        raise RefusedError(
            f"{instance.id} is {instance.state.name}: Ray may be running on it, but it has no "
            "node that could be drained"
        )
    elif node.status is not NodeStatus.IDLE:
        raise RefusedError(f"{instance.id} is not idle")
    elif not spec.may_remove_nodes:
        raise RefusedError(
            f"{instance.id} stays: the provider chooses which node goes, and the policy does not "
            "set shrink_without_drain"
        )
    elif instance.is_held(transaction.now_s):
        raise RefusedError(f"{instance.id} is left alone for now: {instance.reason.message}")
    else:
        state = InstanceState.DRAIN_REQUESTED
    transaction.move(
        instance, state, reason, decision_id=order.decision_id, traceparent=order.traceparent
    )


def _check_removals(
    fleet: Fleet, spec: ClusterSpec, removed: list[Instance], broken: set[tuple[str, str]]
) -> None:
    replicas = {instance.replica for instance in removed}
    workers = [instance for instance in fleet.instances.values() if not instance.is_head]
    for instance in workers:
        if instance.state in STAYING and instance.replica in replicas:
            raise RefusedError(
                f"the hosts of replica {instance.replica_id} go together, "
                f"but the plan leaves out {instance.id}"
            )
    serving = Counter(instance.node_type for instance in workers if instance.state in SERVING)
    for name in sorted({name for name, _ in replicas - broken} & spec.node_types.keys()):
        if serving[name] < (least := spec.node_types[name].min_workers):
            raise RefusedError(f"the plan would leave {name} below its minimum of {least}")


def _launch(transaction: Transaction, spec: ClusterSpec, order: Order) -> None:
    staying = Counter(
        instance.node_type
        for instance in transaction.instances.values()
        if instance.state in STAYING and not instance.is_head and spec.manages(instance.node_type)
    )
    for launch in order.launches:
        staying[launch.node_type] += launch.hosts
        _check_launch(transaction, spec, launch, staying)
    _check_spending(transaction, spec, order, staying)
    if sum(launch.hosts for launch in order.launches) > MAX_HOSTS_PER_PLAN:
        raise InvalidInputError(f"one plan can launch at most {MAX_HOSTS_PER_PLAN:,} hosts")
    digest = hashlib.sha256(order.decision_id.encode()).hexdigest()[:10]
    for position, launch in enumerate(order.launches):
        node_type = spec.node_types[launch.node_type]
        size = node_type.hosts_per_replica
        stem = f"{STAND_IN_PREFIX}{digest}-{position}"
        for host in range(launch.hosts):
            transaction.add(
                Instance(
                    id=f"{stem}-{host}",
                    node_type=launch.node_type,
                    state=InstanceState.QUEUED,
                    reason=launch.reason,
                    create_time_s=transaction.now_s,
                    state_time_s=transaction.now_s,
                    replica_id=f"{stem}-r{host // size}" if size > 1 else "",
                    decision_id=order.decision_id,
                    traceparent=order.traceparent,
                    resources=node_type.resources,
                    labels=node_type.labels,
                )
            )


def _check_launch(
    transaction: Transaction, spec: ClusterSpec, launch: Launch, after: Counter[str]
) -> None:
    name = launch.node_type
    node_type = spec.node_types.get(name)
    if node_type is None:
        raise NotFoundError(
            f"there is no node type {name!r}; there are: {', '.join(spec.node_types)}"
        )
    if launch.hosts <= 0 or launch.hosts % node_type.hosts_per_replica:
        raise InvalidInputError(
            f"the launch of {name} asks for {launch.hosts} hosts; it must be a positive multiple "
            f"of {node_type.hosts_per_replica}"
        )
    if after[name] > node_type.max_workers:
        raise RefusedError(
            f"the plan would bring {name} to {after[name]}, above its maximum of "
            f"{node_type.max_workers}"
        )
    if after.total() > spec.max_workers:
        raise RefusedError(
            f"the plan would bring the cluster to {counted(after.total(), 'worker')}, above its "
            f"maximum of {spec.max_workers}"
        )
    backoff = transaction.backoffs.get(name)
    if backoff is not None and transaction.is_backing_off(name) and not backoff.last_resort:
        wait = duration(backoff.retry_time_s - transaction.now_s)
        raise RefusedError(f"{name} is not launched for another {wait}: {backoff.message}")


def _check_spending(
    transaction: Transaction, spec: ClusterSpec, order: Order, after: Counter[str]
) -> None:
    """Only launches that cost nothing, or do no more than meet a minimum, may pass the cap."""
    cap = spec.policy.max_price_per_hour
    if cap is None:
        return
    per_host = prices_of(spec).per_host
    # A stalled launch for a minimum cannot be withdrawn, and must not use up the fall-back's money.
    stalled = {
        each.replica
        for each in transaction.instances.values()
        if transaction.now_s >= each.stall_time_s(spec.policy)
    }
    paid = after - Counter(
        i.node_type
        for i in transaction.instances.values()
        if i.state in ON_THE_WAY and i.replica in stalled
    )
    spending = math.fsum(per_host.get(name, 0) * hosts for name, hosts in paid.items())
    launched = (spec.node_types[launch.node_type] for launch in order.launches)
    if spending > cap + PRICE_SLACK * (2 + cap) and any(
        per_host[each.name] and after[each.name] >= each.min_workers + each.hosts_per_replica
        for each in launched
    ):
        raise RefusedError(
            f"the plan would bring the workers to {spending:,.2f} an hour, above "
            f"max_price_per_hour of {cap:,.2f}"
        )
