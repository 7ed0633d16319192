"""Says who is draining a node, why and by when, or why Ray says that it died."""

import time
from collections.abc import Iterable, Sequence

from heliostat.api.autoscaler.v1.explanation_pb2 import DrainExplanation
from heliostat.api.state.v1 import drains_pb2
from heliostat.model.cluster_view import ClusterView
from heliostat.model.fleet import BEING_DRAINED, OWN_DRAIN_PREFIX, Drain, Instance, InstanceState
from heliostat.model.reason import Code, Reason
from heliostat.model.snapshot import NodeStatus
from heliostat.planner.explain.holders import age, time_left
from heliostat.wire.reason import write_reason
from heliostat.wire.times import seconds, timestamp
from heliostat_autoscaler.explain.state_reader import StateReader

_DEATHS = {
    drains_pb2.DEATH_CAUSE_SHUT_DOWN: "was shut down",
    drains_pb2.DEATH_CAUSE_UNEXPECTED: "died unexpectedly",
    drains_pb2.DEATH_CAUSE_PREEMPTED: "was drained and left",
    drains_pb2.DEATH_CAUSE_IDLE: "was drained as idle and left",
}


def draining(cluster: ClusterView, node_type: str) -> list[str]:
    """The ids of the instances that are draining. An empty `node_type` means all."""
    return [
        key
        for key in sorted(cluster.others)
        if (
            found := cluster.fleet.instances.get(key) or cluster.snapshot.nodes.by_instance.get(key)
        )
        and node_type in ("", found.node_type)
        and _is_draining(cluster, key)
    ]


async def explain_drains(
    cluster: ClusterView, instance_ids: Sequence[str], state: StateReader, now_s: float
) -> Iterable[DrainExplanation]:
    """For those of the instances whose node is draining or dead."""
    nodes = {key: cluster.snapshot.nodes.by_instance.get(key) for key in instance_ids}
    ending = [
        x.id for x in nodes.values() if x and x.status in (NodeStatus.DRAINING, NodeStatus.DEAD)
    ]
    told = await state.drains(ending) if ending else {}
    found = []
    for key, node in nodes.items():
        rays = told.get(node.id) if told and node else None
        if node and node.status is NodeStatus.DEAD:
            if rays and (rays.death_cause or rays.message):
                found.append(_death(key, rays, now_s))
        elif _is_draining(cluster, key):
            instance = cluster.fleet.instances.get(key)
            if (
                instance
                and instance.state in BEING_DRAINED
                and instance.reason.code != Code.DRAINED_BY_OTHERS
            ):
                found.append(_ours(cluster, instance, rays, now_s))
            else:
                found.append(_others(key, instance, rays, now_s))
    return found


def _is_draining(cluster: ClusterView, key: str) -> bool:
    node, instance = cluster.snapshot.nodes.by_instance.get(key), cluster.fleet.instances.get(key)
    if node and node.status is NodeStatus.DRAINING:
        return True
    # Where a provider can only lower a count, a node is removed with no drain.
    has_drains = not cluster.spec.traits.removes_by_count
    return has_drains and instance is not None and instance.state in BEING_DRAINED


def _ours(
    cluster: ClusterView, instance: Instance, rays: drains_pb2.NodeDrain | None, now_s: float
) -> DrainExplanation:
    deadline_s = _deadline_s(rays)
    if instance.drain is Drain.EVICT and (
        instance.evict_time_s or instance.state is InstanceState.DRAINING
    ):
        deadline_s = instance.eviction_due_s(cluster.spec.policy)
        end = f"{_due(deadline_s, now_s)}, and the machine is deleted then even if work still runs"
    elif deadline_s is not None:
        end = f"someone else has asked for a drain too, and {_due(deadline_s, now_s)}"
    elif instance.drain is Drain.EVICT:
        end = "the deadline will be set when Ray is asked"
    elif instance.drain is Drain.IDLE:
        end = "there is no deadline, and Ray refuses the drain if the node has work"
    else:
        end = "there is no deadline, so the node stays until its work ends"
    began = f"Heliostat began to drain the node {age(instance.state_time_s, now_s)} ago"
    return DrainExplanation(
        instance_id=instance.id,
        message=f"{began}: {instance.reason.message}; {end}",
        by_heliostat=True,
        reason=write_reason(instance.reason),
        since_time=timestamp(instance.state_time_s),
        deadline_time=timestamp(deadline_s),
    )


def _others(
    key: str, instance: Instance | None, rays: drains_pb2.NodeDrain | None, now_s: float
) -> DrainExplanation:
    since_s = instance.state_time_s if instance and instance.state in BEING_DRAINED else None
    deadline_s, words = _deadline_s(rays), rays.message if rays else ""
    ago = "" if since_s is None else f" {age(since_s, now_s)} ago"
    parts = [f"someone else asked Ray to drain the node{ago}" + (f": {words}" if words else "")]
    if deadline_s is not None:
        parts.append(_due(deadline_s, now_s))
    else:
        parts.append("there is no deadline" if rays else "the deadline is not known")
    if not words:
        parts.append("Ray tells the reason only once the node is dead")
    return DrainExplanation(
        instance_id=key,
        message="; ".join(parts),
        reason=write_reason(Reason(Code.DRAINED_BY_OTHERS, words)),
        since_time=timestamp(since_s),
        deadline_time=timestamp(deadline_s),
    )


def _death(key: str, rays: drains_pb2.NodeDrain, now_s: float) -> DrainExplanation:
    ago = f" {age(seconds(rays.end_time), now_s)} ago" if rays.HasField("end_time") else ""
    is_ours, words = (
        rays.message.startswith(OWN_DRAIN_PREFIX),
        rays.message.removeprefix(OWN_DRAIN_PREFIX),
    )
    message = f"Ray says that the node {_DEATHS.get(rays.death_cause, 'ended')}{ago}"
    message += ", at Heliostat's request" if is_ours else ""
    return DrainExplanation(
        instance_id=key,
        message=f"{message}: {words}" if words else message,
        by_heliostat=is_ours,
        reason=write_reason(Reason(Code.NODE_DEAD, words)),
        death_cause=rays.death_cause,
    )


def _deadline_s(rays: drains_pb2.NodeDrain | None) -> float | None:
    return seconds(rays.deadline_time) if rays and rays.HasField("deadline_time") else None


def _due(deadline_s: float, now_s: float) -> str:
    moment = time.strftime("%H:%M:%S UTC", time.gmtime(deadline_s))
    if deadline_s < now_s:
        return f"the deadline passed {age(deadline_s, now_s)} ago, at {moment}"
    return f"the deadline is in {time_left(deadline_s, now_s)}, at {moment}"
