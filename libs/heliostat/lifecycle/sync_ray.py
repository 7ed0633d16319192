"""Syncs the records with Ray's nodes, and releases machines whose nodes are seen to be dead.

A machine whose node never joins is ended after `start_timeout_s`, and that leaves one window open.
Ray cannot turn a node away before it has registered: a drain of an unknown id is accepted and
forgotten. So a node that joins between the last read of the GCS and the deletion loses the work
that it took. Never ending such a machine would leak every one that hangs.
"""

from collections.abc import Mapping

from heliostat.lifecycle.count_only_removal import may_have_been_chosen
from heliostat.lifecycle.transaction import TRIAL_S, Transaction
from heliostat.model.fleet import (
    AWAITING_A_HOST,
    BEING_DRAINED,
    STAYING,
    Backoff,
    Drain,
    Instance,
    InstanceState,
)
from heliostat.model.learnt import note_node
from heliostat.model.provider import Capabilities, Observation, ObservedInstance, Phase
from heliostat.model.reason import Code, Reason, duration
from heliostat.model.snapshot import Node, NodeStatus, Snapshot
from heliostat.model.spec import ClusterSpec
from heliostat.model.undersized import note_size

# A snapshot can lag an accepted drain by this long before we conclude that it did not take.
DRAIN_SHOWS_WITHIN_S = 10.0


def sync_ray(
    transaction: Transaction,
    spec: ClusterSpec,
    capabilities: Capabilities,
    observation: Observation,
    snapshot: Snapshot,
) -> None:
    nodes = snapshot.nodes.by_instance
    is_new_head = has_a_new_head(transaction.instances, observation, nodes)
    for machine in observation.instances:
        # Ray takes a while to notice these, and its word must not bring them back.
        if machine.phase in (Phase.EXITED, Phase.DELETING):
            continue
        instance, node = transaction.instances[machine.id], nodes.get(machine.id)
        if node is None or _is_an_earlier_node(node, instance, machine, snapshot):
            _without_node(
                transaction, spec, instance, machine, snapshot, capabilities.remove_unseen
            )
        elif node.status is NodeStatus.DEAD:
            if not (spec.traits.removes_by_count and may_have_been_chosen(transaction, instance)):
                _with_dead_node(transaction, spec, instance)
        else:
            _learn_from(transaction, spec, instance, machine, node)
            _with_live_node(transaction, instance, node, snapshot.time_s)
        if is_new_head:
            _await_unlisted_node(transaction, spec, transaction.instances[machine.id], machine)
    if capabilities.restart:
        _restart_stopped_hosts(transaction, observation, nodes)
    if capabilities.remove:
        _release_stopped(transaction, spec, nodes)


def has_a_new_head(
    instances: Mapping[str, Instance], observation: Observation, nodes: Mapping[str, Node]
) -> bool:
    """True in one pass after the head has restarted, and in the first pass without a journal."""
    return any(
        node.status is not NodeStatus.DEAD and node.id != instances[machine.id].node_id
        for machine in observation.instances
        if machine.is_head and machine.phase is Phase.UP and (node := nodes.get(machine.id))
    )


def _await_unlisted_node(
    transaction: Transaction, spec: ClusterSpec, instance: Instance, machine: ObservedInstance
) -> None:
    """Ray may run on it, as a node that we never saw and the new head has yet to list."""
    may_have_restarted = (
        instance.state is InstanceState.STOPPED and instance.keep_until_s is not None
    )
    may_have_joined = machine.phase is Phase.UP and (
        instance.join_time_s is None or instance.is_restarting
    )
    if may_have_restarted or may_have_joined:
        until_s = max(instance.keep_until_s or 0.0, transaction.now_s + spec.policy.start_timeout_s)
        transaction.update(instance, keep_until_s=until_s)


def _is_an_earlier_node(
    node: Node, instance: Instance, machine: ObservedInstance, snapshot: Snapshot
) -> bool:
    if node.status is not NodeStatus.DEAD:
        return False
    if instance.is_restarting or instance.node_id == node.id:
        return instance.is_restarting
    if not instance.node_id:
        return machine.setting_up
    # After a restart of the head, a machine's dead nodes are listed before its live one is.
    return instance.node_id not in snapshot.nodes.by_id


