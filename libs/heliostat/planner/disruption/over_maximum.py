"""Brings the cluster down to its maximums after they were lowered."""

from collections import Counter
from collections.abc import Iterator

from heliostat.model.fleet import Drain, InstanceState
from heliostat.model.reason import Code, Reason, counted, duration, type_named
from heliostat.model.spec import ClusterSpec
from heliostat.planner.disruption.budget import Candidate, Removals, order_of_leaving
from heliostat.planner.disruption.needed_by_job import MAY_BE_NEEDED


def over_maximum(removals: Removals) -> Iterator[Candidate]:
    """Cancel launches, and then drain idle nodes whatever their timeout."""
    spec, capacity, stalled = removals.inputs.spec, removals.inputs.capacity, removals.uncounted
    workers = removals.count.workers + Counter(capacity.others[each].node_type for each in stalled)
    if not any(excess(spec, workers, name) for name in workers):
        return
    replicas = removals.unclaimed([*capacity.coming, *capacity.idle])
    replicas = sorted((r for r in replicas if all(map(removals.can_go, r))), key=order_of_leaving)
    # What a type must lose anyway also counts for the cluster, so the types go first.
    for cluster_too in (False, True):
        for hosts in replicas:
            message = excess(spec, workers, hosts[0].node_type, cluster_too)
            if message and not _is_leaving(removals, hosts[0].id):
                yield Candidate(hosts, Reason(Code.OVER_MAXIMUM, message))
                workers[hosts[0].node_type] -= len(hosts) * _is_leaving(removals, hosts[0].id)


def _is_leaving(removals: Removals, instance_id: str) -> bool:
    """An idle node that only waits for the list of actors counts: no other goes in its place."""
    return instance_id in removals.removed or removals.stays.get(instance_id) is MAY_BE_NEEDED


def evictions(removals: Removals) -> Iterator[Candidate]:
    """End the work on nodes that are still beyond a maximum at `over_maximum_deadline_s`."""
    inputs = removals.inputs
    spec, instances, due = inputs.spec, inputs.view.fleet.instances, []
    for node in inputs.capacity.others.values():
        if node.instance and node.node and node.id not in removals.removed:
            if inputs.now_s >= (due_s := node.instance.surplus_too_long_s(spec.policy)):
                due.append((-node.instance.create_time_s, node.id, node))
            else:
                removals.wake_at(due_s)
    if not due:
        return
    running = spec.under_limits(instances.workers({InstanceState.RUNNING}))
    leaving = (
        instances[x] for x in {*removals.removed, *removals.stays} if _is_leaving(removals, x)
    )
    running.subtract(each.node_type for each in leaving if each.state is InstanceState.RUNNING)
    deadline = duration(spec.policy.over_maximum_deadline_s or 0)
    message = f"the node has been over a maximum for {deadline} (over_maximum_deadline_s)"
    reason = Reason(Code.EVICTED, message)
    # The newest has the least work to lose.
    for hosts in inputs.capacity.replicas_of(node for *_, node in sorted(due)):
        name = hosts[0].node_type
        is_whole = len(hosts) >= spec.hosts_per_replica(name) or name not in spec.node_types
        can_go = all(h.node and removals.can_go(h, busy_too=True) for h in hosts)
        if is_whole and can_go and spec.is_over_maximum(running, name):
            yield Candidate(hosts, reason, Drain.EVICT)
            running[name] -= len(hosts) * (hosts[0].id in removals.removed)


def excess(
    spec: ClusterSpec, workers: Counter[str], name: str, cluster_too: bool = True
) -> str | None:
    """The maximum that a worker of this type is beyond, as a sentence."""
    node_type = spec.node_types.get(name)
    if node_type is not None and workers[name] > node_type.max_workers:
        have = counted(workers[name], "node")
        return f"{type_named(name)} has {have}, over its maximum of {node_type.max_workers}"
    has_limit = cluster_too and spec.counts_towards_limits(name) and not spec.read_only
    if has_limit and workers.total() > spec.max_workers:
        have = counted(workers.total(), "worker")
        return f"the cluster has {have}, over its maximum of {spec.max_workers}"
    return None
