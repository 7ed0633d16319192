"""Syncs the records with the provider's machines: binds new ones to launches, adopts the rest."""

from collections import defaultdict
from collections.abc import Mapping

from heliostat.lifecycle.transaction import FIRST_BACKOFF_S, MAX_BACKOFF_S, Transaction
from heliostat.model.fleet import AWAITING_A_HOST, BEING_DRAINED, STAYING, Instance, InstanceState
from heliostat.model.provider import Observation, ObservedInstance, Phase, WaitReason
from heliostat.model.reason import Code, Reason

_AWAITING_A_MACHINE = (InstanceState.REQUESTED, InstanceState.QUEUED)


def sync_provider(
    transaction: Transaction, observation: Observation, refusals: Mapping[str, str]
) -> None:
    listed = {machine.id for machine in observation.instances}
    launches: defaultdict[str, list[Instance]] = defaultdict(list)
    for instance in transaction.active():
        if instance.state in _AWAITING_A_MACHINE:
            launches[instance.node_type].append(instance)
        elif instance.has_machine and instance.id not in listed:
            _gone(transaction, instance, observation)
    for waiting in launches.values():
        # Popped from the end: accepted launches first, and the oldest of those.
        waiting.sort(key=lambda each: (_AWAITING_A_MACHINE.index(each.state), each.create_time_s))
        waiting.reverse()
    for machine in observation.instances:
        known = transaction.instances.get(machine.id) or _new(
            transaction, machine, launches[machine.node_type]
        )
        _sync(transaction, known, machine, refusals.get(machine.node_type))
    _keep_replicas_whole(transaction, observation)


def _keep_replicas_whole(transaction: Transaction, observation: Observation) -> None:
    """Deleting a cancelled host would take along one that stays, and the target would buy both."""
    phases = (Phase.PENDING, Phase.EXITED)
    without_ray = (m for m in observation.instances if m.replica_id and m.phase in phases)
    hosts = (transaction.instances[machine.id] for machine in without_ray)
    unjoined = (each for each in hosts if each.join_time_s is None)
    if cancelled := [each for each in unjoined if each.state is InstanceState.DELETING]:
        staying = {each.replica for each in transaction.active() if each.state in STAYING}
        reason = Reason(
            Code.ALLOCATED, "the launch goes on, since another host of its replica stays"
        )
        for instance in cancelled:
            if instance.replica in staying:
                transaction.move(instance, InstanceState.STARTING, reason)


def _gone(transaction: Transaction, instance: Instance, observation: Observation) -> None:
    reason = instance.reason
    if instance.state in STAYING:
        message = "the provider no longer lists the instance"
        if instance.join_time_s is None and instance.node_type in observation.refused:
            # The rest of its replica could not be made.
            message += f": {observation.delays[instance.node_type]}"
        reason = transaction.ended(instance, Reason(Code.DELETED_BY_OTHERS, message))
    transaction.move(instance, InstanceState.GONE, reason)


def _new(transaction: Transaction, machine: ObservedInstance, launches: list[Instance]) -> Instance:
    if (
        launches
        and machine.in_target
        and not machine.is_head
        and machine.phase is not Phase.DELETING
    ):
        launch = launches.pop()
        return transaction.move(
            launch,
            InstanceState.STARTING,
            Reason(Code.ALLOCATED, f"the provider created the instance for {launch.id}"),
            id=machine.id,
            replica_id=machine.replica_id,
            allocate_time_s=machine.create_time_s,
        )
    return transaction.add(
        Instance(
            id=machine.id,
            node_type=machine.node_type,
            state=InstanceState.STARTING,
            reason=Reason(
                Code.ADOPTED, "the instance exists, but Heliostat has no record of launching it"
            ),
            create_time_s=machine.create_time_s,
            state_time_s=transaction.now_s,
            allocate_time_s=machine.create_time_s,
            replica_id=machine.replica_id,
            is_head=machine.is_head,
        )
    )


def _sync(
    transaction: Transaction, instance: Instance, machine: ObservedInstance, refusal: str | None
) -> None:
    deleting = instance.state is InstanceState.DELETING
    if machine.phase is Phase.DELETING and not deleting:
        reason = Reason(Code.DELETED_BY_OTHERS, "the provider is deleting the instance")
        if instance.state in BEING_DRAINED or instance.state is InstanceState.STOPPED:
            reason = reason if machine.revocable and instance.leaves_slowly else instance.reason
        elif not machine.revocable:
            # KubeRay's operator may delete a pod that has crashed before we have seen the crash.
            detail = f": {machine.detail}" if machine.detail else ""
            reason = transaction.ended(instance, reason._replace(message=reason.message + detail))
        instance = transaction.move(instance, InstanceState.DELETING, reason)
    elif machine.phase is Phase.UP and deleting and instance.waiting_for_host:
        reason = Reason(Code.ALLOCATED, "the instance started before its launch could be cancelled")
        instance = transaction.move(instance, InstanceState.STARTING, reason)
    elif machine.phase is not Phase.DELETING and deleting:
        if refusal is not None and not instance.is_held(transaction.now_s):
            # Waiting as long as it has been failing doubles the wait each time.
            wait_s = min(
                max(transaction.now_s - instance.state_time_s, FIRST_BACKOFF_S), MAX_BACKOFF_S
            )
            instance = transaction.update(instance, keep_until_s=transaction.now_s + wait_s)
    elif machine.phase is Phase.EXITED and not deleting:
        instance = _exited(transaction, instance, machine)
    elif machine.gives_way and instance.can_be_cancelled:
        transaction.back_off(instance, machine.gives_way)
        reason = Reason(Code.IN_THE_WAY, machine.gives_way)
        instance = transaction.move(instance, InstanceState.DELETING, reason)
    if instance.hindrance in AWAITING_A_HOST and machine.hindrance not in AWAITING_A_HOST:
        now_s = transaction.now_s
        instance = transaction.update(instance, state_time_s=now_s, host_time_s=now_s)
    transaction.update(
        instance,
        ip=machine.ip or instance.ip,
        replica_id=machine.replica_id,
        provider_detail=machine.detail,
        waiting_for_host=machine.phase is Phase.PENDING,
        outdated=machine.outdated,
        hindrance=machine.hindrance,
        hindrance_time_s=_hindered_since(instance, machine, transaction.now_s),
    )


def _hindered_since(instance: Instance, machine: ObservedInstance, now_s: float) -> float | None:
    # It is one wait for a host, however often the provider's account of it changes. The time in a
    # queue is no part of it, since no host is sought for a gated pod.
    if machine.hindrance in AWAITING_A_HOST:
        if instance.is_gated and machine.hindrance is not WaitReason.GATED:
            return now_s
        is_same_wait = instance.hindrance in AWAITING_A_HOST
        return instance.hindrance_time_s if is_same_wait else instance.allocate_time_s
    return instance.hindrance_time_s if machine.hindrance is instance.hindrance else now_s


def _exited(transaction: Transaction, instance: Instance, machine: ObservedInstance) -> Instance:
    if instance.state is InstanceState.STOPPED:
        return transaction.update(instance, keep_until_s=None)
    if instance.state in BEING_DRAINED:
        reason = instance.reason
    else:
        message = ": ".join(filter(None, ["Ray has exited", machine.detail]))
        if instance.join_time_s is None:
            # Ray may never have started, as when the machine's set-up has failed.
            message = machine.detail or message
        reason = transaction.ended(instance, Reason(Code.NODE_DEAD, message))
    return transaction.move(instance, InstanceState.STOPPED, reason)
