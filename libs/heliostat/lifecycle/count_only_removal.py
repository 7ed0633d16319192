"""Removals at a provider that is told only how many instances go, and itself picks which.

No drain can steer that choice, so none is sent. A removal stays DRAIN_REQUESTED until the provider
takes it, and is called off as soon as any node of its group holds work.
"""

from collections import Counter

from heliostat.lifecycle.transaction import Transaction
from heliostat.model.fleet import Instance, InstanceState
from heliostat.model.provider import Observation, Phase
from heliostat.model.reason import Code, Reason
from heliostat.model.snapshot import NodeStatus, Snapshot

RETRY_AFTER_S = 60.0


def sync_provider_choice(transaction: Transaction, observation: Observation) -> None:
    """Where another instance went than the one that we named, that is no loss."""
    phases = {machine.id: machine.phase for machine in observation.instances}
    up = Counter(
        m.node_type for m in observation.instances if m.phase is Phase.UP and not m.is_head
    )

    def is_spared(instance: Instance) -> bool:
        if phases.get(instance.id) is not Phase.UP:
            return False
        # A shrink can be over before we have seen it begin, as after a restart.
        has_shrunk = up[instance.node_type] >= observation.targets.get(instance.node_type, 0)
        is_waiting = instance.state is InstanceState.DRAIN_REQUESTED
        return instance.state is InstanceState.DELETING or (is_waiting and has_shrunk)

    instances = list(transaction.instances.values())
    spared = [each for each in instances if is_spared(each)]
    for instance in instances:
        if instance.state is not InstanceState.RUNNING or instance.id in phases:
            continue
        if named := next((x for x in spared if x.node_type == instance.node_type), None):
            spared.remove(named)
            message = (
                f"the provider removed this node instead of {named.id}: {named.reason.message}"
            )
            transaction.move(instance, InstanceState.GONE, named.reason._replace(message=message))
            stays = Reason(Code.JOINED, f"the provider removed {instance.id} instead of this node")
            transaction.move(named, InstanceState.RUNNING, stays)


def may_have_been_chosen(transaction: Transaction, instance: Instance) -> bool:
    """Its group is shrinking, so the provider's next list will explain why its node is dead."""
    return instance.state is InstanceState.RUNNING and any(
        each.node_type == instance.node_type and each.state is InstanceState.DELETING
        for each in transaction.instances.values()
    )


def call_off(transaction: Transaction, observation: Observation, snapshot: Snapshot | None) -> None:
    instances = list(transaction.instances.values())
    going = {each.node_type for each in instances if each.state is InstanceState.DRAIN_REQUESTED}
    if not going:
        return
    nodes = snapshot.nodes if snapshot is not None and not snapshot.stale else ()
    idle = {node.instance_id for node in nodes if node.status is NodeStatus.IDLE}
    # A queued launch is not idle either: the group is wanted again.
    in_use = {each.node_type for each in instances if each.id not in idle}
    in_use |= {n for n in going if observation.minimums.get(n, 0) >= observation.targets.get(n, 0)}
    reason = Reason(Code.DRAIN_FAILED, "the pool cannot shrink: one of its nodes is needed")
    for instance in instances:
        if instance.node_type not in going & in_use:
            continue
        if instance.state is InstanceState.DRAIN_REQUESTED:
            keep_until_s = transaction.now_s + RETRY_AFTER_S
            transaction.move(instance, InstanceState.RUNNING, reason, keep_until_s=keep_until_s)
        elif instance.state is InstanceState.QUEUED:
            dropped = Reason(
                Code.LAUNCH_DROPPED,
                "the pool's shrink was called off, so the launch is planned again",
            )
            transaction.move(instance, InstanceState.GONE, dropped)