def _learn_from(
    transaction: Transaction,
    spec: ClusterSpec,
    instance: Instance,
    machine: ObservedInstance,
    node: Node,
) -> None:
    """A node counts once, when it joins or when nothing is known of its type."""
    note_size(transaction.shortfalls, spec, instance, node, transaction.now_s)
    node_type, known = spec.node_types.get(instance.node_type), transaction.learnt
    is_news = instance.node_id != node.id or instance.resources or instance.node_type not in known
    if node_type and is_news and not machine.outdated:
        made_s = instance.create_time_s if instance.decision_id else machine.create_time_s
        note_node(known, node_type, node, made_s)


def _with_live_node(
    transaction: Transaction, instance: Instance, node: Node, seen_s: float
) -> None:
    same_node = instance.node_id == node.id
    backoff = transaction.backoffs.get(instance.node_type)
    if backoff and _has_proved_itself(instance, backoff, transaction.now_s):
        del transaction.backoffs[instance.node_type]
    facts: dict[str, object] = {
        "node_id": node.id,
        # A node can be listed a moment before its resources are.
        "resources": {} if node.total else instance.resources,
        "labels": {},
        "ip": instance.ip or node.ip,
        "is_head": instance.is_head or node.is_head,
        "join_time_s": transaction.now_s if instance.join_time_s is None else instance.join_time_s,
    }
    state, reason = InstanceState.RUNNING, Reason(Code.JOINED, "Ray lists the node as alive")
    if not same_node:
        facts["evict_time_s"] = None
    if node.status is NodeStatus.DRAINING:
        state, reason = InstanceState.DRAINING, instance.reason
        if instance.state is InstanceState.DELETING and instance.drain is Drain.EVICT:
            return
        if instance.state not in BEING_DRAINED and same_node and instance.evict_time_s is not None:
            reason = Reason(Code.EVICTED, "Ray is draining the node for an earlier eviction")
            facts["drain"] = Drain.EVICT
        elif instance.state not in BEING_DRAINED or _is_eviction_unsent(instance):
            reason = Reason(Code.DRAINED_BY_OTHERS, "someone else asked Ray to drain the node")
            facts["drain"] = Drain.GRACEFUL
    elif instance.state in BEING_DRAINED and same_node:
        awaited = instance.state is InstanceState.DRAIN_REQUESTED
        if awaited or seen_s < instance.state_time_s + DRAIN_SHOWS_WITHIN_S:
            return
        reason = Reason(Code.DRAIN_FAILED, "the node accepted the drain but is still running")
    if state is InstanceState.RUNNING and not instance.is_held(seen_s):
        # If an eviction was sent, it has not reached this node.
        facts["evict_time_s"] = None
    if instance.state is state:
        transaction.update(instance, **facts)
    else:
        transaction.move(instance, state, reason, **facts)


def _is_eviction_unsent(instance: Instance) -> bool:
    is_asked_for = instance.state is InstanceState.DRAIN_REQUESTED and instance.drain is Drain.EVICT
    return is_asked_for and instance.evict_time_s is None


def _has_proved_itself(instance: Instance, backoff: Backoff, now_s: float) -> bool:
    if backoff.last_resort and instance.join_time_s is None:
        return instance.create_time_s > backoff.fail_time_s
    joined_s = now_s if instance.join_time_s is None else instance.join_time_s
    return instance.create_time_s > backoff.fail_time_s and now_s >= joined_s + TRIAL_S


def _with_dead_node(transaction: Transaction, spec: ClusterSpec, instance: Instance) -> None:
    if instance.state in BEING_DRAINED:
        transaction.move(instance, InstanceState.STOPPED, instance.reason)
    elif instance.state not in (InstanceState.STOPPED, InstanceState.DELETING):
        # Nobody asked it to stop, so something may be about to start Ray on it again.
        keep_until_s = transaction.now_s + spec.policy.node_grace_s
        reason = transaction.ended(instance, Reason(Code.NODE_DEAD, "Ray lists the node as dead"))
        transaction.move(instance, InstanceState.STOPPED, reason, keep_until_s=keep_until_s)


