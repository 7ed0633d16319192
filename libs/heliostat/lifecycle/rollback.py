"""Take back the decisions that a pause, a restart or another writer kept from being carried out."""

from collections.abc import Set

from heliostat.lifecycle.drains import RETRY_DRAIN_AFTER_S
from heliostat.lifecycle.transaction import FleetUpdate, Transaction
from heliostat.model.fleet import Drain, Fleet, Instance, InstanceState
from heliostat.model.provider import Observation, Phase
from heliostat.model.reason import Code, Reason

_RESUMES = "Heliostat stopped acting before it had carried out this decision, and will plan again"


def withdraw(
    fleet: Fleet, observation: Observation, being_asked: Set[tuple[str, str]], now_s: float
) -> FleetUpdate:
    """`fleet` must be in sync with `observation`. Sync it again to adopt what this drops.

    Ray is being asked to drain the replicas in `being_asked`, so its answer decides those. The
    deletion of a dead machine stands, since its cause cannot pass. So does the deadline of an
    eviction, which Ray already has.
    """
    transaction = Transaction(fleet, now_s)
    phases = {machine.id: machine.phase for machine in observation.instances}
    reason = Reason(Code.WITHDRAWN, _RESUMES)
    for instance in fleet.instances.unsettled.values():
        state, phase = instance.state, phases.get(instance.id)
        if state is InstanceState.QUEUED:
            transaction.move(instance, InstanceState.GONE, reason)
        elif state is InstanceState.DRAIN_REQUESTED and instance.replica not in being_asked:
            _drop_drain(transaction, instance, reason)
        elif state is not InstanceState.DELETING or instance.reason.code == Code.LAUNCH_FAILED:
            continue
        elif not instance.has_machine:
            transaction.move(instance, InstanceState.GONE, reason)
        elif phase is Phase.PENDING and instance.join_time_s is None:
            transaction.move(instance, InstanceState.STARTING, reason)
        elif phase is Phase.UP and instance.drain is Drain.EVICT:
            transaction.move(instance, InstanceState.DRAINING, instance.reason)
    return transaction.finish()


def resume(fleet: Fleet, now_s: float) -> FleetUpdate:
    """Drop what an earlier run decided but never carried out, since its cause may have passed.

    This comes after the first observation, which has shown what the provider did accept.
    """
    transaction = Transaction(fleet, now_s)
    message = "Heliostat restarted before it had carried out this decision, and will plan again"
    for instance in fleet.instances.unsettled.values():
        if instance.state is InstanceState.QUEUED:
            transaction.move(instance, InstanceState.GONE, Reason(Code.LAUNCH_DROPPED, message))
        elif instance.state is InstanceState.DRAIN_REQUESTED:
            _drop_drain(transaction, instance, Reason(Code.DRAIN_FAILED, message))
    return transaction.finish()


def _drop_drain(transaction: Transaction, instance: Instance, reason: Reason) -> None:
    """An eviction may have reached Ray. No second deadline is set until a snapshot has shown it."""
    keep_until_s = (
        None if instance.evict_time_s is None else transaction.now_s + RETRY_DRAIN_AFTER_S
    )
    transaction.move(instance, InstanceState.RUNNING, reason, keep_until_s=keep_until_s)
