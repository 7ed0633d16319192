"""Records a plan, after checking it against the limits and the safety rules whoever made it."""

import hashlib
import math
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from heliostat.errors import (
    HeliostatError,
    InvalidInputError,
    NotFoundError,
    RefusedError,
    StaleError,
)
from heliostat.lifecycle.transaction import FleetUpdate, Transaction
from heliostat.model.fleet import (
    BEING_DRAINED,
    CAPACITY_RETRY_S,
    ON_THE_WAY,
    SERVING,
    SHORTAGE_RETRY_S,
    STAND_IN_PREFIX,
    STAYING,
    Drain,
    Fleet,
    Instance,
    InstanceState,
)
from heliostat.model.group_sizes import marks_for, without_a_host
from heliostat.model.plan import Launch, Removal
from heliostat.model.prices import PRICE_SLACK, prices_of
from heliostat.model.provider import Capabilities, WaitReason
from heliostat.model.reason import counted, duration
from heliostat.model.snapshot import NodeStatus, Snapshot
from heliostat.model.spec import MAX_HOSTS_PER_PLAN, ClusterSpec


@dataclass(frozen=True, slots=True)
class Order:
    """The part of a plan that changes something."""

    decision_id: str
    cluster_id: str = ""
    launches: tuple[Launch, ...] = ()
    removals: tuple[Removal, ...] = ()
    traceparent: str = ""
    group_sizes: Mapping[str, tuple[int, ...]] = field(default_factory=dict)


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
    for removal in {each.instance_id: each for each in order.removals}.values():
        if state := _state_after(fleet, spec, _trusted(snapshot, order), removal, now_s):
            _remove(transaction, spec, removal, state, order)
    removed = transaction.moves
    _launch(transaction, spec, order)
    for name in filter(order.group_sizes.__contains__, spec.node_types):
        sizes, waiting = order.group_sizes[name], without_a_host(transaction.active(), name)
        for instance, mark in zip(waiting, marks_for(sizes, len(waiting)), strict=True):
            transaction.update(instance, group_size=mark)
    drained = {after.replica for _, after in removed if after.state in BEING_DRAINED}
    if len(drained) > (allowed := max(fleet.drains_allowed(spec.policy, now_s), 0)):
        raise RefusedError(
            f"the plan would drain {counted(len(drained), 'replica')}, and max_concurrent_drains "
            f"and max_removals_per_minute allow {allowed} more"
        )
    transaction.removal_times_s += [now_s] * len(drained)
    _check_removals(transaction, spec, [each.after for each in removed], fleet)
    return transaction.finish()


def admit_what_is_allowed(
    fleet: Fleet,
    spec: ClusterSpec,
    capabilities: Capabilities,
    snapshot: Snapshot | None,
    order: Order,
    now_s: float,
) -> tuple[FleetUpdate, Order]:
    """Record `order` less the removals that are no longer allowed, and return what was recorded.

    One node that has turned busy since the plan was made then holds up no other removal. If the
    launches needed that node's place, they are left out too. If nothing is left, it raises.
    """
    refused: dict[object, HeliostatError] = {}

    def replica_of(removal: Removal) -> object:
        instance = fleet.instances.get(removal.instance_id)
        return instance.replica if instance else removal.instance_id

    for removal in order.removals:
        try:
            _state_after(fleet, spec, _trusted(snapshot, order), removal, now_s)
        except (RefusedError, NotFoundError, StaleError) as error:
            refused[replica_of(removal)] = error
    order = replace(
        order, removals=tuple(x for x in order.removals if replica_of(x) not in refused)
    )
    if refused and not (order.launches or order.removals):
        raise next(iter(refused.values()))
    try:
        return admit(fleet, spec, capabilities, snapshot, order, now_s), order
    except RefusedError:
        if not (order.launches and order.removals):
            raise
    # A node may have been closed only for a launch that was to take its place.
    removals = tuple(each for each in order.removals if each.drain is not Drain.CLOSE)
    order = (
        replace(order, launches=(), removals=removals) if refused else replace(order, removals=())
    )
    return admit(fleet, spec, capabilities, snapshot, order, now_s), order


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