def _without_node(
    transaction: Transaction,
    spec: ClusterSpec,
    instance: Instance,
    machine: ObservedInstance,
    snapshot: Snapshot,
    may_remove: bool,
) -> None:
    waited_s = transaction.now_s - instance.state_time_s
    # Taken for lost, it would be bought again while Ray is being started on it.
    grace_s = spec.policy.start_timeout_s if machine.setting_up else spec.policy.node_grace_s
    if instance.state is InstanceState.RUNNING or instance.state in BEING_DRAINED:
        reason = Reason(Code.NODE_MISSING, "Ray no longer lists the node, which may come back")
        transaction.move(instance, InstanceState.MISSING, reason)
    elif instance.state is InstanceState.MISSING and waited_s > grace_s:
        _lose(transaction, instance, f"Ray has not listed the node for {duration(waited_s)}")
    elif instance.state is InstanceState.STARTING and _is_overdue(transaction, spec, instance):
        message = f"the node did not join Ray within {duration(spec.policy.start_timeout_s)}"
        if _is_restart_unsent(instance, machine):
            # To give up would cost the work on the other hosts of its replica.
            transaction.update(
                instance, keep_until_s=transaction.now_s + spec.policy.start_timeout_s
            )
        elif _may_have_a_nameless_node(transaction, instance, snapshot):
            _lose(transaction, instance, "a node at its address lacks RAY_CLOUD_INSTANCE_ID")
        elif instance.decision_id or instance.is_restarting:
            transaction.back_off(instance, message)
            if may_remove or instance.waiting_for_host:
                transaction.move(
                    instance, InstanceState.STOPPED, Reason(Code.LAUNCH_FAILED, message)
                )
            else:
                _lose(transaction, instance, message)
        else:
            _lose(transaction, instance, message)


def _is_restart_unsent(instance: Instance, machine: ObservedInstance) -> bool:
    return (
        instance.is_restarting
        and machine.restartable
        and machine.restarted_after != instance.node_id
    )


def _may_have_a_nameless_node(
    transaction: Transaction, instance: Instance, snapshot: Snapshot
) -> bool:
    return any(
        node.instance_id not in transaction.instances
        and (not instance.ip or node.ip == instance.ip)
        for node in snapshot.nodes
        if node.status is not NodeStatus.DEAD and not node.is_head
    )


def _is_overdue(transaction: Transaction, spec: ClusterSpec, instance: Instance) -> bool:
    """Time in a queue for a host does not count, or the instance would lose its place."""
    if instance.hindrance in AWAITING_A_HOST or instance.is_held(transaction.now_s):
        return False
    return transaction.now_s - instance.state_time_s > spec.policy.start_timeout_s


def _lose(transaction: Transaction, instance: Instance, cause: str) -> None:
    message = (
        f"{cause}; the instance is kept in case it holds work, so check it and then delete it at "
        "the provider"
    )
    transaction.move(instance, InstanceState.LOST, Reason(Code.NODE_MISSING, message))


def _restart_stopped_hosts(
    transaction: Transaction, observation: Observation, nodes: Mapping[str, Node]
) -> None:
    """Make a replica whole again when one host has accepted a drain and another has refused.

    Ray cannot take a drain back. Left stopped, the host would fail its liveness probe, and
    KubeRay's operator would then delete the whole replica with the work on it.
    """
    hosts = (transaction.instances[each.id] for each in observation.instances if each.restartable)
    stopped = [each for each in hosts if each.state is InstanceState.STOPPED]
    if not stopped:
        return
    staying = {
        each.replica
        for each in transaction.active()
        # The second is a host whose eviction was called off, and which may finish its work.
        if each.state in STAYING or (each.leaves_slowly and each.reason.code == Code.EVICTED)
    }
    reason = Reason(
        Code.RESTARTING, "Ray is restarted here, since another host of the replica stays"
    )
    for instance in stopped:
        node = nodes.get(instance.id)
        has_failed = instance.reason.code == Code.LAUNCH_FAILED
        if node is not None and instance.replica in staying and not has_failed:
            dead_node = instance.node_id or node.id
            transaction.move(
                instance, InstanceState.STARTING, reason, node_id=dead_node, drain=Drain.IDLE
            )


def _release_stopped(
    transaction: Transaction, spec: ClusterSpec, nodes: Mapping[str, Node]
) -> None:
    """Deleting one host takes its whole replica along, so all of them must be ready to go."""

    def is_ready(instance: Instance) -> bool:
        node = nodes.get(instance.id)
        if instance.is_head or (node is not None and node.status is not NodeStatus.DEAD):
            return False
        if instance.state is InstanceState.STOPPED:
            return not instance.is_held(transaction.now_s)
        return instance.state is InstanceState.DELETING

    stopped = [each for each in transaction.active() if each.state is InstanceState.STOPPED]
    if stopped:
        blocked = {each.replica for each in transaction.active() if not is_ready(each)}
        for instance in stopped:
            if instance.replica not in blocked and spec.manages(instance.node_type):
                transaction.move(instance, InstanceState.DELETING, instance.reason)
