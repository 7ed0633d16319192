"""What a drain, and Ray's answer to it, mean for an instance."""

from heliostat.lifecycle.transaction import FleetUpdate, Transaction
from heliostat.model.fleet import Drain, Fleet, Instance, InstanceState
from heliostat.model.reason import Code, Reason
from heliostat.model.spec import Policy

# The snapshot that showed the node idle has been replaced long before this is over.
RETRY_DRAIN_AFTER_S = 10.0

_MAY_HOLD_THE_DEADLINE = (InstanceState.DRAINING, InstanceState.STOPPED)


def drains_due(fleet: Fleet) -> list[list[Instance]]:
    """The instances to drain, by replica."""
    replicas: dict[tuple[str, str], list[Instance]] = {}
    for instance in fleet.instances.unsettled.values():
        if instance.state is InstanceState.DRAIN_REQUESTED:
            replicas.setdefault(instance.replica, []).append(instance)
    return list(replicas.values())


def drain_begins(fleet: Fleet, instance_id: str, policy: Policy, now_s: float) -> FleetUpdate:
    """Record an eviction's deadline before Ray is told, so that it outlasts a restart.

    A node keeps the first deadline that it is given, so ours never moves once it drains. The hosts
    of a replica are deleted together, and so share one.
    """
    transaction, asked = Transaction(fleet, now_s), fleet.instances[instance_id]
    if asked.drain is not Drain.EVICT:
        return transaction.finish()
    promised = (
        each.evict_time_s or 0.0
        for each in fleet.instances.hosts_of(asked.replica)
        if each.state in _MAY_HOLD_THE_DEADLINE
    )
    if (deadline_s := max(promised, default=0.0)) <= now_s:
        # Ray takes whole milliseconds.
        deadline_s = round(now_s + policy.node_grace_s, 3)
    transaction.update(asked, evict_time_s=deadline_s)
    return transaction.finish()


def drain_answered(
    fleet: Fleet, instance_id: str, refusal: str | None, now_s: float
) -> FleetUpdate:
    """`refusal` is None when Ray accepted. No answer is a refusal.

    A refusal also keeps the replica's hosts that have not been asked yet.
    """
    transaction = Transaction(fleet, now_s)
    asked = fleet.instances.get(instance_id)
    if asked is None or asked.state is not InstanceState.DRAIN_REQUESTED:
        return transaction.finish()
    if refusal is None:
        transaction.move(asked, InstanceState.DRAINING, asked.reason)
        return transaction.finish()
    reason = Reason(Code.DRAIN_FAILED, refusal)
    for host in fleet.instances.hosts_of(asked.replica):
        if host.state is InstanceState.DRAIN_REQUESTED:
            transaction.move(
                host, InstanceState.RUNNING, reason, keep_until_s=now_s + RETRY_DRAIN_AFTER_S
            )
    return transaction.finish()