def _state_after(
    fleet: Fleet, spec: ClusterSpec, snapshot: Snapshot, removal: Removal, now_s: float
) -> InstanceState | None:
    """The state that the removal leads to, or None if the instance is leaving anyway."""
    instance_id = removal.instance_id
    instance, node = fleet.instances.get(instance_id), snapshot.nodes.by_instance.get(instance_id)
    if instance is None and instance_id.startswith(STAND_IN_PREFIX):
        raise StaleError(f"{instance_id} has got a machine or has been dropped; plan again")
    if instance is None:
        raise NotFoundError(f"there is no instance {instance_id!r}")
    if instance.is_head or (node is not None and node.is_head):
        raise RefusedError(f"{instance_id} is the head, which is never removed")
    if not spec.manages(instance.node_type):
        raise RefusedError(f"{instance_id} is left alone: its group is faulty or gone")
    if instance.state not in STAYING:
        return None
    if instance.hindrance is WaitReason.UNDELETABLE:
        raise RefusedError(f"{instance_id} is left alone: {instance.provider_detail}")
    if instance.can_be_cancelled and (node is None or node.status is NodeStatus.DEAD):
        return InstanceState.DELETING
    if instance.state is not InstanceState.RUNNING or node is None:
        raise RefusedError(
            f"{instance_id} is {instance.state.name}: Ray may be running on it, but it has no "
            "node that could be drained"
        )
    if refusal := _why_not_drained(spec, snapshot, instance, removal.drain, now_s):
        raise RefusedError(f"{instance_id} {refusal}")
    return InstanceState.DRAIN_REQUESTED


def _why_not_drained(
    spec: ClusterSpec, snapshot: Snapshot, instance: Instance, drain: Drain, now_s: float
) -> str | None:
    """A node cannot refuse any drain but the first kind, so each other kind needs its cause."""
    node = snapshot.nodes.by_instance[instance.id]
    if drain is Drain.IDLE and node.status is not NodeStatus.IDLE:
        return "is not idle"
    if drain is Drain.GRACEFUL and now_s < instance.unready_too_long_s(spec.policy):
        return "has not been unready for not_ready_grace_s"
    if drain is Drain.EVICT and now_s < instance.surplus_too_long_s(spec.policy):
        return "has not been beyond a maximum for over_maximum_deadline_s"
    if drain is Drain.CLOSE and not spec.policy.close_busy_nodes:
        return "is not closed, since close_busy_nodes is off"
    if drain is Drain.CLOSE and (
        instance.replica_id or not (snapshot.can_be_closed(node) or snapshot.can_be_emptied(node))
    ):
        return "may hold more than plain tasks or movable Serve replicas, so it is not closed"
    if spec.traits.removes_by_count and not (spec.may_remove_nodes and drain is Drain.IDLE):
        return (
            "stays: the provider chooses which node goes, and the policy does not set "
            "shrink_without_drain"
        )
    return f"is left alone for now: {instance.reason.message}" if instance.is_held(now_s) else None


def _remove(
    transaction: Transaction,
    spec: ClusterSpec,
    removal: Removal,
    state: InstanceState,
    order: Order,
) -> None:
    instance, now_s = transaction.instances[removal.instance_id], transaction.now_s
    if now_s >= instance.stall_time_s(spec.policy) and not instance.is_gated:
        waited = duration(now_s - (instance.hindrance_time_s or now_s))
        cause = instance.provider_detail or "the provider gives no cause"
        message = f"the launch was cancelled after {waited}: {cause}"
        retry_s = spec.policy.capacity_retry_s
        if instance.hindrance is WaitReason.CRASH_LOOP:
            transaction.back_off(instance, message)
        elif instance.hindrance is WaitReason.NO_CAPACITY and retry_s is None:
            transaction.back_off(instance, message, SHORTAGE_RETRY_S, doubles=False)
        else:
            transaction.back_off(instance, message, retry_s or CAPACITY_RETRY_S)
    transaction.move(
        instance,
        state,
        removal.reason,
        drain=removal.drain if state in BEING_DRAINED else instance.drain,
        decision_id=order.decision_id,
        traceparent=order.traceparent,
    )


def _check_removals(
    transaction: Transaction, spec: ClusterSpec, removed: list[Instance], before: Fleet
) -> None:
    instances = transaction.instances
    for replica in dict.fromkeys(each.replica for each in removed):
        for host in instances.hosts_of(replica):
            if host.state in STAYING:
                raise RefusedError(
                    f"the hosts of replica {host.replica_id} go together, "
                    f"but the plan leaves out {host.id}"
                )
    # A broken replica and a node that is not ready are of no use to a minimum.
    broken, serving = before.broken_replicas(transaction.now_s), instances.workers(SERVING)
    useful = (x for x in removed if x.replica not in broken and x.drain is not Drain.GRACEFUL)
    for name in sorted({each.node_type for each in useful} & spec.node_types.keys()):
        if serving[name] < (least := spec.node_types[name].min_workers):
            raise RefusedError(f"the plan would leave {name} below its minimum of {least}")


def _launch(transaction: Transaction, spec: ClusterSpec, order: Order) -> None:
    staying = spec.under_limits(transaction.instances.workers(STAYING))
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
        for each in transaction.active()
        if transaction.now_s >= each.stall_time_s(spec.policy)
    }
    paid = after - Counter(
        i.node_type for i in transaction.active() if i.state in ON_THE_WAY and i.replica in stalled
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
