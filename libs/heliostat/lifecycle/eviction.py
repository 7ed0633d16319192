"""The timers of `over_maximum_deadline_s`, after which a node is deleted with its work.

The planner chooses which nodes are evicted. This module records since when each running worker has
been beyond a maximum, and deletes an evicted node at its deadline unless the maximum was raised
or the deadline was taken out of the policy.

The deadline is stored, and a restart or a pause does not move it, because a Ray node keeps the
first deadline that it is given. Serve uses it to stop its replicas in time. A host that has
finished fails KubeRay's liveness probe after about ten minutes and takes its replica along, so
`node_grace_s` should be shorter than that.
"""

from collections import Counter

from heliostat.lifecycle.transaction import Transaction
from heliostat.model.fleet import STAYING, Drain, InstanceState
from heliostat.model.provider import Observation, Phase
from heliostat.model.snapshot import NodeList, NodeStatus
from heliostat.model.spec import ClusterSpec

_EVICTING = (InstanceState.DRAINING, InstanceState.DELETING)
_CALLED_OFF = {"drain": Drain.GRACEFUL, "evict_time_s": None}


def sync_evictions(
    transaction: Transaction, spec: ClusterSpec, observation: Observation, nodes: NodeList
) -> None:
    instances, now_s = transaction.instances, transaction.now_s
    has_deadline = spec.policy.over_maximum_deadline_s is not None
    if not has_deadline and not any(
        each.drain is Drain.EVICT or each.surplus_time_s is not None
        for each in transaction.active()
    ):
        return
    # A deletion that the provider has not begun can still be called off.
    up = (each.id for each in observation.instances if each.phase is Phase.UP)
    working = {x for x in up for n in nodes.of_instance(x) if n.status is NodeStatus.DRAINING}
    workers = [
        i for i in transaction.active() if not i.is_head and spec.counts_towards_limits(i.node_type)
    ]
    evicted = {i.replica: i for i in workers if i.drain is Drain.EVICT and i.state in _EVICTING}
    # A drain that failed can leave some hosts of an evicted replica running.
    left = Counter(i.node_type for i in workers if i.replica in evicted and i.state in STAYING)
    staying = spec.under_limits(instances.workers(STAYING)) - left
    # Hosts that have yet to join are no cause to end work.
    running = spec.under_limits(instances.workers({InstanceState.RUNNING})) - left
    over = {name for name in running if has_deadline and spec.is_over_maximum(running, name)}
    if over:
        workers = [
            i
            for i in instances.values()
            if not i.is_head and spec.counts_towards_limits(i.node_type)
        ]
    for instance in workers:
        name = instance.node_type
        if instance.replica not in evicted:
            if instance.state is InstanceState.RUNNING:
                since_s = now_s if instance.surplus_time_s is None else instance.surplus_time_s
                transaction.update(instance, surplus_time_s=since_s if name in over else None)
            continue
        size = spec.hosts_per_replica(name)
        must_go = has_deadline and spec.is_over_maximum(staying, name, extra=size)
        is_evicted = instance.drain is Drain.EVICT and instance.state in _EVICTING
        if is_evicted and instance.state is InstanceState.DRAINING:
            if not must_go:
                transaction.update(instance, **_CALLED_OFF)
            elif now_s >= instance.eviction_due_s(spec.policy):
                transaction.move(instance, InstanceState.DELETING, instance.reason)
        elif is_evicted and not must_go and instance.id in working:
            transaction.move(instance, InstanceState.DRAINING, instance.reason, **_CALLED_OFF)
        elif instance.state is InstanceState.RUNNING and must_go and not instance.is_held(now_s):
            reason = evicted[instance.replica].reason
            transaction.move(instance, InstanceState.DRAIN_REQUESTED, reason, drain=Drain.EVICT)
